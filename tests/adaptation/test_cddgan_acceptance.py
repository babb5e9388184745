from dataclasses import replace

import pytest

from shared_ops.adaptation.cddgan_acceptance import ModelScores, check_degradation


@pytest.mark.parametrize(
    ("after", "reason_count"),
    [
        ({"source_dice": 0.89, "moved_dice": 0.85, "rescan_cv": [0.5, 9]}, 0),
        ({"source_dice": 0.87}, 1),
        ({"moved_dice": 0.79}, 1),
        ({"found": 0.8}, 1),
        ({"rescan_cv": [1.2, 0.1]}, 1),
    ],
)
def test_a_degraded_model_is_rejected(after, reason_count):
    before = ModelScores(0.9, 0.8, 0.9, 3, [1, None], {})
    result = check_degradation(before, replace(before, **after), {})
    assert len(result.rejection_reasons) == reason_count
    assert ("keeps the starting" in result.format_lines()[-1]) == bool(reason_count)
    assert not result.is_verified

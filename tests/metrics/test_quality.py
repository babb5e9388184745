import json

import numpy as np
import pytest
import torch

from shared_ops.metrics.quality import compute_scan_quality, compute_soft_dice
from shared_ops.workflows.quality_study import CLEAN, run_quality_study


def test_quality_is_the_expected_dice_and_omits_absent_structures():
    assert compute_soft_dice(torch.tensor([True, True, False]), torch.tensor([1, 0.5, 0.5])) == 0.75
    rows = [{"quality": 0.9}, {"quality": None}, {"quality": 0.5}]
    assert (compute_scan_quality(rows), compute_scan_quality(rows[1:2])) == pytest.approx((0.7, 0))


def test_quality_correlates_with_dice_on_corrupted_scans(phantom, tmp_path):
    case = {"image": str(phantom[0]), "label": str(phantom[1])}
    (tmp_path / "split.json").write_text(json.dumps({"validation": [case]}))
    structures, scans = run_quality_study(str(tmp_path))
    assert np.corrcoef([point[1:] for point in structures], rowvar=False)[0, 1] > 0.6
    assert min(scans, key=lambda point: point[1])[0] != CLEAN

"""The shipped weights on real scans. The test scan of BTCV is reserved for the final evaluation."""

import pytest

from shared_ops.workflows.score import score
from shared_ops.workflows.segment import segment
from tests.helpers import REAL_DATA, load_json, needs_real_data

pytestmark = needs_real_data


def test_dice_on_a_validation_scan(tmp_path):
    segment(REAL_DATA / "btcv" / "images" / "btcv_0037.nii.gz", tmp_path)
    dice = {
        row["structure"]: row["dice"] for row in score(tmp_path, REAL_DATA / "btcv/labels").summary
    }
    assert dice["mean"] > 0.78
    assert min(dice[name] for name in ("liver", "spleen", "left_kidney", "right_kidney")) > 0.9


def test_organs_of_a_non_contrast_scan(tmp_path):
    segment(REAL_DATA / "pairs" / "kits_00000" / "noncontrast.nii.gz", tmp_path)
    report = load_json(tmp_path / "noncontrast" / "report.json")
    organs = {row["structure"]: row for row in report["structures"]}
    assert all(organ["status"] != "absent" for organ in organs.values())
    # The source gives 390 ml of kidney by its annotations, liver of 65 HU and aorta of 42 HU.
    kidneys = organs["left_kidney"]["volume_ml"] + organs["right_kidney"]["volume_ml"]
    assert kidneys == pytest.approx(390, rel=0.2)
    assert organs["liver"]["mean_intensity"] == pytest.approx(65, abs=12)
    assert organs["aorta"]["mean_intensity"] == pytest.approx(42, abs=10)

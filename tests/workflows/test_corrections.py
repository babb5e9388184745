import numpy as np
import pytest
from scipy import ndimage

from shared_ops.adaptation.corrections import FINE_TUNING_SETTINGS
from shared_ops.bundling import Bundle
from shared_ops.bundling.export import rewrite_bundle
from shared_ops.bundling.shipped import ABDOMEN
from shared_ops.utils.errors import UsageError
from shared_ops.workflows import corrections
from shared_ops.workflows.corrections import fine_tune_on_corrections
from tests.helpers import load_array, save_nifti


def write_swapped_case(crops, directory):
    """Write a correction with both label ids swapped."""
    label = np.array([0, 2, 1], np.uint8)[load_array(crops / "labels" / "s0.nii")]
    return {
        "image": str(crops / "images" / "s0.nii"),
        "label": str(save_nifti(directory / "l.nii", label)),
    }


def test_weights_with_lower_validation_dice_are_rejected(toy_unet, crops, tmp_path, monkeypatch):
    monkeypatch.setitem(FINE_TUNING_SETTINGS["schedule"], "peak", 1)
    monkeypatch.setattr(corrections, "INTERPOLATION_FRACTIONS", [1])
    validation = [{"image": str(crops / "images/s7.nii"), "label": str(crops / "labels/s7.nii")}]
    arguments = {
        "cases": [write_swapped_case(crops, tmp_path)],
        "bundle": toy_unet,
        "steps": 20,
        "track": False,
    }
    validated = fine_tune_on_corrections(target=tmp_path / "a", validation=validation, **arguments)
    assert validated.validation[1] < validated.validation[0] - 0.01
    assert validated.bundle is None
    assert not (tmp_path / "a").exists()
    unvalidated = fine_tune_on_corrections(target=tmp_path / "b", **arguments)
    assert unvalidated.bundle.is_dir()
    assert unvalidated.corrections[1] > unvalidated.corrections[0] + 0.2


def test_a_mask_of_one_organ_is_no_correction(small, small_mask, tmp_path):
    label = save_nifti(
        tmp_path / "l.nii", small_mask.array * (small_mask.array == 6), small.grid.affine
    )
    with pytest.raises(UsageError, match=r"l\.nii: lacks \d+ structures"):
        fine_tune_on_corrections(
            [{"image": str(small.path), "label": str(label)}], ABDOMEN, tmp_path / "a"
        )


def test_validation_cases_with_other_ids_are_refused(toy_unet, crops, tmp_path):
    case = write_swapped_case(crops, tmp_path)
    with pytest.raises(UsageError, match="Dice on the validation cases"):
        fine_tune_on_corrections([case], toy_unet, tmp_path / "a", [case])


def test_weights_that_refuse_a_corrected_scan_are_not_kept(toy_unet, crops, tmp_path):
    """The network gets closer to the correction, but inference would return no mask."""
    rewrite_bundle(Bundle(toy_unet), tmp_path / "strict", {"min_ml": 1000})
    labels = ndimage.grey_dilation(load_array(crops / "labels" / "s0.nii"), 3)
    case = {
        "image": str(crops / "images/s0.nii"),
        "label": str(save_nifti(tmp_path / "l.nii", labels)),
    }
    result = fine_tune_on_corrections(
        [case], tmp_path / "strict", tmp_path / "a", steps=10, track=False
    )
    assert result.bundle is None

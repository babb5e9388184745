import numpy as np
import pydicom
import pytest

from shared_ops.images.geometry import Grid
from shared_ops.io import layout
from shared_ops.io.nifti import write_labels
from shared_ops.io.reader import read_labels, read_volume
from shared_ops.outputs import remeasurement
from shared_ops.outputs.mask_writer import MaskWriter
from shared_ops.phantom.dicom import write_series
from shared_ops.utils.errors import UsageError
from shared_ops.workflows.measure import measure
from shared_ops.workflows.segment import segment
from tests.helpers import load_array, load_json

HEAD_LABELS = ["left_anterior", "left_posterior", "right_anterior", "right_posterior"]


@pytest.mark.parametrize(
    ("structures", "expected"), [("left_anterior", [1]), ("Posterior", [2, 4])]
)
def test_structures_select_one_or_both_sides_of_a_head(structures, expected):
    masks = MaskWriter(["anterior", "posterior"], structures)
    assert list(masks.get_output_ids(HEAD_LABELS)) == expected


def test_an_unpaired_organ_has_no_side():
    with pytest.raises(UsageError, match="left_liver"):
        MaskWriter(["liver", "left_kidney"], "left_liver")


def count_exported_voxels(directory):
    return [
        np.count_nonzero(load_array(directory / "ct_liver_mask.nii.gz")),
        np.count_nonzero(load_array(directory / "ct_upright_seg.nii.gz")),
        np.count_nonzero(pydicom.dcmread(directory / "ct_seg.dcm").pixel_array),
    ]


def test_exports_are_regenerated_after_an_edit_and_its_revert(small, tmp_path, monkeypatch):
    shear = np.eye(4)
    shear[1, 2] = 0.05
    write_series(small.array, Grid(small.grid.shape, small.grid.affine @ shear), tmp_path / "ct")
    output_directory = tmp_path / "out"
    segment(tmp_path / "ct", output_directory, structures="liver", split=True, dicom_seg=True)
    directory = output_directory / "ct"
    mask_path = directory / "ct_seg.nii.gz"
    original_bytes = mask_path.read_bytes()
    labels = read_labels(mask_path).array
    original_count = np.count_nonzero(labels)
    labels[:, :, ::2] = 0
    write_labels(labels, read_volume(tmp_path / "ct"), mask_path)
    assert not measure(output_directory).failures
    assert count_exported_voxels(directory) == [np.count_nonzero(labels)] * 3

    mask_path.write_bytes(original_bytes)
    split_path = directory / "ct_liver_mask.nii.gz"
    split_path.write_bytes(b"edited by the user")
    (cause,) = measure(output_directory).failures.values()
    assert "ct_liver_mask.nii.gz: was edited" in cause
    assert split_path.read_bytes() == b"edited by the user"
    split_path.unlink()
    assert not measure(output_directory).failures
    assert count_exported_voxels(directory) == [original_count] * 3

    report = load_json(directory / "report.json")
    expected_ml = report["structures"][0]["volume_ml"]
    report["structures"][0]["volume_ml"] = 1
    layout.write_report(directory, report)
    monkeypatch.setattr(remeasurement, "hash_bundle_code", lambda: "fixed code")
    measure(output_directory)
    assert load_json(directory / "report.json")["structures"][0]["volume_ml"] == expected_ml

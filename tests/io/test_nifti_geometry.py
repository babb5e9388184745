import nibabel as nib
import numpy as np
import pytest

from shared_ops.io.nifti import write_labels
from shared_ops.io.reader import read_labels_like, read_volume
from tests.helpers import save_nifti

VOXELS = np.arange(6 * 7 * 8, dtype=np.int16).reshape(6, 7, 8)
ROTATION = nib.affines.from_matvec(nib.eulerangles.euler2mat(z=0.1, x=0.05), [4, 5, 6])
NATIVE = ROTATION @ np.diag([1.0, 2, 3, 1])
ENLARGED = np.diag([1.1, 1.1, 1.1, 1]) @ NATIVE


def save_forms(path, sform, sform_code, qform_code):
    image = nib.Nifti1Image(VOXELS, None)
    image.set_qform(NATIVE, qform_code)
    image.set_sform(sform, sform_code)
    nib.save(image, path)
    return path


def write_mask(scan):
    path = scan.path.with_name("mask.nii")
    write_labels(VOXELS > 99, scan, path)
    return path


@pytest.mark.parametrize(
    ("sform_code", "qform_code", "voxel_mm3", "reason"),
    [
        (3, 1, 6, None),
        (4, 1, 6, None),
        (5, 1, 6, None),
        (1, 4, 6 * 1.1**3, None),
        (4, 0, 6, "the pixdim is used"),
        (2, 1, 6, "the qform is used"),
        (1, 1, 6 * 1.1**3, "the sform is used"),
        (2, 0, 6 * 1.1**3, "the sform is used"),
    ],
)
def test_forms_of_different_scale(tmp_path, sform_code, qform_code, voxel_mm3, reason):
    scan = read_volume(save_forms(tmp_path / "scan.nii", ENLARGED, sform_code, qform_code))
    assert scan.grid.voxel_ml * 1000 == pytest.approx(voxel_mm3, rel=1e-4)
    assert [reason in text for text in scan.review_reasons] == ([True] if reason else [])
    mask_path = write_mask(scan)
    np.testing.assert_allclose(nib.load(mask_path).affine, ENLARGED, atol=1e-5)
    assert read_volume(mask_path).grid.matches(scan.grid)


@pytest.mark.parametrize("affine", [NATIVE, ENLARGED])
def test_labels_saved_with_either_form_match_the_scan(tmp_path, affine):
    scan = read_volume(save_forms(tmp_path / "scan.nii", ENLARGED, 4, 1))
    labels = read_labels_like(save_nifti(tmp_path / "labels.nii", VOXELS % 7, affine), scan)
    np.testing.assert_array_equal(labels.array, VOXELS % 7)
    assert labels.grid is scan.grid


def test_a_scan_with_only_template_forms_needs_review(tmp_path):
    (reason,) = read_volume(save_forms(tmp_path / "scan.nii", NATIVE, 4, 4)).review_reasons
    assert "MNI 152" in reason


def test_rigidly_different_forms_do_not_conflict(tmp_path):
    scan = read_volume(save_forms(tmp_path / "scan.nii", ROTATION @ NATIVE, 4, 1))
    np.testing.assert_allclose(scan.grid.affine, ROTATION @ NATIVE, atol=1e-5)
    assert scan.warnings + scan.review_reasons == ()


def test_default_pixdim_does_not_conflict(tmp_path):
    image = nib.Nifti1Image(VOXELS, None)
    image.set_sform(NATIVE, 1)
    nib.save(image, tmp_path / "scan.nii")
    scan = read_volume(tmp_path / "scan.nii")
    assert scan.review_reasons == ()
    np.testing.assert_allclose(nib.load(write_mask(scan)).header.get_zooms(), (1, 2, 3), rtol=1e-5)


@pytest.mark.parametrize(("index", "shear"), [((0, 1), 0.001), ((1, 2), 0.4)])
def test_itk_opens_the_mask_of_a_sheared_scan(tmp_path, index, shear):
    import itk

    matrix = np.eye(4)
    matrix[index] = shear
    scan = read_volume(save_forms(tmp_path / "scan.nii", NATIVE @ matrix, 1, 0))
    assert ["sheared" in warning for warning in scan.warnings] == [True]
    assert scan.review_reasons == ()
    mask_path = write_mask(scan)
    np.testing.assert_allclose(nib.load(mask_path).affine, NATIVE @ matrix, atol=1e-5)
    image_io = itk.NiftiImageIO.New(FileName=str(mask_path))
    image_io.ReadImageInformation()
    assert [image_io.GetDimensions(axis) for axis in range(3)] == [6, 7, 8]

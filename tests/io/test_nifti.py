import gzip

import nibabel as nib
import numpy as np
import pytest

from shared_ops.io.nifti import write_labels
from shared_ops.io.reader import read_labels, read_volume
from shared_ops.utils.image_errors import ImageError
from tests.helpers import save_nifti

VOXELS = np.random.default_rng(0).integers(-1000, 1000, (20, 21, 22)).astype(np.int16)
AFFINE = np.array([[0, -2.0, 0, 10], [1.5, 0, 0, -20], [0, 0, 3.0, 30], [0, 0, 0, 1]])


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
@pytest.mark.parametrize("byte_count", [0, 100, 5000, -4])
def test_error_names_a_truncated_file(tmp_path, suffix, byte_count):
    path = save_nifti(tmp_path / f"cut{suffix}", VOXELS)
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(ImageError, match=r"^[^\n]*cut\.nii[^\n]*truncated[^\n]*$"):
        read_volume(path)


def test_a_corrupt_byte_is_detected(tmp_path):
    path = save_nifti(
        tmp_path / "bad.nii.gz", np.random.default_rng(0).integers(0, 256, (40,) * 3, "u1")
    )
    content = bytearray(path.read_bytes())
    content[30000] ^= 1
    path.write_bytes(content)
    with pytest.raises(ImageError, match="damaged"):
        read_volume(path)


@pytest.mark.parametrize("shape", [(8, 8), (8, 8, 1), (8, 8, 8, 3)])
def test_non_3d_shapes_are_rejected(tmp_path, shape):
    with pytest.raises(ImageError, match="not 3D"):
        read_volume(save_nifti(tmp_path / "a.nii", np.zeros(shape, np.int16)))


def test_a_single_time_point_is_a_volume(tmp_path):
    assert np.array_equal(
        read_volume(save_nifti(tmp_path / "A.NII.GZ", VOXELS[..., None])).array, VOXELS
    )


def test_an_oversized_shape_is_rejected_from_the_header(tmp_path):
    header = nib.Nifti1Header()
    header.set_data_shape((30000, 30000, 30000))
    header["vox_offset"] = 352
    (tmp_path / "huge.nii").write_bytes(header.binaryblock + bytes(100))
    with pytest.raises(ImageError, match="past the limit"):
        read_volume(tmp_path / "huge.nii")


def test_a_header_without_orientation_is_rejected(tmp_path):
    nib.save(nib.Nifti1Image(VOXELS, None), tmp_path / "a.nii")
    with pytest.raises(ImageError, match="no orientation"):
        read_volume(tmp_path / "a.nii")


def test_metres_are_converted_to_millimetres(tmp_path):
    image = nib.Nifti1Image(VOXELS, np.diag([0.001, 0.002, 0.003, 1]))
    image.header.set_xyzt_units("meter")
    nib.save(image, tmp_path / "a.nii")
    np.testing.assert_allclose(read_volume(tmp_path / "a.nii").grid.spacing, (1, 2, 3), rtol=1e-6)


@pytest.mark.parametrize("codes", [(1, 0), (0, 2), (1, 1)])
@pytest.mark.parametrize("image_class", [nib.Nifti1Image, nib.Nifti2Image])
def test_a_mask_has_the_geometry_of_its_scan_and_none_of_its_text(tmp_path, codes, image_class):
    image = image_class(VOXELS, None)
    image.set_qform(AFFINE, codes[0])
    image.set_sform(AFFINE, codes[1])
    image.header["descrip"] = b"a patient's name"
    nib.save(image, tmp_path / "scan.nii")
    write_labels(VOXELS > 0, read_volume(tmp_path / "scan.nii"), tmp_path / "mask.nii")
    mask = nib.load(tmp_path / "mask.nii")
    np.testing.assert_allclose(mask.affine, AFFINE, atol=1e-5)
    assert (mask.header["qform_code"], mask.header["sform_code"]) == codes
    assert mask.get_data_dtype() == np.uint8
    assert b"patient" not in (tmp_path / "mask.nii").read_bytes()


def test_float_labels_must_have_integer_values(tmp_path):
    integer_path = save_nifti(tmp_path / "whole.nii", np.full((3, 3, 3), 6.0))
    assert read_labels(integer_path).array.tolist() == np.full((3, 3, 3), 6).tolist()
    with pytest.raises(ImageError, match="not a label map"):
        read_labels(save_nifti(tmp_path / "soft.nii", np.full((3, 3, 3), 0.5)))


def save_with_header_field(path, field, value):
    content = save_nifti(path, VOXELS, AFFINE).read_bytes()
    header = nib.Nifti1Header(content[:348])
    header["qform_code"] = 1
    header[field] = value
    path.write_bytes(header.binaryblock + content[348:])
    return path


@pytest.mark.parametrize(
    ("field", "value"), [("xyzt_units", 255), ("quatern_b", 3), ("qoffset_x", np.nan)]
)
def test_an_invalid_field_is_ignored_if_the_sform_is_valid(tmp_path, field, value):
    scan = read_volume(save_with_header_field(tmp_path / "a.nii", field, value))
    write_labels(VOXELS > 0, scan, tmp_path / "mask.nii")
    np.testing.assert_allclose(read_volume(tmp_path / "mask.nii").grid.affine, AFFINE)


def test_an_invalid_offset_or_voxel_size_is_rejected(tmp_path):
    with pytest.raises(ImageError, match="damaged"):
        read_volume(save_with_header_field(tmp_path / "a.nii", "vox_offset", np.nan))
    with pytest.raises(ImageError, match="check the unit in its header"):
        read_volume(save_nifti(tmp_path / "b.nii", VOXELS, np.diag([0.001, 0.001, 0.003, 1])))


@pytest.mark.parametrize("name", ["a.nii", "a.Nii.Gz"])
@pytest.mark.parametrize("offset", [0, 352])
def test_voxels_are_read_across_chunks_for_any_offset_and_suffix_case(tmp_path, name, offset):
    array = np.random.default_rng(0).integers(-999, 999, (101, 103, 107)).astype(">i2")
    content = bytearray(
        nib.Nifti1Image(array, np.eye(4), nib.Nifti1Header(endianness=">")).to_bytes()
    )
    content[108:112] = np.array(offset, ">f4").tobytes()
    (tmp_path / name).write_bytes(gzip.compress(content, 1) if "Gz" in name else content)
    assert np.array_equal(read_volume(tmp_path / name).array, array)

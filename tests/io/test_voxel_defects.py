import numpy as np
import pytest

from shared_ops.io.checks import check_t1, read_scan
from shared_ops.utils.image_errors import ImageError
from tests.helpers import save_nifti

SHAPE = (48, 48, 30)
NOISE = np.random.default_rng(0).normal(0, 10, SHAPE)
RADIUS = np.hypot(*(np.indices(SHAPE)[:2] / 23.5 - 1))
OUTSIDE_FIELD = RADIUS > 1
CT = np.rint(np.select([RADIUS < 0.6, RADIUS < 0.8], [20, -100], -1000) + NOISE)
MRI = np.rint(np.select([RADIUS < 0.6, RADIUS < 0.8], [300, 600], 0) + abs(NOISE))


def read_array(tmp_path, array, modality="CT"):
    return read_scan(save_nifti(tmp_path / "scan.nii", array.astype(np.float32)), modality)


@pytest.mark.parametrize("value", [31744, 3071, 275, 0, -500, -1024, -3024])
@pytest.mark.parametrize("clip_min", [-1100, -125])
def test_ct_padding_of_any_value_is_set_to_air_or_below(tmp_path, value, clip_min):
    expected = CT.clip(clip_min)
    scan = read_array(tmp_path, np.where(OUTSIDE_FIELD, value, expected))
    (padding,) = np.unique(scan.array[OUTSIDE_FIELD])
    assert padding <= -1000
    np.testing.assert_array_equal(scan.array[~OUTSIDE_FIELD], expected[~OUTSIDE_FIELD])
    assert scan.review_reasons == ()


def test_an_edge_that_is_constant_by_chance_is_not_padding(tmp_path):
    array = CT.copy()
    array[0, 0] = 40
    np.testing.assert_array_equal(read_array(tmp_path, array).array, array)


def test_high_mri_padding_becomes_background(tmp_path):
    scan = read_array(tmp_path, np.where(OUTSIDE_FIELD, 4095, MRI), "MR")
    np.testing.assert_array_equal(scan.array, np.where(OUTSIDE_FIELD, 0, MRI))


@pytest.mark.parametrize(
    ("array", "modality"), [(CT.clip(-125), "CT"), (np.where(OUTSIDE_FIELD, 0, MRI - 400), "MR")]
)
def test_a_constant_background_is_unchanged(tmp_path, array, modality):
    scan = read_array(tmp_path, array, modality)
    np.testing.assert_array_equal(scan.array, array)
    assert scan.warnings + scan.review_reasons == ()


@pytest.mark.parametrize("axis", [0, 2])
@pytest.mark.parametrize("value", [0, -1024, 55, np.nan])
@pytest.mark.parametrize(("array", "modality"), [(CT, "CT"), (MRI, "MR")])
def test_blank_slices_are_reported(tmp_path, array, modality, value, axis):
    array = array.copy()
    np.moveaxis(array, axis, 0)[[15, 16, 17, 22]] = value
    (reason,) = read_array(tmp_path, array, modality).review_reasons
    assert f"slices 15 to 17, 22 (indices from 0 along array axis {axis})" in reason


@pytest.mark.parametrize("index", [0, 9])
def test_a_blank_slice_within_padding_is_reported(tmp_path, index):
    array = CT.copy()
    array[..., index] = 0
    (reason,) = read_array(tmp_path, np.where(OUTSIDE_FIELD, -3024, array)).review_reasons
    assert f"slices {index} " in reason


def test_padding_slices_and_the_gap_above_a_table_are_not_blank(tmp_path):
    array = CT.clip(-125)
    array[:, 0] = 200 + NOISE[:, 0]
    array[..., :4] = 0
    scan = read_array(tmp_path, array)
    assert scan.review_reasons == ()
    assert scan.array[..., :4].max() <= -1000


@pytest.mark.parametrize("air", [-1000, -1024, -2000])
def test_a_head_without_fat_or_noisy_air_is_a_ct(tmp_path, air):
    head = np.where(RADIUS < 0.9, np.where(RADIUS < 0.7, 30, 1000) + NOISE, air)
    scan = read_array(tmp_path, head)
    with pytest.raises(ImageError, match="in Hounsfield units, as a CT is"):
        check_t1(scan)


@pytest.mark.parametrize("array", [MRI, MRI / 8, CT + 1024])
@pytest.mark.parametrize("padding", [-2000, 0, 31744])
def test_padded_non_hounsfield_values_are_rejected(tmp_path, array, padding):
    with pytest.raises(ImageError, match="not in Hounsfield units"):
        read_array(tmp_path, np.where(OUTSIDE_FIELD, padding, array))

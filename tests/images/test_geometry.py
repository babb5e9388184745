import nibabel as nib
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from shared_ops.images.filters import apply_gaussian_blur, apply_maximum_filter
from shared_ops.images.geometry import Grid, make_ras_grid, make_working_grid, reorient_to_ras
from shared_ops.images.regions import find_bounding_box, find_label_boxes
from shared_ops.images.resample import resample_volume

shapes = st.tuples(*[st.integers(2, 12)] * 3)
spacings = st.tuples(*[st.floats(0.5, 6)] * 3)
orientations = st.builds(
    lambda order, flips: np.column_stack([order, flips]),
    st.permutations([0, 1, 2]),
    st.tuples(*[st.sampled_from([1, -1])] * 3),
)


def reorient_volume(array, grid, orientation):
    affine = grid.affine @ nib.orientations.inv_ornt_aff(orientation, grid.shape)
    reoriented = nib.apply_orientation(array, orientation).copy()
    return torch.from_numpy(reoriented), Grid(reoriented.shape, affine)


def compute_world_positions(grid):
    return nib.affines.apply_affine(grid.affine, np.moveaxis(np.indices(grid.shape), 0, -1))


@given(shapes, spacings, spacings, orientations)
def test_the_working_image_does_not_depend_on_axis_order(shape, spacing, target, orientation):
    grid = make_ras_grid(shape, spacing)
    array = np.random.default_rng(0).random(shape, np.float32)
    reoriented, reoriented_grid = reorient_volume(array, grid, orientation)
    working_grid = make_working_grid(grid, target)
    assert make_working_grid(reoriented_grid, target).matches(working_grid)
    expected = resample_volume(torch.from_numpy(array), grid, working_grid)
    torch.testing.assert_close(
        resample_volume(reoriented, reoriented_grid, working_grid), expected, atol=2e-3, rtol=0
    )


@given(shapes, spacings, orientations)
def test_reorientation_round_trip_preserves_labels(shape, spacing, orientation):
    grid = make_ras_grid(shape, spacing)
    labels = np.random.default_rng(0).integers(0, 200, shape, np.uint8)
    reoriented, reoriented_grid = reorient_volume(labels, grid, orientation)
    assert reorient_to_ras(reoriented_grid).matches(grid)
    assert np.array_equal(resample_volume(reoriented, reoriented_grid, grid, nearest=True), labels)


@pytest.mark.parametrize("degrees", [0, 5, 30])
def test_values_keep_their_world_position(degrees):
    affine = np.diag([-1.0, 1.2, 2.0, 1.0])
    affine[:3, :3] = Rotation.from_euler("x", degrees, degrees=True).as_matrix() @ affine[:3, :3]
    source = Grid((40, 40, 30), affine)
    target = make_working_grid(source, (2.0, 0.7, 1.5))
    slope = np.array([1.0, 2.0, -3.0])
    result = resample_volume(
        torch.from_numpy(compute_world_positions(source) @ slope).float(), source, target
    )
    middle = tuple(slice(n // 2 - 3, n // 2 + 3) for n in target.shape)
    np.testing.assert_allclose(
        result[middle], (compute_world_positions(target) @ slope)[middle], atol=0.01
    )
    assert np.allclose(target.affine[1, 2], 0) == (degrees != 5)


def test_downsampling_averages_voxels():
    volume = torch.rand(8, 8, 6)
    source = make_ras_grid(volume.shape, (1, 1, 1))
    result = resample_volume(volume, source, make_working_grid(source, (2, 4, 3)))
    torch.testing.assert_close(result, torch.nn.functional.avg_pool3d(volume[None], (2, 4, 3))[0])


def test_resampling_does_not_alias_its_input():
    volume = torch.ones(4, 4, 4)
    grid = make_ras_grid(volume.shape, (1, 1, 1))
    resample_volume(volume, grid, grid).zero_()
    assert volume.eq(1).all()


def test_bounding_box_of_crop_corners_equals_the_crop():
    grid = make_ras_grid((9, 9, 9), (1, 2, 3))
    box = np.s_[2:5, 0:9, 8:9]
    assert grid.compute_bounding_box(grid.crop(box).corners) == box


def test_find_label_boxes():
    labels = torch.zeros(6, 7, 8, dtype=torch.uint8)
    assert find_bounding_box(labels) is None
    labels[1:3, 2:5, 4:5] = 2
    labels[5, 6, 7] = 9
    assert find_label_boxes(labels) == {2: np.s_[1:3, 2:5, 4:5], 9: np.s_[5:6, 6:7, 7:8]}


def test_filters_agree_with_scipy():
    volume = torch.rand(7, 8, 9)
    expected = ndimage.gaussian_filter(volume.numpy(), (1, 0, 1.5), mode="nearest", truncate=2)
    np.testing.assert_allclose(apply_gaussian_blur(volume, (1, 0, 1.5)), expected, atol=1e-5)
    assert np.array_equal(apply_maximum_filter(volume), ndimage.maximum_filter(volume.numpy(), 3))


@given(
    origin=st.tuples(*[st.floats(-200, 200)] * 3),
    boundary=st.tuples(*[st.integers(0, 6)] * 3),
    offset=st.tuples(*[st.floats(-0.0009, 0.0009) | st.floats(-0.5, 0.5)] * 3),
)
def test_the_box_around_one_point_is_the_voxel_that_contains_it(origin, boundary, offset):
    grid = Grid((6, 6, 6), from_matvec(np.diag([0.9, -1.1, 3.0]), origin))
    index = np.clip(np.add(boundary, offset) - 0.5, -0.5, 5.5)
    box = grid.compute_bounding_box(apply_affine(grid.affine, index)[None])
    assert grid.crop(box).shape == (1, 1, 1)
    assert np.abs(index - [side.start for side in box]).max() < 0.502


@pytest.mark.parametrize("index", [-1.5, -0.51, 5.51, 6.5])
def test_the_box_around_a_point_outside_the_grid_is_empty(index):
    grid = Grid((6, 6, 6), np.eye(4))
    assert grid.crop(grid.compute_bounding_box(np.array([[index, 2, 2]]))).shape == (0, 1, 1)

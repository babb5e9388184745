import numpy as np
import pytest
from scipy import ndimage

from shared_ops.images.resolution import estimate_slice_thickness

NOISE = np.random.default_rng(0).normal(size=(60, 60, 60))
TEXTURE = 10 + ndimage.gaussian_filter(NOISE, 0.7) + 8 * ndimage.gaussian_filter(NOISE, 2.5)


def simulate_thick_slices(voxels, axis, thickness, order=1):
    """Average `thickness` slices, and interpolate back to the grid of `voxels`."""
    lines = np.moveaxis(voxels, axis, 0)
    slices = lines.reshape(-1, thickness, *lines.shape[1:]).mean(1)
    resampled = ndimage.zoom(slices, (thickness, 1, 1), order=order, mode="nearest", grid_mode=True)
    return np.moveaxis(resampled, 0, axis)


@pytest.mark.parametrize(("axis", "thickness", "order"), [(0, 3, 1), (1, 4, 0), (2, 5, 3)])
def test_the_thickness_before_resampling_is_estimated(axis, thickness, order):
    voxels = simulate_thick_slices(TEXTURE, axis, thickness, order)
    expected = [thickness if index == axis else 1 for index in range(3)]
    assert estimate_slice_thickness(voxels, (1, 1, 1)).tolist() == expected


def test_a_low_resolution_along_all_axes_is_detected():
    voxels = TEXTURE
    for axis in range(3):
        voxels = simulate_thick_slices(voxels, axis, 3)
    assert estimate_slice_thickness(voxels, (1, 1, 1)).tolist() == [3, 3, 3]


@pytest.mark.parametrize(
    ("voxels", "spacing"),
    [
        (TEXTURE, [1, 1, 1]),
        (np.pad(TEXTURE[:30], [(40, 40), (0, 0), (0, 0)]), [1, 1, 1]),
        (TEXTURE.repeat(2, 0), [0.5, 1, 1]),
        (TEXTURE[:, :, ::2], [1, 1, 2]),
        (np.zeros((20, 20, 20)), [1, 1, 1]),
    ],
)
def test_an_image_with_full_detail_has_its_spacing(voxels, spacing):
    assert estimate_slice_thickness(voxels, spacing).tolist() == spacing

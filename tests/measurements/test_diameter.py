import numpy as np
import pytest
from nibabel.affines import apply_affine
from scipy.spatial import KDTree

from shared_ops.images.geometry import make_ras_grid
from shared_ops.io.reader import read_labels
from shared_ops.measurements.diameter import measure_largest_diameter
from tests.helpers import REAL_DATA, needs_real_data


def make_tube(spacing, diameter, degrees, bend_mm, bulge_mm=0):
    grid = make_ras_grid(np.ceil(np.divide((200, 90, 160), spacing)).astype(int), spacing)
    z = np.linspace(-60, 220, 1200)
    x = 100 + (z - 80) * np.tan(np.radians(degrees))
    line = np.transpose([x, 45 + bend_mm * np.sin(z / 40), z])
    voxels = apply_affine(grid.affine, np.indices(grid.shape).reshape(3, -1).T)
    distance, nearest = KDTree(line).query(voxels, distance_upper_bound=40)
    widths = diameter + bulge_mm * np.exp(-(((np.r_[z, 0][nearest] - 80) / 35) ** 2))
    return (distance <= widths / 2).reshape(grid.shape), grid


@pytest.mark.parametrize(
    ("spacing", "diameter", "degrees", "bend_mm", "bulge_mm"),
    [
        ((1.5, 1.5, 1.5), 20, 0, 0, 0),
        ((1.2, 1.2, 2), 24, 40, 12, 0),
        ((0.9, 0.9, 5), 22, 30, 10, 0),
        ((1.5, 1.5, 3), 45, 25, 8, 0),
        ((1.5, 1.5, 3), 20, 20, 8, 30),
    ],
)
def test_a_tilted_curved_tube_is_measured_perpendicular_to_its_centreline(
    spacing, diameter, degrees, bend_mm, bulge_mm
):
    result = measure_largest_diameter(*make_tube(spacing, diameter, degrees, bend_mm, bulge_mm))
    assert result.mm == pytest.approx(diameter + bulge_mm, abs=1)


def test_a_short_vessel_has_no_diameter():
    mask, grid = make_tube((3, 3, 3), 20, 0, 0)
    mask[..., 3:] = False
    assert measure_largest_diameter(mask, grid) is None
    assert measure_largest_diameter(mask & False, grid) is None


@pytest.mark.parametrize("shape", ["arch", "bifurcation", "blob", "hollow sac"])
def test_branches_and_adjacent_components_are_ignored(shape):
    x, y, z = np.indices((80, 50, 110)) * 1.5 - np.reshape([60, 37, 0], (3, 1, 1, 1))
    sac = 10 + 15 * np.exp(-(((z - 80) / 35) ** 2))
    mask, expected = {
        "arch": (np.hypot(np.hypot(x, (z - 110).clip(0)) - 35, y) < 12, 24),
        "bifurcation": (np.hypot(abs(x) - 0.5 * (50 - z).clip(0), y) < np.where(z < 50, 7, 10), 20),
        "blob": ((np.hypot(x, y) < 10) | (np.linalg.norm([x - 40, y, z - 80], axis=0) < 12), 20),
        "hollow sac": ((np.hypot(x, y) < sac) & (np.hypot(x, y) > 3 * (sac > 14)), 50),
    }[shape]
    result = measure_largest_diameter(mask, make_ras_grid(mask.shape, [1.5] * 3))
    assert result.mm == pytest.approx(expected, abs=2)


def test_an_aneurysm_at_the_end_of_the_scan_is_uncertain():
    mask, grid = make_tube((1.5, 1.5, 3), 20, 0, 0, 30)
    assert not measure_largest_diameter(mask, grid).is_uncertain
    assert measure_largest_diameter(
        mask[..., :27], grid.crop(np.s_[0:134, 0:60, 0:27])
    ).is_uncertain


@needs_real_data
@pytest.mark.parametrize("case", [5, 7, 10, 26, 33])
def test_ground_truth_with_part_of_the_arch_has_a_normal_diameter(case):
    labels = read_labels(REAL_DATA / "btcv" / "labels" / f"btcv_{case:04}.nii.gz")
    assert 20 < measure_largest_diameter(labels.array == 8, labels.grid).mm < 38

import numpy as np
import pytest
import torch
from monai import metrics
from scipy import ndimage

from shared_ops.images.geometry import make_ras_grid
from shared_ops.io.reader import read_volume
from shared_ops.measurements.structures import measure_structures
from shared_ops.metrics.overlap import compute_dice, compute_volume_agreement
from shared_ops.metrics.surface import compare_masks
from shared_ops.visualization.preview import draw_preview
from tests.helpers import save_nifti


def test_surface_metrics_equal_monai_metrics():
    predicted, truth = np.zeros((2, 20, 20, 20), bool)
    predicted[0:12, 4:12, 4:12] = True
    truth[2:16, 5:14, 6:12] = True
    spacing = (1.0, 2.0, 3.0)
    predicted_batch = torch.tensor(predicted[None, None])
    truth_batch = torch.tensor(truth[None, None])
    directed_distances = [
        metrics.compute_average_surface_distance(*pair, True, spacing=spacing)
        for pair in ((predicted_batch, truth_batch), (truth_batch, predicted_batch))
    ]
    expected = {
        "dice": metrics.compute_dice(predicted_batch, truth_batch),
        "msd_mm": sum(directed_distances) / 2,
        "hd95_mm": metrics.compute_hausdorff_distance(
            predicted_batch, truth_batch, True, percentile=95, spacing=spacing
        ),
        "surface_dice": metrics.compute_surface_dice(
            predicted_batch, truth_batch, [2.0], True, spacing=spacing
        ),
    }
    assert compare_masks(predicted, truth, spacing, 2.0) == pytest.approx(
        {name: value.item() for name, value in expected.items()}
    )


def test_dice_is_nan_for_a_label_absent_from_both():
    predicted, truth = np.array([[1, 1, 2, 0], [1, 0, 0, 0]], np.uint8)
    np.testing.assert_allclose(compute_dice(predicted, truth, 3), [2 / 3, 0, np.nan])


def test_volume_agreement_counts_only_the_common_field_of_view():
    long = np.ones((4, 4, 20), np.uint8)
    short = np.ones((4, 4, 10), np.uint8)
    long[2:] = 0
    short[1:] = 0
    scans = [(labels, make_ras_grid(labels.shape, (1, 1, 1))) for labels in (long, short)]
    assert compute_volume_agreement(*scans, 1) == pytest.approx([2 / 3])


def test_measurements_come_from_unclipped_voxels(tmp_path):
    labels = np.zeros((6, 6, 6), np.uint8)
    voxels = np.zeros((6, 6, 6), np.int16)
    labels[1, 2, 1:3] = 1
    voxels[1, 2, 1:3] = (900, 1100)
    labels[5, 3, 3] = 2
    scan = read_volume(save_nifti(tmp_path / "a.nii", voxels, np.diag([-5, 10, 20, 1])))
    rows = [
        list(row.values())[:7]
        for row in measure_structures(scan, labels, dict(enumerate("abc", 1)))
    ]
    assert rows == [
        [1, "a", "ok", 2, 1000, 1000, 100],
        [2, "b", "cut off", 1, 0, 0, 0],
        [3, "c", "absent", 0, None, None, None],
    ]


@pytest.mark.parametrize("spacing", [(1, 1, 1), (0.7, 0.8, 2.5), (1.25, 2, 5), (1, 1, 6)])
def test_eroded_intensities_match_a_distance_transform(tmp_path, spacing):
    random = np.random.default_rng(0)
    labels = (ndimage.gaussian_filter(random.normal(size=(40, 40, 24)), 5) > 0).astype(np.uint8)
    voxels = random.integers(-1000, 3000, labels.shape, np.int16)
    scan = read_volume(save_nifti(tmp_path / "a.nii", voxels, np.diag([*spacing, 1])))
    eroded_voxels = voxels[ndimage.distance_transform_edt(labels, spacing) > 5.0001]
    (row,) = measure_structures(scan, labels, {1: "a"})
    actual = [row[f"eroded_{name}_intensity"] for name in ("mean", "median", "sd")]
    assert actual == pytest.approx(
        [eroded_voxels.mean(), np.median(eroded_voxels), eroded_voxels.std()], abs=0.051
    )


@pytest.mark.parametrize(("mm", "panel"), [(10, 480), (1, 176)])
@pytest.mark.parametrize("direction", [1, -1])
def test_preview_uses_the_radiological_convention(tmp_path, direction, mm, panel):
    labels = np.zeros((20, 20, 20), np.uint8)
    labels[14:18, 14:18, 14:18] = 1
    labels = labels[::direction].copy()
    scan = read_volume(
        save_nifti(tmp_path / "a.nii", labels * 0, np.diag([direction * mm, mm, mm, 1]))
    )
    preview = np.asarray(
        draw_preview(scan, labels, measure_structures(scan, labels, {1: "a"}), (0, 1), "a")
    )
    # Right, anterior and superior are the upper left of all three planes.
    near = panel // 5
    far = 4 * panel // 5
    for left in range(0, 3 * panel, panel):
        assert preview[34 + near, left + near].any()
        assert not preview[34 + near, left + far].any()
        assert not preview[34 + far, left + near].any()

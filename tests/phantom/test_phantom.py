import numpy as np
import pytest

from shared_ops.bundling import Bundle
from shared_ops.bundling.shipped import ABDOMEN
from shared_ops.images.geometry import make_ras_grid
from shared_ops.io.volume import Volume
from shared_ops.metrics.overlap import compute_dice
from shared_ops.phantom.paint import MODEL_FILE, read_tissue_hu
from shared_ops.phantom.pairs import simulate_noncontrast
from shared_ops.phantom.shape_model import compute_shape_model
from tests.helpers import REAL_DATA, compute_displacements, load_array, needs_real_data


def test_the_phantom_is_unenhanced_and_has_its_liver_on_the_right(phantom):
    image, labels = map(load_array, phantom)
    assert list(read_tissue_hu())[1:14] == Bundle(ABDOMEN).get("labels")
    assert set(np.unique(labels)) == set(range(14))
    assert 25 < np.median(image[labels == 8]) < 55
    assert np.nonzero(labels == 6)[0].mean() > np.nonzero(labels == 1)[0].mean()


@needs_real_data
def test_the_stored_shape_model_is_reproducible():
    stored = np.load(MODEL_FILE)["tissues"]
    computed = compute_shape_model(str(REAL_DATA / "btcv"))
    assert compute_dice(computed, stored, 16).min() > 0.98


def test_the_simulated_scan_is_unenhanced_deformed_and_does_not_leak_the_labels():
    labels = np.zeros((60, 60, 60), np.uint8)
    labels[15:45, 15:45, 15:45] = 6
    grid = make_ras_grid(labels.shape, [2] * 3)
    scan, ground_truth = (
        Volume(array, grid, None, None) for array in (np.full(grid.shape, 150.0, "f4"), labels)
    )
    simulated = simulate_noncontrast(scan, ground_truth)
    assert simulated.image.header.get_zooms()[2] == 5
    assert compute_displacements(simulated.motion, grid).norm(dim=-1)[labels > 0].mean() >= 10
    motionless = simulate_noncontrast(
        scan, ground_truth, motion_mm=0, slice_mm=2, noise_hu=0
    ).image.get_fdata()
    assert motionless[30, 30, 30] == pytest.approx(58, abs=8)
    # The input has no edge at the organ's outline, so the output must have no sharp or aligned one.
    gradients = np.diff(motionless[:30, 20:40, 20:40], axis=0)
    assert np.abs(gradients).max() < 0.35 * (motionless[0, 30, 30] - motionless[30, 30, 30])
    assert gradients.argmin(0).std() > 0.3

"""Overlap of two label maps, and agreement of their volumes."""

import numpy as np

from shared_ops.images.geometry import Grid


def count_label_voxels(labels: np.ndarray, class_count: int) -> np.ndarray:
    """Count the voxels of each id from 1 to `class_count`."""
    flat = labels.ravel("K")
    return np.bincount(flat[flat > 0], minlength=class_count + 1)[1 : class_count + 1]


def _compute_dice_ratio(
    intersection: np.ndarray, first: np.ndarray, second: np.ndarray
) -> np.ndarray:
    total = first + second
    return np.divide(2 * intersection, total, out=np.full(len(total), np.nan), where=total > 0)


def compute_dice(predicted: np.ndarray, truth: np.ndarray, class_count: int) -> np.ndarray:
    """Dice of ids 1 to `class_count`: NaN where absent from both maps, 0 where absent from one."""
    intersection = count_label_voxels(predicted * (predicted == truth), class_count)
    return _compute_dice_ratio(
        intersection,
        count_label_voxels(predicted, class_count),
        count_label_voxels(truth, class_count),
    )


def compute_binary_dice(predicted: np.ndarray, truth: np.ndarray) -> float:
    """Dice of the foreground, regardless of label id."""
    return float(compute_dice(np.sign(predicted), np.sign(truth), 1)[0])


def compute_volume_agreement(
    first: tuple[np.ndarray, Grid], second: tuple[np.ndarray, Grid], class_count: int
) -> np.ndarray:
    """Per id, `2 min(a, b) / (a + b)` of its volumes in two unregistered scans of one patient.

    Only the common field of view, in scanner coordinates, is counted.
    """
    first_ml, second_ml = (
        count_label_voxels(labels[grid.compute_bounding_box(other_grid.corners)], class_count)
        * grid.voxel_ml
        for (labels, grid), (_, other_grid) in ((first, second), (second, first))
    )
    return _compute_dice_ratio(np.minimum(first_ml, second_ml), first_ml, second_ml)


def compute_mean_or_zero(values: np.ndarray) -> float:
    """Return the mean of the values that are not NaN, or 0 if there are none."""
    valid_values = values[~np.isnan(values)]
    return float(valid_values.mean()) if valid_values.size else 0.0

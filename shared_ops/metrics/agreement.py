"""Evaluate a model on an unlabelled study against the teacher's labels of its contrast scan."""

import numpy as np
import torch

from shared_ops.images.geometry import Grid
from shared_ops.metrics.overlap import compute_dice, count_label_voxels
from shared_ops.registration.aligned import AlignedStudy

# A smaller volume is a fragment at the border of the common field of view.
MIN_ORGAN_ML = 0.5


class TeacherReference:
    """The teacher's `labels` of `study`, warped once to the `grid` of its non-contrast scan.

    Each score is a Dice per organ, and 0 for one that the model misses.
    """

    def __init__(
        self, study: AlignedStudy, grid: Grid, class_count: int, device: str | torch.device
    ) -> None:
        self.study = study
        self.class_count = class_count
        self.labels, self.overlap = (
            tensor.cpu().numpy() for tensor in study.warp_labels(grid, device)
        )
        self.ml = count_label_voxels(self.labels, class_count) * grid.voxel_ml

    def compute_phase_agreement(self, labels: np.ndarray) -> np.ndarray:
        """Score non-contrast `labels` within the overlap; NaN for organs not in the reference."""
        scores = compute_dice(labels * self.overlap, self.labels, self.class_count)
        return np.where(self.ml >= MIN_ORGAN_ML, scores, np.nan)

    def compute_contrast_dice(self, labels: np.ndarray, grid: Grid) -> np.ndarray:
        """Score `labels` on the contrast scan's `grid`. A false-positive organ also scores 0."""
        pair = labels[grid.compute_bounding_box(self.study.grid.corners)], self.study.labels
        counts = np.maximum(*(count_label_voxels(array, self.class_count) for array in pair))
        scores = compute_dice(*pair, self.class_count)
        return np.where(counts * grid.voxel_ml >= MIN_ORGAN_ML, scores, np.nan)

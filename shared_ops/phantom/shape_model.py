"""Compute the phantom's shapes: `python -m shared_ops.phantom.shape_model DATASET_DIR`.

Every training case is warped to align its landmarks with the cohort's mean landmarks. Each voxel's
tissue is then a majority vote, so the result is not the anatomy of any one patient.
"""

import sys

import numpy as np
import torch
import torch.nn.functional as F
from scipy.interpolate import RBFInterpolator
from torch import Tensor

from shared_ops.bundling import Bundle
from shared_ops.bundling.shipped import ABDOMEN
from shared_ops.datasets.datalist import read_datalist
from shared_ops.images.filters import apply_gaussian_blur
from shared_ops.images.resample import sample_at_indices
from shared_ops.phantom.paint import MODEL_FILE, SPACING_MM, read_tissue_hu
from shared_ops.transforms import ReadScand, ToTrainingCased
from shared_ops.transforms.random_values import count_control_points

_SHAPE = (156, 124, 124)
_CONTROL_STEP_MM = 10


def _make_control_points() -> np.ndarray:
    """Return points (x, y, z, 3) that span the model, in mm from the landmarks' centroid."""
    counts = count_control_points(_SHAPE, [SPACING_MM] * 3, _CONTROL_STEP_MM)
    axes = [np.linspace(0, size - 1, count) for size, count in zip(_SHAPE, counts, strict=True)]
    indices = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
    return (indices - np.multiply(_SHAPE, (0.5, 0.48, 0.52))) * SPACING_MM


def _upsample_control_grid(values: np.ndarray) -> Tensor:
    """Interpolate `values` (x, y, z, C) at the control points to every voxel of the model."""
    coarse = torch.from_numpy(values).float().movedim(3, 0)[None].contiguous()
    return F.interpolate(coarse, _SHAPE, mode="trilinear", align_corners=True)[0].movedim(0, 3)


def _compute_landmarks(label: np.ndarray, organ_count: int) -> np.ndarray:
    """Return, per organ, the centroids of its outermost tenth in six directions; NaN if absent."""
    points = np.full((organ_count, 6, 3), np.nan)
    labelled = np.argwhere(label)
    ids = label[tuple(labelled.T)]
    for organ in np.unique(ids):
        voxels = labelled[ids == organ]
        for side, coordinates in enumerate(np.concatenate([voxels.T, -voxels.T])):
            points[organ - 1, side] = voxels[coordinates >= np.quantile(coordinates, 0.9)].mean(0)
    return points.reshape(-1, 3)


def _classify_tissues(image: Tensor, label: Tensor, organ_count: int) -> Tensor:
    """Return `label` with unlabelled voxels classified by HU: air (0), fat, soft tissue, bone."""
    tissue_class = torch.bucketize(
        apply_gaussian_blur(image, [0.7] * 3), torch.tensor([-124.0, -25.0, 150.0])
    )
    return torch.where(label > 0, label, (tissue_class + organ_count) * (tissue_class > 0)).float()


def _select_majority_tissue(fractions: Tensor, organ_count: int) -> Tensor:
    """Return each voxel's majority tissue. Organs keep their mean volume, or thin ones vanish."""
    fractions = apply_gaussian_blur(fractions, [0.8] * 3)
    unlabelled = fractions.clone()
    unlabelled[1 : organ_count + 1] = 0
    model = unlabelled.argmax(0)
    model[fractions[1 : organ_count + 1].sum(0) > fractions[0].clamp(min=0.25)] = organ_count + 1
    for organ in fractions[1 : organ_count + 1].sum((1, 2, 3)).argsort(descending=True) + 1:
        top_indices = fractions[organ].flatten().topk(int(fractions[organ].sum())).indices
        model.view(-1)[top_indices] = organ
    return model


def compute_shape_model(dataset_dir: str) -> np.ndarray:
    """Return tissue ids, in the order of `tissues.json`, on an RAS grid of `SPACING_MM`."""
    labels = Bundle(ABDOMEN).get("labels")
    reader = ReadScand("CT", labels)
    to_training_case = ToTrainingCased((-125, 275), [2 * SPACING_MM] * 3)
    cases = [
        to_training_case(reader(case)) for case in read_datalist(dataset_dir, None, "training")
    ]
    landmarks = [
        _compute_landmarks(case["label"].numpy(), len(labels)) * case["spacing"].numpy()
        for case in cases
    ]
    mean_landmarks = np.nanmean(
        [points - np.nanmean(points, axis=0) for points in landmarks], axis=0
    )
    control_points = _make_control_points()
    counts = torch.zeros(len(read_tissue_hu()), *_SHAPE)
    for case, points in zip(cases, landmarks, strict=True):
        is_present = ~np.isnan(points[:, 0])
        warp = RBFInterpolator(
            mean_landmarks[is_present], points[is_present], kernel="linear", degree=1, smoothing=10
        )
        source_indices = (
            warp(control_points.reshape(-1, 3)).reshape(control_points.shape)
            / case["spacing"].numpy()
        )
        tissues = _classify_tissues(case["image"].float(), case["label"], len(labels))
        # Offset by 1, so that 0 marks voxels outside the scan, which do not vote.
        votes = sample_at_indices(tissues + 1, _upsample_control_grid(source_indices), nearest=True)
        counts.scatter_add_(0, (votes.long() - 1).clamp(min=0)[None], (votes > 0).float()[None])
    counts[0] += (counts.sum(0) < len(cases) / 4) * len(cases)
    return _select_majority_tissue(counts / counts.sum(0), len(labels)).to(torch.uint8).numpy()


if __name__ == "__main__":
    np.savez_compressed(MODEL_FILE, tissues=compute_shape_model(sys.argv[1]))

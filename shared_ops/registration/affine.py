"""Linear registration: an exhaustive translation search, then affine fits to block matches."""

import numpy as np
import torch
from nibabel.affines import from_matvec
from torch import Tensor

from shared_ops.images.filters import apply_gaussian_blur, apply_mean_filter
from shared_ops.images.geometry import rescale_grid
from shared_ops.images.resample import compute_voxel_positions, resample_volume
from shared_ops.registration.descriptors import MIND_CHANNELS, compute_block_mean, compute_mind_ssc
from shared_ops.registration.levels import Comparison, Image
from shared_ops.registration.search import find_best_shifts

_TRANSLATION_STEP_MM = 12.0
# Ridge regularisation towards the identity, since a thin slab does not constrain the scale along z.
_RIDGE_MM = 10.0
_REWEIGHTING_ITERATIONS = 10


def find_best_translation(fixed: Image, moving: Image) -> np.ndarray:
    """Return the translation (4, 4) in mm from `fixed` to `moving` that best aligns descriptors.

    Only the orientation in the headers is used, since the two origins may be unrelated.
    """
    step = [_TRANSLATION_STEP_MM] * 3
    grids = [rescale_grid(fixed.grid, step), rescale_grid(moving.grid, step, along=fixed.grid)]
    fixed_features, moving_features = (
        compute_mind_ssc(resample_volume(image.values, image.grid, grid.subdivide_voxels(2)), 2)
        for image, grid in zip((fixed, moving), grids, strict=True)
    )
    size = np.add(fixed_features.shape[1:], moving_features.shape[1:]).tolist()

    def cross_correlate(a: Tensor, b: Tensor) -> Tensor:
        spectra = torch.fft.rfftn(a, size).conj() * torch.fft.rfftn(b, size)
        return torch.fft.irfftn(spectra.sum(0), size)

    energies = [
        features.square().sum(0, keepdim=True) for features in (fixed_features, moving_features)
    ]
    masks = [torch.ones_like(energy) for energy in energies]
    overlap_energy = cross_correlate(energies[0], masks[1]) * cross_correlate(masks[0], energies[1])
    # Partly normalised: a plain sum favours large overlaps, and a correlation tiny ones.
    scores = (
        cross_correlate(fixed_features, moving_features)
        / overlap_energy.clamp(min=1e-2 * overlap_energy.max() + 1e-9) ** 0.25
    )
    peak_index = np.array(np.unravel_index(int(scores.argmax()), size))
    shift = np.where(peak_index < moving_features.shape[1:], peak_index, peak_index - size)
    return grids[1].affine @ from_matvec(np.eye(3), shift) @ np.linalg.inv(grids[0].affine)


def compute_affine_update(comparison: Comparison) -> np.ndarray:
    """Return the affine map (4, 4) fitted to each cell's minimum-cost shift, in both directions."""
    cells = comparison.cells
    steps = comparison.steps
    centres = (
        compute_voxel_positions(cells.shape, cells.affine, torch.device("cpu")).view(-1, 3).numpy()
    )
    source_points = []
    target_points = []
    weights = []
    for backwards in (False, True):
        costs = apply_mean_filter(comparison.compute_costs(backwards).movedim((0, 1, 2), (3, 4, 5)))
        shifts = find_best_shifts(costs.flatten(3).movedim(3, 0)).cpu().numpy()
        matches = centres + shifts @ steps.affine[:3, :3].T
        source_points.append(matches if backwards else centres)
        target_points.append(centres if backwards else matches)
        # Weight by brightness, or the static skin and table would dominate the moving organs.
        brightness = apply_gaussian_blur(comparison.images[backwards], [1.0] * 3).square()
        edges = comparison.descriptors[backwards][:MIND_CHANNELS].square().sum(0)
        structure = edges * brightness * comparison.overlap
        weights.append(
            compute_block_mean(structure, comparison.level.cell_size).flatten().cpu().numpy()
        )
    return fit_affine(
        np.concatenate(source_points), np.concatenate(target_points), np.concatenate(weights)
    )


def fit_affine(
    source_points: np.ndarray, target_points: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Fit an affine map (4, 4) to weighted point pairs (N, 3) in mm, down-weighting outliers."""
    weights = weights + 1e-9
    centre = np.average(source_points, 0, weights)
    points = np.column_stack([source_points - centre, np.ones(len(source_points))])
    ridge = np.diag([_RIDGE_MM**2] * 3 + [0])
    robust_weights = weights
    for _ in range(_REWEIGHTING_ITERATIONS):
        weighted_points = points.T * (robust_weights / robust_weights.sum())
        solution = np.linalg.solve(
            weighted_points @ points + ridge, weighted_points @ (target_points - source_points)
        )
        squared_errors = np.square(points @ solution - (target_points - source_points)).sum(1)
        median_error = np.quantile(squared_errors, 0.5, weights=weights, method="inverted_cdf")
        robust_weights = weights / (1 + squared_errors / (4 * median_error + 1e-6))
    linear = solution[:3].T
    return from_matvec(np.eye(3) + linear, solution[3] - linear @ centre)

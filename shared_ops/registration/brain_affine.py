"""Affine registration of a T1 head, with or without skull, to the brain template."""

from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np
import torch
from nibabel.affines import apply_affine, from_matvec
from scipy.fft import next_fast_len
from scipy.spatial.transform import Rotation
from torch import Tensor

from shared_ops.images.filters import apply_gaussian_blur
from shared_ops.images.geometry import Grid, rescale_grid
from shared_ops.images.resample import (
    compute_voxel_positions,
    resample_volume,
    sample_at_indices,
    to_device_tensor,
)
from shared_ops.registration.brain_template import TEMPLATE_GRID, load_brain_template

COARSE_MM = 6.0
FINE_MM = 3.0
# Pitch, roll and yaw, in degrees.
_ANGLES = list(product(range(-45, 46, 15), (-20, 0, 20), (-20, 0, 20)))
# The template is larger than most brains.
_SCALES = (0.72, 0.84, 0.97)
_CANDIDATES_PER_SCALE = 2
_ROW_STEPS = {COARSE_MM: 2, FINE_MM: 5}
_CENTRE = TEMPLATE_GRID.corners.mean(0)


@dataclass(frozen=True)
class BrainFit:
    """The `affine` from MNI to the scan's world coordinates, and the quality of that fit.

    `coverage` is the fraction of the brain within the scan, and `similarity` the correlation there.
    """

    affine: np.ndarray
    similarity: float
    coverage: float

    @property
    def score(self) -> float:
        return self.similarity * self.coverage**0.5


def _compute_local_contrast(image: Tensor) -> Tensor:
    """Normalise by the local mean and deviation, which removes bias field and intensity scale."""
    image = apply_gaussian_blur(image, [0.6] * 3)
    detail = image - apply_gaussian_blur(image, [1.8] * 3)
    return detail / (apply_gaussian_blur(detail.square(), [1.8] * 3) + 0.02**2).sqrt()


class _TemplateLevel:
    """The template at `spacing_mm`, with the Jacobian for Gauss-Newton steps."""

    def __init__(self, spacing_mm: float) -> None:
        self.grid = rescale_grid(TEMPLATE_GRID, [spacing_mm] * 3)
        brain = resample_volume(load_brain_template(), TEMPLATE_GRID, self.grid)
        inside = apply_gaussian_blur((brain > 0.2).float(), [0.6] * 3) > 0.3
        contrast = _compute_local_contrast(brain)
        self.masked = (contrast - contrast[inside].mean()) * inside
        # Twelve parameters need only some of the points; whole rows keep left and right alike.
        _, y, z = np.indices(self.grid.shape, sparse=True)
        inside &= torch.from_numpy((y + 2 * z) % _ROW_STEPS[spacing_mm] == 0)
        points = compute_voxel_positions(self.grid.shape, self.grid.affine, brain.device)[inside]
        self.points = torch.cat([points, torch.ones(len(points), 1)], 1)
        self.values = self.masked[inside]
        gradients = torch.stack(torch.gradient(contrast, spacing=spacing_mm), 3)[inside]
        self.jacobian = (gradients[:, :, None] * self.points[:, None]).flatten(1)

    def refine_fit(
        self, contrast: Tensor, grid: Grid, affine: np.ndarray, step_count: int
    ) -> BrainFit:
        """Run inverse compositional steps (Baker and Matthews, 2004) on the points in `grid`."""
        max_indices = to_device_tensor(grid.shape, contrast.device) - 1
        for _ in range(step_count):
            indices = self.points @ to_device_tensor(
                (np.linalg.inv(grid.affine) @ affine)[:3].T, max_indices.device
            )
            is_inside = ((indices >= 0) & (indices <= max_indices)).all(1)
            scan_values = sample_at_indices(contrast, indices[is_inside][None, None]).flatten()
            scan_values = scan_values - scan_values.mean()
            template_values = self.values[is_inside]
            jacobian = self.jacobian[is_inside]
            similarity = torch.cosine_similarity(scan_values, template_values, 0).item()
            fit = BrainFit(affine, similarity, is_inside.float().mean().item())
            if not similarity > 0.05:
                break
            error = (
                scan_values * (template_values @ template_values / (scan_values @ template_values))
                - template_values
            )
            step = np.linalg.lstsq((jacobian.T @ jacobian).double(), (error @ jacobian).double())[0]
            affine = affine @ np.linalg.inv(
                np.eye(4) + np.vstack([step.reshape(3, 4), np.zeros(4)])
            )
        return fit

    def search_poses(self, contrast: Tensor, grid: Grid, scale: float) -> list[np.ndarray]:
        """Return the best rotations at `scale` as affines, each with its best translation."""
        size = [
            next_fast_len(max(scan_size + template_size // 4, template_size), True)
            for scan_size, template_size in zip(grid.shape, self.grid.shape, strict=True)
        ]
        spectrum = torch.fft.rfftn(contrast, size)
        poses, templates = _make_posed_templates(scale)
        spectra = (spectrum * torch.fft.rfftn(template, size).conj() for template in templates)
        peaks = (
            torch.fft.irfftn(product_spectrum, size).flatten().max(0)
            for product_spectrum in spectra
        )
        scores, peak_indices = map(torch.stack, zip(*peaks, strict=True))
        # The correlation wraps around; the brain's centre lies within the scan, or near it.
        half_size = np.subtract(self.grid.shape, 1) / 2
        margin = np.subtract(size, grid.shape) / 2
        candidates = []
        for pose_index in scores.topk(_CANDIDATES_PER_SCALE).indices.tolist():
            voxel = (
                np.unravel_index(int(peak_indices[pose_index]), size) + half_size + margin
            ) % size - margin
            candidates.append(
                from_matvec(np.eye(3), apply_affine(grid.affine, voxel) - _CENTRE)
                @ poses[pose_index]
            )
        return candidates


_get_template_level = cache(_TemplateLevel)


@cache
def _make_posed_templates(scale: float) -> tuple[list[np.ndarray], list[Tensor]]:
    """Return the poses at `scale`, and the coarse template in each, normalised to a norm of 1."""
    level = _get_template_level(COARSE_MM)
    rotations = scale * Rotation.from_euler("xyz", _ANGLES, True).as_matrix()
    poses = [from_matvec(rotation, _CENTRE - rotation @ _CENTRE) for rotation in rotations]
    grids = (Grid(level.grid.shape, pose @ level.grid.affine) for pose in poses)
    templates = (resample_volume(level.masked, grid, level.grid) for grid in grids)
    return poses, [template / template.norm() for template in templates]


def refit_brain(image: Tensor, grid: Grid, initial_affine: np.ndarray) -> BrainFit:
    """Run only the last stage of `fit_brain`, from `initial_affine`."""
    return _get_template_level(FINE_MM).refine_fit(
        _compute_local_contrast(image), grid, initial_affine, 15
    )


def fit_brain(image: Tensor, grid: Grid) -> BrainFit:
    """Register the template to `image`, a head scaled to 0..1 on an RAS `grid` of `FINE_MM`."""
    coarse_grid = rescale_grid(grid, [COARSE_MM] * 3)
    contrast = _compute_local_contrast(resample_volume(image, grid, coarse_grid))
    coarse = _get_template_level(COARSE_MM)
    poses = [
        pose for scale in _SCALES for pose in coarse.search_poses(contrast, coarse_grid, scale)
    ]
    coarse_affines = [coarse.refine_fit(contrast, coarse_grid, pose, 15).affine for pose in poses]
    # Select at the fine level: at the coarse one, a small head's scalp resembles a large cortex.
    contrast = _compute_local_contrast(image)
    fine = _get_template_level(FINE_MM)
    best_fit = max(
        (fine.refine_fit(contrast, grid, initial_affine, 3) for initial_affine in coarse_affines),
        key=lambda fit: fit.score,
    )
    return fine.refine_fit(contrast, grid, best_fit.affine, 15)

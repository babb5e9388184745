"""Simulate the non-contrast scan of a study from a labelled contrast scan."""

from dataclasses import dataclass

import nibabel as nib
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shared_ops.images.filters import apply_gaussian_blur
from shared_ops.images.geometry import Grid, reorient_to_ras, rescale_grid
from shared_ops.images.resample import compute_voxel_positions, resample_volume
from shared_ops.io.volume import Volume
from shared_ops.phantom.paint import read_organ_hu
from shared_ops.registration import Deformation

_CPU = torch.device("cpu")
# Contrast does not reach tissue below this.
_FLUID_HU = 5.0
_BONE_HU = 230.0
_OTHER_TISSUE_GAIN = 0.65
_FIELD_MM = 8.0


@dataclass(frozen=True, eq=False)
class SimulatedScan:
    """The `image`, its ground-truth `labels`, and the exact `motion` to the contrast scan."""

    image: nib.Nifti1Image
    labels: nib.Nifti1Image
    motion: Deformation


def simulate_noncontrast(
    scan: Volume,
    labels: Volume,
    seed: int = 0,
    motion_mm: float = 12.0,
    slice_mm: float = 5.0,
    noise_hu: float = 12.0,
) -> SimulatedScan:
    """Return `scan` without contrast, at another breath-hold, with new slice thickness and noise.

    Unlike `RandDeEnhanced`, which subtracts, this scales each organ's values to a typical
    unenhanced median.

    Args:
        labels: BTCV's ids, on the grid of `scan`.
        motion_mm: the mean displacement in the organs.
        slice_mm: the slice thickness of the result.
        noise_hu: the standard deviation of the added noise.
    """
    rng = np.random.default_rng(seed)
    grid = reorient_to_ras(scan.grid)
    image = resample_volume(torch.from_numpy(scan.array), scan.grid, grid).contiguous()
    organs = resample_volume(
        torch.from_numpy(labels.array), scan.grid, grid, nearest=True
    ).contiguous()
    motion = _simulate_breathing(organs, grid, motion_mm, rng)
    warped, _ = motion.warp_volume(_remove_contrast(image, organs, grid, rng), grid, grid)
    output_grid = rescale_grid(grid, [*grid.spacing[:2], slice_mm])
    noisy = resample_volume(warped, grid, output_grid).numpy() + rng.normal(
        0, noise_hu, output_grid.shape
    )
    ground_truth, _ = motion.warp_volume(organs, grid, output_grid, nearest=True)
    return SimulatedScan(
        nib.Nifti1Image(noisy.round().astype(np.int16), output_grid.affine),
        nib.Nifti1Image(ground_truth.numpy(), output_grid.affine),
        motion,
    )


def _remove_contrast(image: Tensor, organs: Tensor, grid: Grid, rng: np.random.Generator) -> Tensor:
    gain = torch.where(
        apply_gaussian_blur(image, 2 / grid.spacing) > _BONE_HU, 1.0, _OTHER_TISSUE_GAIN
    )
    coarse_grid = rescale_grid(grid, [_FIELD_MM] * 3)
    # Displaced and then blurred, so that the labels' outlines do not leak into the image.
    jitter = Deformation(np.eye(4), 2.5 * _generate_smooth_noise(coarse_grid, 25, rng), coarse_grid)
    displaced, _ = jitter.warp_volume(organs, grid, grid, nearest=True)
    for label_id, unenhanced_hu in enumerate(read_organ_hu(), start=1):
        if (organ_hu := image[organs == label_id]).numel():
            target_hu = unenhanced_hu + rng.normal(0, 3) - _FLUID_HU
            current_hu = organ_hu.median().item() - _FLUID_HU
            gain[displaced == label_id] = min(max(target_hu, 1) / max(current_hu, 1), 1)
    return image - (image - _FLUID_HU).relu_() * (1 - apply_gaussian_blur(gain, 3 / grid.spacing))


def _simulate_breathing(
    organs: Tensor, grid: Grid, mean_mm: float, rng: np.random.Generator
) -> Deformation:
    """Return mostly craniocaudal motion, largest below the diaphragm and least at the back."""
    coarse_grid = rescale_grid(grid, [_FIELD_MM] * 3)
    inside = resample_volume(organs, grid, coarse_grid, nearest=True) > 0
    points = compute_voxel_positions(coarse_grid.shape, coarse_grid.affine, _CPU)
    peak = points[inside].mean(0) + torch.tensor([0.0, 20.0, 30.0])
    amplitude = (
        ((points - peak) / torch.tensor([130.0, 90.0, 130.0])).square().sum(-1).div(-2).exp()
    )
    direction = torch.tensor([0.0, -0.35, 1.0]) * rng.choice([-1, 1])
    field = amplitude * (
        direction.view(3, 1, 1, 1) + 0.2 * _generate_smooth_noise(coarse_grid, 70, rng)
    )
    return Deformation(np.eye(4), field * mean_mm / field.norm(dim=0)[inside].mean(), coarse_grid)


def _generate_smooth_noise(grid: Grid, step_mm: float, rng: np.random.Generator) -> Tensor:
    knot_counts = np.ceil(grid.spacing * grid.shape / step_mm).astype(int) + 1
    values = torch.from_numpy(rng.normal(size=(1, 3, *knot_counts))).float()
    return apply_gaussian_blur(F.interpolate(values, grid.shape, mode="trilinear")[0], [1.0] * 3)

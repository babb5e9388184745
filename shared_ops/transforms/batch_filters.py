"""Filters for a batch (B, C, X, Y, Z) whose parameters differ per sample."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from shared_ops.transforms.random_values import make_vector


def _apply_along_axis(volume: Tensor, matrix: Tensor, axis: int) -> Tensor:
    """Multiply each line along the spatial `axis` with its sample's `matrix` (B, out, in)."""
    matrix = matrix.expand(len(volume), -1, -1)
    subscripts = ("bix,bcxyz->bciyz", "biy,bcxyz->bcxiz", "biz,bcxyz->bcxyi")
    return torch.einsum(subscripts[axis], matrix, volume)


def _normalize_rows(matrix: Tensor) -> Tensor:
    return matrix / matrix.sum(2, keepdim=True).clamp(min=1e-6)


def blur_batch(volume: Tensor, sigma: Tensor | float, axes: Sequence[int] = (0, 1, 2)) -> Tensor:
    """Apply a Gaussian filter along the spatial `axes`.

    Args:
        sigma: in voxels: a number, or (B or 1, 3 or 1, 1, 1, 1) per sample and axis.
    """
    sigmas = sigma if isinstance(sigma, Tensor) else make_vector(volume, [sigma])
    sigmas = sigmas.flatten(1).expand(-1, 3).clamp(min=1e-3)
    for axis in axes:
        positions = torch.arange(volume.shape[2 + axis], device=volume.device)
        squared = ((positions[:, None] - positions) / sigmas[:, axis, None, None]).square()
        # Truncated, since denormal weights are slow on a CPU.
        weights = (-0.5 * squared.clamp(max=9)).exp() * (squared < 9)
        volume = _apply_along_axis(volume, _normalize_rows(weights), axis)
    return volume


def thicken_slices(volume: Tensor, factor: Tensor, axis: int) -> Tensor:
    """Average along `axis` into slabs of `factor` (B, 1, 1, 1, 1) voxels, and interpolate back.

    The slabs start at a random offset. A `factor` of 1 changes nothing.
    """
    factor = factor.reshape(-1, 1, 1)
    positions = torch.arange(volume.shape[2 + axis], device=volume.device).float()
    slab_centres = (positions.view(1, -1, 1) - (factor > 1) * torch.rand_like(factor)) * factor
    distances = (slab_centres - positions).abs()
    overlaps = (factor / 2 + 0.5 - distances).clamp(0, 1)
    interpolation = (1 - distances / factor).clamp(min=0) * (overlaps.sum(2, keepdim=True) > 1e-3)
    matrix = _normalize_rows(interpolation.transpose(1, 2)) @ _normalize_rows(overlaps)
    return _apply_along_axis(volume, matrix, axis)


def make_index_grid(like: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """Return the float voxel indices (1, 3, X, Y, Z) of `shape`, by default that of `like`."""
    axes = [torch.arange(size, device=like.device).float() for size in shape or like.shape[2:]]
    return torch.stack(torch.meshgrid(axes, indexing="ij"))[None]


def warp_batch(volume: Tensor, indices: Tensor, nearest: bool = False) -> Tensor:
    """Sample `volume` at fractional voxel `indices` (B, 3, X, Y, Z); edge voxels are repeated."""
    positions = (2 * indices + 1) / make_vector(volume, volume.shape[2:]) - 1
    # grid_sample counts its axes from the last.
    grid = positions.flip(1).permute(0, 2, 3, 4, 1)
    mode = "nearest" if nearest else "bilinear"
    return F.grid_sample(volume, grid, mode, padding_mode="border", align_corners=False)


def apply_lookup_table(table: Tensor, ids: Tensor) -> Tensor:
    """Map `ids` (B, C, X, Y, Z) through each sample's `table` (B, N, ...); ids from N give 0."""
    table = F.pad(table.flatten(1), [0, 1])
    return table.gather(1, ids.flatten(1).long().clamp(max=table.shape[1] - 1)).view(ids.shape)


def estimate_percentiles(image: Tensor, percentiles: Sequence[float]) -> list[Tensor]:
    """Return each of `percentiles` as (B, C, 1, 1, 1), from every third voxel along each axis."""
    values = image[..., ::3, ::3, ::3].flatten(2).sort().values[..., None, None, None]
    return [values[:, :, round(p / 100 * (values.shape[2] - 1))] for p in percentiles]


def compute_masked_mean(image: Tensor, mask: Tensor) -> Tensor:
    """Return the mean (B, C, 1, 1, 1) of `image` within `mask`; 0 if that is empty."""
    voxel_counts = mask.sum((2, 3, 4), keepdim=True).clamp(min=1)
    return (image * mask).sum((2, 3, 4), keepdim=True) / voxel_counts

"""Resample a volume from one grid to another, on the volume's device."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from shared_ops.images.geometry import Grid

_SLAB_VOXELS = 2_000_000


def to_device_tensor(
    values: ArrayLike, device: torch.device, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Copy a small host array to `device`, without synchronizing with the GPU."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=True)


def is_parallel(source: Grid, target: Grid) -> bool:
    """Return whether each axis of `target` is parallel to one of `source`, within 0.01 voxels."""
    drifts = np.abs(np.linalg.inv(source.affine) @ target.affine)[:3, :3]
    axes = drifts.argmax(1)
    drifts[range(3), axes] = 0
    return len(set(axes)) == 3 and bool((drifts @ target.shape).max() <= 0.01)


def resample_volume(volume: Tensor, source: Grid, target: Grid, nearest: bool = False) -> Tensor:
    """Resample `volume` (X, Y, Z) from the grid `source` to the grid `target`.

    Parallel grids use linear interpolation, area averaging when downsampling, and replicate
    padding. Oblique grids use linear interpolation and zero padding.

    Args:
        nearest: use nearest-neighbour interpolation and keep the dtype; otherwise it is float32.
    """
    to_source = np.linalg.inv(source.affine) @ target.affine
    if not is_parallel(source, target):
        return _resample_oblique(volume, source, target, nearest)
    target_axes = np.abs(to_source[:3, :3]).argmax(1)
    steps = to_source[range(3), target_axes]

    # `index_select` is fast only if the axes are in memory order.
    order = sorted(range(3), key=volume.stride, reverse=True)
    volume = volume.permute(order)
    sizes = [target.shape[target_axes[axis]] for axis in order]
    for dim in sorted(range(3), key=lambda dim: sizes[dim] / volume.shape[dim]):
        axis = order[dim]
        centres = to_source[axis, 3] + steps[axis] * np.arange(sizes[dim])
        volume = _resample_axis(volume, dim, centres, max(abs(steps[axis]), 1.0), nearest)
    return volume.permute(np.argsort(target_axes[order]).tolist())


def _resample_axis(
    volume: Tensor, dim: int, centres: np.ndarray, width: float, nearest: bool
) -> Tensor:
    """Average over `width` voxels around each of `centres`."""
    last = volume.shape[dim] - 1

    def select_slices(indices: np.ndarray) -> Tensor:
        rows = to_device_tensor(indices.clip(0, last), volume.device, torch.int64)
        if dim < 2:
            return volume.index_select(dim, rows)
        return volume.gather(2, rows.expand(*volume.shape[:2], -1))

    closest = np.floor(centres + 0.5001)
    if nearest or (width < 1.0001 and np.abs(centres - closest).max() < 1e-4):
        return select_slices(closest) if nearest else select_slices(closest).float()
    first = np.floor(centres - width / 2 + 0.5001)
    taps = first + np.arange(math.ceil(width) + 1)[:, None]
    upper = centres + width / 2
    lower = centres - width / 2
    overlap = np.minimum(taps + 0.5, upper) - np.maximum(taps - 0.5, lower)
    overlap[overlap < 1e-3] = 0
    is_used = overlap.any(1)
    weights = to_device_tensor((overlap / overlap.sum(0))[is_used], volume.device)
    weights = weights.view(len(weights), -1, *[1] * (2 - dim))
    result = select_slices(taps[is_used][0]).float().mul_(weights[0])
    for rows, weight in zip(taps[is_used][1:], weights[1:], strict=True):
        result.addcmul_(select_slices(rows), weight)
    return result


def _resample_oblique(volume: Tensor, source: Grid, target: Grid, nearest: bool) -> Tensor:
    values = volume.float()
    to_source = np.linalg.inv(source.affine)
    slabs = []
    for slab in split_into_slabs(target):
        indices = compute_voxel_positions(slab.shape, to_source @ slab.affine, volume.device)
        slabs.append(sample_at_indices(values, indices, nearest))
    return torch.cat(slabs).to(volume.dtype if nearest else values.dtype)


def split_into_slabs(grid: Grid, axis: int = 0, max_voxels: float = _SLAB_VOXELS) -> list[Grid]:
    """Split `grid` along `axis` into slabs of at most `max_voxels`, but at least one slice."""
    size = grid.shape[axis]
    full_box = [slice(0, length) for length in grid.shape]
    slab_size = max(1, int(max_voxels * size / math.prod(grid.shape)))
    sides = (slice(start, min(start + slab_size, size)) for start in range(0, size, slab_size))
    return [grid.crop((*full_box[:axis], side, *full_box[axis + 1 :])) for side in sides]


def compute_voxel_positions(
    shape: Sequence[int], affine: np.ndarray, device: torch.device
) -> Tensor:
    """Return `affine` applied to each voxel index of `shape`, as a tensor (X, Y, Z, 3)."""
    x, y, z = (
        to_device_tensor(np.outer(range(size), affine[:3, axis]), device)
        for axis, size in enumerate(shape)
    )
    return (x + to_device_tensor(affine[:3, 3], device))[:, None, None] + y[:, None] + z


def sample_at_indices(volume: Tensor, indices: Tensor, nearest: bool = False) -> Tensor:
    """Interpolate a float `volume` at fractional voxel `indices` (X, Y, Z, 3); 0 outside it."""
    scale = 2 / to_device_tensor(volume.shape, indices.device)
    positions = torch.addcmul(scale / 2 - 1, indices, scale)
    # grid_sample expects coordinates in reverse axis order.
    reversed_axes = volume.permute(2, 1, 0)[None, None]
    mode = "nearest" if nearest else "bilinear"
    return F.grid_sample(reversed_axes, positions[None], mode=mode, align_corners=False)[0, 0]

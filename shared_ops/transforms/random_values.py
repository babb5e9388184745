"""Random parameters for a batch (B, C, X, Y, Z), drawn on its device."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def make_vector(like: Tensor, values: Sequence[float]) -> Tensor:
    """Return `values` as float32 (1, N, 1, 1, 1), without a copy from the host."""
    scalars = [like.new_full((), value, dtype=torch.float32) for value in values]
    return torch.stack(scalars).view(1, -1, 1, 1, 1)


def draw_uniform(like: Tensor, low: float = 0, high: float = 1, count: int = 1) -> Tensor:
    """Draw (B, count, 1, 1, 1) values from `low` to `high`."""
    return low + (high - low) * torch.rand(len(like), count, 1, 1, 1, device=like.device)


def draw_normal(like: Tensor, count: int = 1) -> Tensor:
    """Draw (B, count, 1, 1, 1) standard normal values."""
    return torch.randn(len(like), count, 1, 1, 1, device=like.device)


def draw_triangular(like: Tensor, count: int = 1) -> Tensor:
    """Draw (B, count, 1, 1, 1) values from -1 to 1, with the mode 0."""
    return draw_uniform(like, count=count) - draw_uniform(like, count=count)


def draw_flags(like: Tensor, probability: float, count: int = 1) -> Tensor:
    """Draw (B, count, 1, 1, 1) values that are 1.0 with `probability`, and otherwise 0.0."""
    return (draw_uniform(like, count=count) < probability).float()


def draw_choice(like: Tensor, weights: Sequence[float]) -> Tensor:
    """Draw one-hot (B, N, 1, 1, 1) choices among N options with relative `weights`."""
    position = draw_uniform(like, 0, sum(weights))
    starts = make_vector(like, [sum(weights[:index]) for index in range(len(weights))])
    chosen_index = (position >= starts).sum(1, keepdim=True) - 1
    return (chosen_index == make_vector(like, range(len(weights)))).float()


def draw_field(like: Tensor, spacing: Sequence[float], step_mm: float, count: int = 1) -> Tensor:
    """Draw (B, count, X, Y, Z) smooth noise: standard normal at points `step_mm` apart."""
    point_counts = count_control_points(like.shape[2:], spacing, step_mm)
    points = torch.randn(len(like), count, *point_counts, device=like.device)
    return F.interpolate(points, like.shape[2:], mode="trilinear", align_corners=True)


def count_control_points(
    shape: Sequence[int], spacing: Sequence[float], step_mm: float
) -> list[int]:
    """Count, per axis, the points about `step_mm` apart that span `shape` voxels of `spacing`."""
    return [max(2, round(size * mm / step_mm) + 1) for size, mm in zip(shape, spacing, strict=True)]


def draw_voxel(mask: Tensor) -> Tensor:
    """Draw the indices (B, 3, 1, 1, 1) of one voxel of each `mask`; arbitrary if it is empty."""
    flat_index = (torch.rand(mask.shape, device=mask.device) * mask).flatten(1).argmax(1)
    _, _, _, ny, nz = mask.shape
    indices = [flat_index // (ny * nz), flat_index // nz % ny, flat_index % nz]
    return torch.stack(indices, 1).view(-1, 3, 1, 1, 1).float()


def rotate_randomly(points: Tensor, max_degrees: Sequence[float]) -> Tensor:
    """Rotate `points` (B, 3, ...) about each axis by at most its `max_degrees`."""
    coordinates = list(points.split(1, 1))
    for axis, degrees in enumerate(max_degrees):
        angle = draw_triangular(points) * math.radians(degrees)
        first = coordinates[axis - 2]
        second = coordinates[axis - 1]
        coordinates[axis - 2] = first * angle.cos() - second * angle.sin()
        coordinates[axis - 1] = first * angle.sin() + second * angle.cos()
    return torch.cat(coordinates, 1)

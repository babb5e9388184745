"""Intensity windowing, and filters on a tensor's last three axes with replicate padding."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


def scale_window(image: Tensor, window: Sequence[float]) -> Tensor:
    """Map the intensity `window` (low, high) to 0..1, and clip values outside it."""
    return (image - window[0]).div_(window[1] - window[0]).clamp_(0, 1)


def _get_shifted_views(volume: Tensor, dim: int, radius: int) -> list[Tensor]:
    size = volume.shape[dim]
    first = volume.narrow(dim, 0, 1)
    last = volume.narrow(dim, size - 1, 1)
    padded = torch.cat([first] * radius + [volume] + [last] * radius, dim)
    return [padded.narrow(dim, start, size) for start in range(2 * radius + 1)]


def apply_gaussian_blur(volume: Tensor, sigmas: Iterable[float]) -> Tensor:
    """Return `volume` blurred with `sigmas`, one standard deviation in voxels per axis."""
    for dim, sigma in zip((-3, -2, -1), sigmas, strict=True):
        radius = round(2 * sigma)
        if radius:
            weights = [math.exp(-0.5 * (i / sigma) ** 2) for i in range(-radius, radius + 1)]
            shifted = _get_shifted_views(volume, dim, radius)
            volume = torch.zeros_like(volume)
            for view, weight in zip(shifted, weights, strict=True):
                volume.add_(view, alpha=weight / sum(weights))
    return volume


def apply_mean_filter(volume: Tensor) -> Tensor:
    """Return the mean over each voxel's 3x3x3 neighbourhood."""
    for dim in (-3, -2, -1):
        before, centre, after = _get_shifted_views(volume, dim, 1)
        volume = (before + centre).add_(after)
    return volume.div_(27)


def apply_maximum_filter(volume: Tensor) -> Tensor:
    """Return the maximum over each 3x3x3 neighbourhood; on a CPU, far faster than max_pool3d."""
    for dim in (-3, -2, -1):
        before, centre, after = _get_shifted_views(volume, dim, 1)
        volume = torch.maximum(torch.maximum(before, centre), after)
    return volume


def erode_mask(mask: Tensor, spacing: Iterable[float], radius_mm: float) -> Tensor:
    """Erode `mask` with a ball of `radius_mm`; the border of the array does not erode it.

    A distance transform truncated at `radius_mm` is much faster than a complete one.

    Args:
        spacing: the voxel size along each axis, in mm.
    """
    squared_radius = radius_mm**2 + 1e-3
    squared_distance = mask * (2 * squared_radius)
    for dim, step in enumerate(spacing):
        previous = squared_distance.clone()
        size = mask.shape[dim]
        for shift in range(1, min(int(squared_radius**0.5 / step) + 1, size)):
            for target_start, source_start in ((0, shift), (shift, 0)):
                target = squared_distance.narrow(dim, target_start, size - shift)
                candidate = previous.narrow(dim, source_start, size - shift) + (shift * step) ** 2
                torch.minimum(target, candidate, out=target)
    return squared_distance > squared_radius

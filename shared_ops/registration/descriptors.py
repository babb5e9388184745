"""MIND-SSC: a modality-independent descriptor of each voxel's local self-similarity."""

from itertools import combinations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shared_ops.images.filters import apply_mean_filter, scale_window

_NEIGHBOURS = [(axis, sign) for axis in range(3) for sign in (-1, 1)]
_PAIRS = [(a, b) for a, b in combinations(_NEIGHBOURS, 2) if a[0] != b[0]]
MIND_CHANNELS = len(_PAIRS)
CT_WINDOW = (-200.0, 300.0)
# Smaller differences are noise and give a flat descriptor. In CT this is 4 HU.
_NOISE_FLOOR = 0.008
_FAT_HU = -90
_SOFT_TISSUE_HU = 20
_TISSUE_WEIGHT = 1.2


def compute_mind_ssc(image: Tensor, pool_size: int) -> Tensor:
    """Return 12 zero-mean channels per block of `pool_size`³ voxels of `image` (0..1).

    Each compares two of a voxel's six neighbours, so it is invariant to brightness and contrast.
    """
    padded = F.pad(image[None], [1] * 6, mode="replicate")[0]

    def get_neighbours(axis: int, sign: int) -> Tensor:
        starts = [1 + sign * (axis == dim) for dim in range(3)]
        return padded[
            tuple(
                slice(start, start + size) for start, size in zip(starts, image.shape, strict=True)
            )
        ]

    distances = torch.stack(
        [apply_mean_filter((get_neighbours(*a) - get_neighbours(*b)).square_()) for a, b in _PAIRS]
    )
    scale = distances.mean(0).add_(_NOISE_FLOOR**2).reciprocal_().neg_()
    similarities = compute_block_mean(
        distances.sub_(distances.amin(0)).mul_(scale).exp_(), pool_size
    )
    return similarities.sub_(similarities.mean(0))


def compute_block_mean(volume: Tensor, size: int) -> Tensor:
    """Average blocks of `size`³ voxels in the last three axes, which are multiples of `size`."""
    if size == 1:
        return volume
    for dim in (-3, -2, -1):
        first, *rest = volume.unflatten(dim, (-1, size)).unbind(dim)
        volume = sum(rest, first)
    return volume / size**3


def compute_tissue_fraction(image: Tensor) -> Tensor:
    """Map CT scaled from `CT_WINDOW` to 0 in air and fat and 1 in denser tissue, in any phase."""
    return scale_window(image, np.interp((_FAT_HU, _SOFT_TISSUE_HU), CT_WINDOW, (0, 1)).tolist())


def compute_tissue_channel(image: Tensor, pool_size: int) -> Tensor:
    """Return a 13th channel for CT, since MIND cannot distinguish uniform lung from liver."""
    return _TISSUE_WEIGHT * compute_block_mean(compute_tissue_fraction(image), pool_size)[None]

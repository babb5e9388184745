"""TotalSegmentator's network architectures with random weights, and their timing."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from monai.networks.nets import DynUNet
from torch import nn

from shared_ops.images.geometry import Grid, reorient_to_ras


@dataclass(frozen=True)
class NnUnetLayout:
    """An nnU-Net with a sliding window of `patch_size` (x, y, z) voxels, at isotropic spacing."""

    spacing_mm: float
    patch_size: tuple[int, int, int]
    channels: tuple[int, ...]
    class_count: int

    def build_network(self) -> DynUNet:
        """MONAI's `DynUNet` has no bias in its 3x3x3 convolutions, which favours the baseline."""
        strides = [2] * (len(self.channels) - 1)
        kernels = [3] * len(self.channels)
        return DynUNet(3, 1, self.class_count, kernels, [1, *strides], strides, self.channels)

    def count_windows(self, grid: Grid) -> int:
        return count_sliding_windows(grid, self.spacing_mm, self.patch_size, 0.8)


# FAST is the speed baseline. The 13 organs need two 1.5 mm models; FINE is the smaller one.
FAST = NnUnetLayout(3.0, (128, 112, 112), (32, 64, 128, 256, 320), 118)
FINE = NnUnetLayout(1.5, (128, 128, 128), (32, 64, 128, 256, 320, 320), 19)
FINE_MODEL_COUNT = 2
SUBSET_MARGIN_MM = 20


def count_sliding_windows(
    grid: Grid, spacing_mm: float, patch_size: Sequence[int], step_fraction: float
) -> int:
    """Count the windows that cover `grid` at `spacing_mm`; `step_fraction` is of `patch_size`."""
    ras = reorient_to_ras(grid)
    sizes = (ras.spacing * ras.shape / spacing_mm).round()
    return math.prod(
        math.ceil(max(size - patch_length, 0) / (patch_length * step_fraction)) + 1
        for size, patch_length in zip(sizes, patch_size, strict=True)
    )


@torch.no_grad()
def measure_window_seconds(
    network: nn.Module, shape: Sequence[int], device: torch.device, repeats: int
) -> float:
    """Time one forward pass in nnU-Net's precision: float32 on a CPU, float16 on a GPU.

    Returns the minimum of `repeats + 1` runs, which excludes the warm-up.
    """
    network = network.to(device).eval()
    window = torch.randn(1, *shape, device=device)
    durations = []
    for _ in range(repeats + 1):
        start_time = time.perf_counter()
        with torch.autocast(device.type, enabled=device.type == "cuda"):
            network(window)[0, 0, 0, 0, 0].item()
        durations.append(time.perf_counter() - start_time)
    return min(durations)

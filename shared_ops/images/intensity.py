"""Normalize MRI intensities, which have no unit, by their percentiles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from shared_ops.images.regions import center_crop_or_pad

# From one volume (X, Y, Z) to another.
VolumeTransform = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class PercentileScaling:
    """Maps two percentiles of a volume (X, Y, Z) to 0 and 1, and clips values outside them.

    A constant volume or slice becomes 0.

    Args:
        low, high: the percentiles, from 0 to 100.
        per_slice: compute the percentiles for each axial slice separately.
        centre: a shape in voxels to which the volume is first centre-cropped or padded.
    """

    low: float
    high: float
    per_slice: bool = False
    centre: Sequence[int] | None = None

    def __call__(self, volume: Tensor) -> Tensor:
        if self.centre:
            volume = center_crop_or_pad(volume - volume.min(), self.centre)
        values = volume.reshape(-1, volume.shape[2] if self.per_slice else 1).T.contiguous()
        last_index = values.shape[1] - 1
        low, high = (
            values.kthvalue(1 + round(percentile / 100 * last_index)).values
            for percentile in (self.low, self.high)
        )
        return ((volume - low) / (high - low)).nan_to_num_(0).clamp_(0, 1)

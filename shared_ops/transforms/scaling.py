"""Scale the intensities of training patches as the inferers scale those of a scan."""

from collections.abc import Sequence

import torch
from monai.config import KeysCollection
from torch import Tensor

from shared_ops.images.filters import scale_window
from shared_ops.transforms.batch import BatchTransform
from shared_ops.transforms.batch_filters import estimate_percentiles
from shared_ops.transforms.random_values import draw_triangular


class ScaleWindowd(BatchTransform):
    """Map the intensities `window` (low, high) to 0..1, and clip the rest."""

    def __init__(self, window: Sequence[float], keys: KeysCollection = "image") -> None:
        super().__init__(keys)
        self.window = window

    def augment(self, image: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        return scale_window(image, self.window), label


class ScalePercentilesd(BatchTransform):
    """Map the percentiles `low` and `high` of each sample to about 0 and 1, and clip the rest.

    Args:
        jitter: the largest random change of either limit, as a fraction of the range. A patch's
            percentiles differ from those of its scan.
    """

    def __init__(
        self,
        low: float = 0.1,
        high: float = 99,
        jitter: float = 0.1,
        prob: float = 1.0,
        keys: KeysCollection = "image",
    ) -> None:
        super().__init__(keys, prob=prob)
        self.percentiles = (low, high)
        self.jitter = jitter

    def augment(self, image: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        low, high = estimate_percentiles(image, self.percentiles)
        floor, ceiling = (self.jitter * draw_triangular(image, 2)).split(1, 1)
        scaled = (image - low) / (high - low).clamp(min=1e-3)
        return torch.clamp((scaled - floor) / (1 + ceiling - floor), 0, 1), label

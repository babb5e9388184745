"""Differences between MRI scanners and sequences, as an augmentation."""

import math
from collections.abc import Sequence

import torch
from monai.config import KeysCollection
from torch import Tensor

from shared_ops.transforms.batch import BatchTransform
from shared_ops.transforms.batch_filters import blur_batch
from shared_ops.transforms.random_values import (
    draw_field,
    draw_flags,
    draw_normal,
    draw_triangular,
    draw_uniform,
)

_CURVE_SEGMENT_COUNT = 5
_STRIP_SIGMA_VOXELS = 2.0


class RandMriScannerd(BatchTransform):
    """Vary the sharpness, bias field, contrast and noise of MR images scaled to 0..1.

    Voxels of 0 stay 0.

    Args:
        sigma: of the strongest blur, in voxels.
        bias: the largest standard deviation of the logarithm of the bias field.
        gamma: the smallest and the largest exponent.
        noise: the largest standard deviation of the added noise.
        stripped: the probability that a region away from the labels is set to 0, as by skull
            stripping.
    """

    def __init__(
        self,
        prob: float = 0.8,
        sigma: float = 1.3,
        bias: float = 0.2,
        gamma: Sequence[float] = (0.45, 2.6),
        noise: float = 0.08,
        stripped: float = 0,
        keys: KeysCollection = "image",
        label_key: str = "label",
    ) -> None:
        super().__init__(keys, label_key, prob)
        self.sigma = sigma
        self.bias = bias
        self.log_gammas = [math.log(value) for value in gamma]
        self.noise = noise
        self.strip_probability = stripped

    def augment(self, image: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        has_data = image > 0
        # In these units, the patch has an extent of 1.
        spacing = [1 / size for size in image.shape[2:]]
        bias_field = draw_uniform(image, 0, self.bias) * draw_field(image, spacing, 1 / 2)
        image = self._change_contrast(image * bias_field.exp())
        image = image + self.noise * draw_uniform(image).square() * torch.randn_like(image)
        sigma = self.sigma * draw_uniform(image, 0.3, 1) * draw_uniform(image, 0.6, 1, 3)
        image = blur_batch(image, draw_flags(image, 0.5) * sigma)
        if self.strip_probability:
            is_distant = blur_batch(label, _STRIP_SIGMA_VOXELS) <= 0.02
            field = draw_flags(image, self.strip_probability) * draw_field(image, spacing, 1 / 3)
            has_data = has_data & ~(is_distant & (field >= 0.6))
        floor, ceiling = (0.15 * draw_triangular(image, 2)).split(1, 1)
        return ((image - floor) / (1 + ceiling - floor)).clamp(0, 1) * has_data, label

    def _change_contrast(self, image: Tensor) -> Tensor:
        """Apply a gamma, then a random monotonic piecewise-linear curve."""
        low, high = self.log_gammas
        magnitude = draw_triangular(image).abs()
        is_low = draw_uniform(image) * (high - low) < -low
        gamma = torch.where(is_low, low * magnitude, high * magnitude).exp()
        position = image.clamp(0, 1).pow(gamma) * _CURVE_SEGMENT_COUNT
        rises = (draw_uniform(image, 0, 0.4) * draw_normal(image, _CURVE_SEGMENT_COUNT)).softmax(1)
        result = torch.zeros_like(image)
        for index, rise in enumerate(rises.split(1, 1)):
            result = result + rise * (position - index).clamp(0, 1)
        return result

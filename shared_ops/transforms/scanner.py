"""Differences between scanners and protocols, as augmentations."""

from collections.abc import Sequence

import torch
from monai.config import KeysCollection
from torch import Tensor

from shared_ops.transforms.batch import BatchTransform
from shared_ops.transforms.batch_filters import blur_batch, thicken_slices
from shared_ops.transforms.random_values import (
    draw_choice,
    draw_flags,
    draw_triangular,
    draw_uniform,
)

_IN_PLANE = (0, 1)


class RandScannerd(BatchTransform):
    """Vary the slice thickness, sharpness, contrast and noise of CT images scaled to 0..1.

    Voxels of 0, such as air, stay 0, as they do in a real scan after windowing.

    Args:
        spacing: of the image, in mm; slices lie along its last axis.
        slice_mm: the largest slice thickness to simulate.
        noise: the largest standard deviation of the added noise.
        contrast: the largest gain, and the largest gamma.
    """

    def __init__(
        self,
        spacing: Sequence[float] = (1.5, 1.5, 3.0),
        slice_mm: float = 9,
        noise: float = 0.1,
        contrast: float = 1.15,
        keys: KeysCollection = "image",
    ) -> None:
        super().__init__(keys)
        self.max_thickening = max(slice_mm / spacing[2], 1.0)
        self.noise = noise
        self.contrast = contrast

    def augment(self, image: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        thickening = draw_flags(image, 0.2) * draw_uniform(image, 0, self.max_thickening - 1)
        image = thicken_slices(image, 1 + thickening, axis=2)
        sigma = draw_flags(image, 0.15) * draw_uniform(image, 0.3, 0.7)
        image = blur_batch(image, sigma, _IN_PLANE)
        gain, gamma = (self.contrast ** draw_triangular(image, 2)).split(1, 1)
        image = (2 * image.clamp(min=0)).pow(gamma) * gain / 2
        noise = blur_batch(torch.randn_like(image), draw_uniform(image, 0, 0.8), _IN_PLANE)
        noise_sd = noise.square().mean((2, 3, 4), keepdim=True).sqrt()
        noise = noise * (self.noise * draw_uniform(image).square() / noise_sd)
        return (image + noise * (20 * image).clamp(max=1)).clamp(0, 1), label


class RandThickSlicesd(BatchTransform):
    """Simulate an acquisition in thick slices that was resampled to the image's grid.

    Args:
        spacing: of the image, in mm.
        slice_mm: the range of the slice thickness.
        axis_weights: the relative frequencies of sagittal, coronal and axial slices.
    """

    def __init__(
        self,
        spacing: Sequence[float] = (1, 1, 1),
        slice_mm: Sequence[float] = (1.5, 5.5),
        axis_weights: Sequence[float] = (1, 1, 2),
        prob: float = 0.5,
        keys: KeysCollection = "image",
    ) -> None:
        super().__init__(keys, prob=prob)
        self.spacing = spacing
        self.slice_mm = slice_mm
        self.axis_weights = axis_weights

    def augment(self, image: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        thickness_mm = draw_uniform(image, self.slice_mm[0], self.slice_mm[1])
        for axis, is_chosen in enumerate(draw_choice(image, self.axis_weights).split(1, 1)):
            factor = (is_chosen * thickness_mm / self.spacing[axis]).clamp(min=1)
            image = thicken_slices(image, factor, axis)
        return image, label

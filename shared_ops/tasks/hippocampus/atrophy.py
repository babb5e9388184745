"""Simulate atrophy, so that a network follows the outline and not an average shape."""

from collections.abc import Sequence

import torch
from monai.config import KeysCollection
from torch import Tensor

from shared_ops.transforms.batch import BatchTransform
from shared_ops.transforms.batch_filters import (
    blur_batch,
    compute_masked_mean,
    make_index_grid,
    warp_batch,
)
from shared_ops.transforms.random_values import draw_field, draw_flags, draw_uniform

_SIGMA_VOXELS = 2.5


class RandAtrophyd(BatchTransform):
    """Shrink the labelled structure in T1-weighted images scaled to 0..1.

    The surrounding tissue follows it, and in some samples CSF fills part of the vacated volume.

    Args:
        shrink_voxels: the range of the outline's inward displacement.
    """

    def __init__(
        self,
        prob: float = 0.25,
        shrink_voxels: Sequence[float] = (0.2, 1.5),
        keys: KeysCollection = "image",
        label_key: str = "label",
    ) -> None:
        super().__init__(keys, label_key, prob)
        self.shrink_voxels = shrink_voxels

    def augment(self, image: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        mask = (label > 0).float()
        smooth_mask = blur_batch(mask, _SIGMA_VOXELS)
        # The slope of a blurred step is 0.4 / sigma.
        inward = torch.cat(torch.gradient(smooth_mask, dim=(2, 3, 4)), 1) * _SIGMA_VOXELS / 0.4
        distance = draw_uniform(image, self.shrink_voxels[0], self.shrink_voxels[1])
        indices = make_index_grid(image) - distance * inward
        new_mask = warp_batch(mask, indices)
        new_image = warp_batch(image, indices)
        has_csf = draw_flags(image, 0.6) * (2 * draw_field(image, (1, 1, 1), 12) + 1).clamp(0, 1)
        csf = compute_masked_mean(image, mask) * draw_uniform(image, 0.2, 0.5)
        new_image = new_image + has_csf * (mask - new_mask).relu() * (csf - new_image)
        # Where the nearest voxel is background, the new outline takes the unwarped id.
        warped_label = warp_batch(label, indices, nearest=True)
        return new_image, torch.where(warped_label > 0, warped_label, label) * (new_mask > 0.5)

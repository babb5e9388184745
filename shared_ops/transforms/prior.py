"""Priors for the refiner's training, with the kinds of error that a coarse network makes."""

from collections.abc import Sequence

import torch
from monai.config import KeysCollection
from torch import Tensor

from shared_ops.transforms.batch import Batch, BatchTransform
from shared_ops.transforms.batch_filters import blur_batch, make_index_grid, warp_batch
from shared_ops.transforms.random_values import (
    draw_field,
    draw_flags,
    draw_normal,
    draw_uniform,
    make_vector,
)

_FINE_STEP_MM = 13
_COARSE_STEP_MM = 28


class RandPriord(BatchTransform):
    """Reduce the label to the mask of `organ`, and append a corrupted copy to the image.

    The copy is warped, blurred and thresholded at a level that varies over the patch. Some copies
    lose a region or gain one. Images are (1, X, Y, Z) or (B, 1, X, Y, Z), and gain a channel.

    Args:
        spacing: of the image, in mm.
        warp_mm: the range of the warp's standard deviation.
        blob_prob: the probability that a region is lost or gained.
        soft: whether the prior is a probability or, as in the paper, a mask.
    """

    def __init__(
        self,
        spacing: Sequence[float] = (1.5, 1.5, 3.0),
        warp_mm: Sequence[float] = (1.2, 5),
        blob_prob: float = 0.4,
        soft: bool = True,
        keys: KeysCollection = "image",
        label_key: str = "label",
    ) -> None:
        super().__init__(keys, label_key)
        self.spacing = spacing
        self.warp_mm = warp_mm
        self.blob_prob = blob_prob
        self.soft = soft

    def transform_batch(self, batch: Batch) -> Batch:
        label = batch[self.label_key]
        organs = torch.as_tensor(batch["organ"], device=label.device).view(-1, 1, 1, 1, 1)
        mask = ((label == organs) & (organs > 0)).float()
        prior = self._corrupt_mask(mask).reshape(label.shape)
        images = {key: torch.cat([batch[key], prior], -4) for key in self.image_keys}
        return batch | images | {self.label_key: mask.reshape(label.shape)}

    def _corrupt_mask(self, mask: Tensor) -> Tensor:
        spacing = make_vector(mask, self.spacing)
        grid = make_index_grid(mask)
        fine_fraction = draw_uniform(mask)
        fields = fine_fraction.sqrt() * draw_field(mask, self.spacing, _FINE_STEP_MM, 4)
        fields = fields + (1 - fine_fraction).sqrt() * draw_field(
            mask, self.spacing, _COARSE_STEP_MM, 4
        )
        min_mm, max_mm = self.warp_mm
        sd_mm = min_mm * (max_mm / min_mm) ** draw_uniform(mask)
        displacement_mm = sd_mm * (fields[:, :3] + 0.4 * draw_normal(mask, 3))
        prior = warp_batch(mask, grid + displacement_mm / spacing)

        centre = draw_uniform(mask, 0.2, 0.8, 3) * make_vector(mask, mask.shape[2:])
        scaled_offsets = (grid - centre) * spacing / draw_uniform(mask, 6, 22, 3)
        is_blob = scaled_offsets.abs().pow(3).sum(1, keepdim=True) < draw_flags(
            mask, self.blob_prob
        )
        prior = torch.where(is_blob, draw_flags(mask, 0.45), prior)

        prior = blur_batch(prior, draw_uniform(mask, 1.5, 3) / spacing)
        threshold = (draw_uniform(mask, 0.3, 0.55) + 0.07 * fields[:, 3:]).clamp(0.2, 0.8)
        # Relative to the peak, or thin organs would vanish and be learned without a prior.
        excess = prior / prior.amax((2, 3, 4), keepdim=True).clamp(min=0.4) - threshold
        return (
            (excess * draw_uniform(mask, 12, 30)).sigmoid() if self.soft else (excess > 0).float()
        )

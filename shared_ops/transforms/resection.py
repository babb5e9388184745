"""Simulate scans after surgery from scans that have every organ."""

from collections.abc import Mapping, Sequence

import torch
from monai.config import KeysCollection
from torch import Tensor

from shared_ops.images.filters import apply_maximum_filter
from shared_ops.transforms.batch import BatchTransform
from shared_ops.transforms.batch_filters import blur_batch, make_index_grid, warp_batch
from shared_ops.transforms.random_values import (
    draw_choice,
    draw_flags,
    draw_normal,
    draw_uniform,
    make_vector,
)

_FAT_HU = (-112, -80)
_DISPLACEMENT_MM = (10, 40)
_DISPLACEMENT_PROBABILITY = 0.8
_CLOSING_PROBABILITY = 0.65
_CLOSING_STEP_MM = 6
_CLOSING_STEP_COUNT = 6


class RandResectd(BatchTransform):
    """Remove at most one organ from each image (HU) and its label.

    Fat replaces the organ, and usually the neighbouring tissue moves in, as bowel does. A network
    that has never seen this labels whatever lies there as the organ.

    Args:
        labels: names of the label ids, from 1.
        spacing: of the image, in mm.
        shares: by name, the probability that an organ is removed.
    """

    def __init__(
        self,
        labels: Sequence[str],
        spacing: Sequence[float] = (3, 3, 3),
        shares: Mapping[str, float] | None = None,
        keys: KeysCollection = "image",
        label_key: str = "label",
    ) -> None:
        probabilities = {"gallbladder": 0.35} if shares is None else shares
        self.label_ids = [
            label_id for label_id, name in enumerate(labels, 1) if name in probabilities
        ]
        self.probabilities = [probabilities[labels[label_id - 1]] for label_id in self.label_ids]
        self.spacing = spacing
        super().__init__(keys, label_key, sum(self.probabilities))

    def augment(self, image: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        choices = draw_choice(image, self.probabilities) * make_vector(image, self.label_ids)
        mask = label == choices.sum(1, keepdim=True)
        # With the organ's rim, which would otherwise remain as a bright outline.
        cavity = apply_maximum_filter(mask.float()) * (mask | (label == 0))
        fat = draw_uniform(image, *_FAT_HU) + draw_uniform(image, 2, 10) * torch.randn_like(image)
        image = torch.lerp(image, fat, blur_batch(cavity, 0.5).maximum(mask))
        indices = self._draw_source_indices(cavity)
        return warp_batch(image, indices), warp_batch(label * ~mask, indices, nearest=True)

    def _draw_source_indices(self, cavity: Tensor) -> Tensor:
        """Draw, for each voxel, the indices of the tissue that moves there."""
        spacing = make_vector(cavity, self.spacing)
        # More often from below, since the liver and the diaphragm above do not move.
        direction = draw_normal(cavity, 3) + make_vector(cavity, (0, 0, -0.7))
        direction = direction / direction.norm(dim=1, keepdim=True) / spacing
        direction = direction * draw_flags(cavity, _DISPLACEMENT_PROBABILITY)
        proximity = (2 * blur_batch(cavity, _CLOSING_STEP_MM / spacing)).clamp(max=1)
        distance_mm = proximity * draw_uniform(cavity, *_DISPLACEMENT_MM)
        grid = make_index_grid(cavity)
        # A rim of fat would mark every removal, so some cavities close completely.
        step_mm = _CLOSING_STEP_MM * draw_flags(cavity, _CLOSING_PROBABILITY)
        for _ in range(_CLOSING_STEP_COUNT):
            distance_mm = distance_mm + step_mm * warp_batch(cavity, grid + distance_mm * direction)
        return grid + distance_mm * direction

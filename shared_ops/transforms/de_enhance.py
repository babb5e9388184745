"""Simulate non-contrast CT from contrast-enhanced CT, without a paired scan."""

from collections.abc import Mapping, Sequence

import torch
from monai.config import KeysCollection
from torch import Tensor

from shared_ops.images.filters import apply_maximum_filter
from shared_ops.transforms.batch import BatchTransform
from shared_ops.transforms.batch_filters import apply_lookup_table, blur_batch
from shared_ops.transforms.random_values import draw_uniform, make_vector

Parameter = Tensor | float


def remove_contrast(
    image: Tensor,
    unenhanced_hu: Parameter,
    organ_mask: Tensor,
    strength: Parameter,
    sigma: Parameter,
    bone_hu: Parameter,
) -> Tensor:
    """Lower the tissue in `image` (B, C, X, Y, Z; HU) that is brighter than `unenhanced_hu`.

    In uniform tissue this is `x - strength * relu(blur(x, sigma) - unenhanced_hu)`, which keeps
    the noise. At an edge, a voxel is a blend of its darkest and brightest neighbours, and loses
    that blend of their enhancement; otherwise organs would appear larger. Outside `organ_mask`,
    voxels next to `bone_hu` or more are unchanged.
    """
    smooth = blur_batch(image, sigma)
    low = -apply_maximum_filter(-smooth)
    high = apply_maximum_filter(smooth)
    fraction = ((image - low) / (high - low + 1e-3)).clamp(0, 1)
    enhancement = torch.lerp((low - unenhanced_hu).relu(), (high - unenhanced_hu).relu(), fraction)
    soft_tissue = ((bone_hu - high) / 40).clamp(0, 1)
    weight = torch.maximum(soft_tissue, apply_maximum_filter(organ_mask.float()))
    return image - strength * weight * enhancement


class RandDeEnhanced(BatchTransform):
    """Apply `remove_contrast` to images in HU. Each pair of numbers is a range to draw from.

    Args:
        labels: names of the label ids, from 1.
        plain_hu: the unenhanced HU of soft tissue.
        organ_offsets_hu: by name, what is added to that within an organ.
    """

    def __init__(
        self,
        prob: float = 0.6,
        labels: Sequence[str] = (),
        plain_hu: Sequence[float] = (28, 52),
        organ_offsets_hu: Mapping[str, Sequence[float]] | None = None,
        strength: Sequence[float] = (0.8, 1.05),
        sigma: Sequence[float] = (0, 0.8),
        bone_hu: Sequence[float] = (180, 270),
        keys: KeysCollection = "image",
        label_key: str = "label",
    ) -> None:
        super().__init__(keys, label_key, prob)
        offsets = [(organ_offsets_hu or {}).get(name, (0, 0)) for name in labels]
        self.min_offsets_hu = [0, *(low for low, _ in offsets)]
        self.max_offsets_hu = [0, *(high for _, high in offsets)]
        self.ranges = [(low, high) for low, high in (plain_hu, strength, sigma, bone_hu)]

    def augment(self, image: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        tissue_hu, strength, sigma, bone_hu = (draw_uniform(image, *span) for span in self.ranges)
        offsets_hu = torch.lerp(
            make_vector(image, self.min_offsets_hu),
            make_vector(image, self.max_offsets_hu),
            draw_uniform(image, count=len(self.min_offsets_hu)),
        )
        # Blurred, so that the labels' outlines are not drawn into the image.
        unenhanced_hu = tissue_hu + blur_batch(apply_lookup_table(offsets_hu, label), 1.0)
        return remove_contrast(image, unenhanced_hu, label > 0, strength, sigma, bone_hu), label

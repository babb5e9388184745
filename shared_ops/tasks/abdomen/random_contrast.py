"""Synthesise MR images of random contrast from labelled CT, so that CT labels train for MRI."""

from collections.abc import Sequence

import torch
from monai.config import KeysCollection
from torch import Tensor

from shared_ops.images.filters import apply_maximum_filter
from shared_ops.transforms.batch import BatchTransform
from shared_ops.transforms.batch_filters import (
    apply_lookup_table,
    blur_batch,
    estimate_percentiles,
    make_index_grid,
    warp_batch,
)
from shared_ops.transforms.random_values import (
    draw_field,
    draw_flags,
    draw_triangular,
    draw_uniform,
    make_vector,
)

# The training scans may be clipped to this value, which is then air.
_AIR_HU = -125
_CURVE_STEP_HU = 40
_HOLLOW_ORGANS = ("stomach", "gallbladder")


class RandContrastd(BatchTransform):
    """Map CT images (HU) to 0..1 with a random contrast per tissue and organ; air stays dark.

    It also adds a bias field, Rician noise and breathing ghosts. The images must be clipped at
    -125 HU or lower, to distinguish fat from air.

    Args:
        labels: names of the label ids, from 1. A left and a right organ get one intensity.
        spacing: of the image, in mm.
        organ_prob: the probability that the organs get individual intensities, besides the
            intensity curve of the whole image.
    """

    def __init__(
        self,
        labels: Sequence[str] = (),
        spacing: Sequence[float] = (3, 3, 3),
        organ_prob: float = 0.8,
        keys: KeysCollection = "image",
        label_key: str = "label",
    ) -> None:
        super().__init__(keys, label_key)
        tissues = ["", *(name.removeprefix("left_").removeprefix("right_") for name in labels)]
        self.tissue_ids = [tissues.index(name) for name in tissues]
        self.hollow_ids = [
            0,
            *(label for label, name in enumerate(tissues) if name in _HOLLOW_ORGANS),
        ]
        self.spacing = spacing
        self.organ_prob = organ_prob

    def augment(self, image: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        spacing = make_vector(image, self.spacing)
        hu = blur_batch(image.clamp(min=_AIR_HU), draw_uniform(image, 0.8, 1.8) / spacing)
        # Opened and blurred, since the darkest fat has the intensity of air.
        opened_hu = apply_maximum_filter(-apply_maximum_filter(-blur_batch(hu, 0.7)))
        body = blur_batch(((opened_hu - _AIR_HU - 1.5) / 5).clamp(0, 1), 0.5)
        result = self._assign_organ_intensities(self._apply_random_curve(hu), hu, label)
        result = self._add_fluid(result, hu, label)
        texture = 1 + draw_uniform(image, 0, 0.15) * draw_field(image, self.spacing, 9)
        result = blur_batch(result * texture, draw_uniform(image, 0.6, 1.6) / spacing) * body
        return self._add_artefacts(result.clamp(min=0)), label

    def _apply_random_curve(self, hu: Tensor) -> Tensor:
        is_fat_bright = draw_flags(hu, 0.45)
        fat = torch.lerp(draw_uniform(hu, 0.02, 0.27), draw_uniform(hu, 0.55, 1), is_fat_bright)
        muscle = draw_uniform(hu, 0.08, 0.55)
        water = torch.lerp(muscle, draw_uniform(hu), draw_uniform(hu))
        # In opposed-phase images, voxels of both fat and water are dark.
        boundary = (fat + muscle) / 2 * (1 - 0.85 * draw_flags(hu, 0.2))
        enhanced = (
            muscle + draw_uniform(hu, -0.22, 0.22, 4).cumsum(1) + draw_uniform(hu, -0.14, 0.26)
        )
        bone = draw_uniform(hu, 0, 0.6)
        knots = torch.cat([fat, fat, boundary, water, muscle, enhanced, bone, 0.6 * bone], 1).abs()
        position = ((hu - _AIR_HU) / _CURVE_STEP_HU).clamp(0, knots.shape[1] - 1.001)
        return torch.lerp(
            apply_lookup_table(knots, position),
            apply_lookup_table(knots, position + 1),
            position.frac(),
        )

    def _assign_organ_intensities(self, image: Tensor, hu: Tensor, label: Tensor) -> Tensor:
        """Give each organ a random level, and a random gain of its CT texture."""
        count = len(self.tissue_ids)
        tissue_ids = apply_lookup_table(
            make_vector(hu, self.tissue_ids).expand(len(hu), -1, -1, -1, -1), label
        )
        is_tissue = tissue_ids[..., ::2, ::2, ::2] == make_vector(hu, range(count))
        sums_hu = (is_tissue * hu[:, :1, ::2, ::2, ::2]).sum((2, 3, 4))
        means_hu = sums_hu / is_tissue.sum((2, 3, 4)).clamp(min=1)
        texture = (hu - apply_lookup_table(means_hu, tissue_ids)).clamp(-90, 90) / 200
        levels = apply_lookup_table(draw_uniform(hu, 0.03, 0.95, count), tissue_ids)
        organs = levels + apply_lookup_table(draw_uniform(hu, -1, 1, count), tissue_ids) * texture
        is_assigned = apply_lookup_table(draw_flags(hu, 0.85, count), tissue_ids) * (tissue_ids > 0)
        weight = is_assigned * draw_flags(hu, self.organ_prob) * ((hu + 70) / 60).clamp(0, 1)
        return torch.lerp(image, organs, weight)

    def _add_fluid(self, image: Tensor, hu: Tensor, label: Tensor) -> Tensor:
        """Add bowel contents and lesions of random intensity, so that brightness marks no organ."""
        is_hollow = (label == make_vector(hu, self.hollow_ids)).any(1, keepdim=True)
        regions = ((is_hollow, 0.8, 18), (is_hollow, 0.4, 40), (label > 0, 0.15, 18))
        for region, probability, step_mm in regions:
            excess = draw_field(hu, self.spacing, step_mm) - draw_uniform(hu, 0.45, 1.2)
            weight = (8 * excess).clamp(0, 1) * region * (hu > -15) * draw_flags(hu, probability)
            image = image + weight * (draw_uniform(hu) - image)
        return image

    def _add_artefacts(self, image: Tensor) -> Tensor:
        image = image * (draw_uniform(image, 0, 0.4) * draw_field(image, self.spacing, 110)).exp()
        # Breathing repeats edges along the phase-encoding direction, which is front to back.
        shift = draw_uniform(image, -70, 70) * make_vector(image, (0, 1 / self.spacing[1], 0))
        ghost = warp_batch(image - blur_batch(image, 2, axes=[1]), make_index_grid(image) + shift)
        image = image + draw_flags(image, 0.3) * draw_uniform(image, -0.3, 0.3) * ghost
        gamma = 1.4 ** draw_uniform(image, -1, 1)
        image = image.clamp(min=0).pow(gamma)
        # A scan is scaled by its brightest voxels, which a patch may not contain.
        (brightest,) = estimate_percentiles(image, [99.5])
        image = image / brightest.clamp(min=0.15) * (0.9 + 0.4 * draw_triangular(image))
        sigma = 0.06 * draw_uniform(image).square()
        real = image + sigma * torch.randn_like(image)
        return torch.hypot(real, sigma * torch.randn_like(image)).clamp(0, 1)

"""Simulate common findings that change an organ's appearance and that the training scans lack."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from monai.config import KeysCollection
from torch import Tensor

from shared_ops.transforms.batch import BatchTransform, apply_with_probability
from shared_ops.transforms.batch_filters import (
    blur_batch,
    compute_masked_mean,
    make_index_grid,
    warp_batch,
)
from shared_ops.transforms.random_values import (
    draw_field,
    draw_flags,
    draw_normal,
    draw_uniform,
    draw_voxel,
    make_vector,
)

_STEATOSIS_HU = (-20, 35)
_THROMBUS_HU = (25, 55)
_ANEURYSM_FACTOR = (1.4, 3.4)
_ANEURYSM_RADIUS_MM = (35, 64)
_ANEURYSM_HALF_LENGTH_MM = (48, 96)
_LESION_HU = (0, 95)
# By finding: the organs, the range of the radius in mm, and the probability of exophytic growth.
_LESIONS = {
    "liver_lesion": (("liver",), (10, 60), 0.0),
    "spleen_lesion": (("spleen",), (8, 35), 0.3),
    "kidney_lesion": (("right_kidney", "left_kidney"), (8, 32), 0.5),
}
_DEFAULT_PROBABILITIES = {"liver": 0.2, "aorta": 0.25}


class RandDiseased(BatchTransform):
    """Add steatosis, an aortic aneurysm, or a cyst or tumour to images (HU) and their labels.

    Args:
        labels: names of the label ids, from 1. A finding whose organ is not among them is skipped.
        spacing: of the image, in mm.
        shares: the probability of each finding, where a patch shows its organ: `liver`
            (steatosis), `aorta` (aneurysm), `liver_lesion`, `spleen_lesion` and `kidney_lesion`.
            A lesion is labelled as its organ.
    """

    def __init__(
        self,
        labels: Sequence[str],
        spacing: Sequence[float] = (1.5, 1.5, 3.0),
        shares: Mapping[str, float] | None = None,
        keys: KeysCollection = "image",
        label_key: str = "label",
    ) -> None:
        super().__init__(keys, label_key)
        self.spacing = spacing
        label_ids = {name: label_id for label_id, name in enumerate(labels, 1)}
        findings = {}
        for name, method in (("liver", self._add_steatosis), ("aorta", self._add_aneurysm)):
            if name in label_ids:
                findings[name] = partial(method, label_ids[name])
        for name, (organs, radius_mm, exophytic_probability) in _LESIONS.items():
            if organ_ids := [label_ids[organ] for organ in organs if organ in label_ids]:
                findings[name] = partial(
                    self._add_lesion, organ_ids, radius_mm, exophytic_probability
                )
        probabilities = _DEFAULT_PROBABILITIES if shares is None else shares
        self.findings = [
            (findings[name], probabilities[name]) for name in findings if name in probabilities
        ]

    def augment(self, image: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        for add_finding, probability in self.findings:
            image, label = apply_with_probability(add_finding, probability, image, label)
        return image, label

    def _add_steatosis(self, label_id: int, image: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        mask = (label == label_id).float()
        decrease_hu = compute_masked_mean(image, mask) - draw_uniform(image, *_STEATOSIS_HU)
        return image - decrease_hu.relu() * blur_batch(mask, 0.5), label

    def _add_aneurysm(self, label_id: int, image: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        mask = label == label_id
        spacing = make_vector(image, self.spacing)
        grid = make_index_grid(image)
        centre = compute_masked_mean(grid, mask & (grid[:, 2:] == draw_voxel(mask)[:, 2:]))
        # It grows away from the spine.
        posterior_mm = draw_uniform(image, 2, 9) * make_vector(image, (0, 1, 0))
        offsets_mm = (grid - centre) * spacing + posterior_mm
        radius = draw_uniform(image, *_ANEURYSM_RADIUS_MM)
        radii = torch.cat([radius, radius, draw_uniform(image, *_ANEURYSM_HALF_LENGTH_MM)], 1)
        proximity = (-(offsets_mm / radii).square().sum(1, keepdim=True).square()).exp()
        proximity = proximity * mask.flatten(1).any(1).view(-1, 1, 1, 1, 1)
        in_plane_mm = offsets_mm * make_vector(image, (1, 1, 0))
        contraction = proximity * (1 - 1 / draw_uniform(image, *_ANEURYSM_FACTOR))
        indices = grid - in_plane_mm / spacing * contraction
        # Interpolation smooths the noise, which would mark the aneurysm.
        noise = (image - blur_batch(image, 0.7)).clamp(-12, 12).roll(7, 2)
        new_image = warp_batch(image, indices) + proximity * noise
        new_label = warp_batch(label, indices, nearest=True)
        is_beyond_plane = (in_plane_mm * draw_normal(image, 3)).sum(1, keepdim=True) > 0
        thrombus = blur_batch(((new_label == label_id) & is_beyond_plane).float(), 0.6)
        decrease_hu = compute_masked_mean(image, mask) - draw_uniform(image, *_THROMBUS_HU)
        return new_image - draw_flags(image, 0.4) * thrombus * proximity * decrease_hu, new_label

    def _add_lesion(
        self,
        organ_ids: Sequence[int],
        radius_mm: tuple[float, float],
        exophytic_probability: float,
        image: Tensor,
        label: Tensor,
    ) -> tuple[Tensor, Tensor]:
        is_candidate = (label == make_vector(image, organ_ids)).any(1, keepdim=True)
        offsets = make_index_grid(image) - draw_voxel(is_candidate)
        is_centre = (offsets == 0).all(1, keepdim=True)
        # 0 where the patch shows none of the organs.
        label_id = (label * (is_centre & is_candidate)).amax((2, 3, 4), keepdim=True)
        radii = draw_uniform(image, *radius_mm) * draw_uniform(image, 0.8, 1.25, 3)
        distance = (offsets * make_vector(image, self.spacing) / radii).norm(dim=1, keepdim=True)
        lobulation, texture = draw_field(image, self.spacing, 16, 2).split(1, 1)
        is_within = distance + draw_uniform(image, 0, 0.15) * lobulation < 1
        # An exophytic lesion replaces fat and soft tissue, but neither air nor bone.
        is_soft = ((image > -114) & (image < 160)).all(1, keepdim=True)
        is_exophytic = draw_flags(image, exophytic_probability) > 0
        is_invaded = (label == label_id) | (is_exophytic & is_soft & (label == 0))
        mask = is_within & is_invaded & (label_id > 0)
        lesion_hu = draw_uniform(image, *_LESION_HU) + 30 * draw_uniform(image).square() * texture
        lesion_hu = lesion_hu + draw_uniform(image, 2, 14) * torch.randn_like(image)
        # The organ's outline keeps its partial volume of fat.
        weight = blur_batch(
            mask.float(), draw_uniform(image, 0.7, 1.4) / make_vector(image, self.spacing)
        )
        weight = weight * ((image + 60) / 80).clamp(0, 1).maximum(is_exophytic.float())
        return torch.lerp(image, lesion_hu, weight), torch.where(mask, label_id, label)

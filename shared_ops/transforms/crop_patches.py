"""Training patches and slices from a case of `ToCropCased`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from torch import Tensor

from shared_ops.images.label_ids import probabilities_to_labels
from shared_ops.images.regions import center_crop_or_pad
from shared_ops.transforms.base import RandImageLabelTransform
from shared_ops.transforms.batch import Batch, to_plain_tensor
from shared_ops.transforms.batch_filters import make_index_grid
from shared_ops.transforms.packed_cases import PackedCases, PatchReader, PatchSampler
from shared_ops.transforms.random_values import (
    draw_choice,
    draw_field,
    draw_flags,
    draw_triangular,
    draw_uniform,
    make_vector,
    rotate_randomly,
)
from shared_ops.utils.types import DataDict

_BEND_STEP_VOXELS = 12


class RandCropPatchd(PatchSampler):
    """Sample a rotated, scaled and deformed patch (1, X, Y, Z) from one of the case's crops.

    Args:
        size, shift, bend: in voxels: of the patch, its largest distance from the crop's centre
            along each axis, and the largest standard deviation of an elastic deformation.
        rotation_degrees, zoom: the largest rotation about each axis, and the largest scale factor.
        unwarped: the probability of a patch that is only shifted, and so is not interpolated.
        decoys: the probability of a negative patch: mirrored or with permuted axes, and labelled
            as background. Every crop holds a left hippocampus, so without negatives the network
            would predict one in any input.
    """

    def __init__(
        self,
        size: Sequence[int] = (32, 48, 32),
        device: str | torch.device = "cpu",
        shift: float = 7,
        rotation_degrees: Sequence[float] = (28, 18, 18),
        zoom: float = 1.25,
        bend: float = 1.2,
        unwarped: float = 0.25,
        decoys: float = 0.05,
        keys: KeysCollection = "image",
        label_key: str = "label",
    ) -> None:
        super().__init__(keys, label_key, device)
        self.size = tuple(size)
        self.shift = shift
        self.rotation_degrees = rotation_degrees
        self.zoom = zoom
        self.bend = bend
        self.unwarped_probability = unwarped
        self.negative_probability = decoys

    def sample_batch(self, cases: PackedCases, case_indices: Tensor) -> Batch:
        crop_centres = (cases.get_shapes(case_indices) - 1) / 2
        offsets = self._draw_offsets(crop_centres)
        is_negative = draw_flags(offsets, self.negative_probability) > 0
        offsets = torch.where(is_negative, self._reorient_randomly(offsets), offsets)
        reader = PatchReader(cases, case_indices, crop_centres + offsets)
        label_ids = make_vector(offsets, range(1, cases.max_label_id + 1))
        fractions = reader.read_linear(self.label_key, encode=lambda ids: ids == label_ids)
        label = probabilities_to_labels(fractions.movedim(1, -1).flatten(0, 1)).view(
            -1, 1, *self.size
        )
        batch = {key: reader.read_linear(key) for key in self.image_keys}
        return batch | {self.label_key: label * ~is_negative}

    def _draw_offsets(self, crop_centres: Tensor) -> Tensor:
        """Draw each patch voxel's offset (B, 3, X, Y, Z) from the crop's centre."""
        like = crop_centres
        half_size = (make_vector(like, self.size) - 1) / 2
        offsets = make_index_grid(like, self.size) - half_size
        shift = draw_triangular(like, 3) * self.shift
        zoom = self.zoom ** (draw_uniform(like, -0.5, 0.5) + draw_uniform(like, -0.5, 0.5, 3))
        warped = rotate_randomly(offsets * zoom, self.rotation_degrees) + shift
        bend = draw_uniform(like, 0, self.bend) * draw_field(
            warped, (1, 1, 1), _BEND_STEP_VOXELS, 3
        )
        whole_voxel_shift = (crop_centres + shift - half_size).round() + half_size - crop_centres
        is_unwarped = draw_flags(like, self.unwarped_probability) > 0
        return torch.where(is_unwarped, offsets + whole_voxel_shift, warped + bend)

    @staticmethod
    def _reorient_randomly(offsets: Tensor) -> Tensor:
        x, y, z = offsets.split(1, 1)
        signs = 1 - 2 * draw_flags(offsets, 0.5, 3)
        is_mirrored, is_rolled, is_swapped = draw_choice(offsets, (2, 1, 1)).split(1, 1)
        permuted = is_rolled * torch.cat([z, x, y], 1) + is_swapped * torch.cat([y, x, z], 1)
        return is_mirrored * torch.cat([-x, y, z], 1) + signs * permuted


class RandCropSliced(RandImageLabelTransform):
    """Sample an axial slice (1, X, Y) from volumes (K, X, Y, Z) that hold K crops.

    The result has plain float32 tensors, and the case's `domain` and `identity` if it has them.

    Args:
        size: in pixels. A smaller slice is padded with 0, and a larger one is cropped at random.
        mirrored: the probability that left and right are swapped.
    """

    def __init__(
        self,
        size: Sequence[int] = (64, 64),
        device: str | torch.device = "cpu",
        mirrored: float = 0,
        keys: KeysCollection = "image",
        label_key: str = "label",
    ) -> None:
        super().__init__(keys, label_key)
        self.size = size
        self.device = device
        self.mirror_probability = mirrored

    def randomize(self, data: Mapping[Any, Any]) -> None:
        """Draw the slice's `region` and `flip_axes`."""
        crop_count, *slice_shape, slice_count = data[self.image_keys[0]].shape
        crop_index, z = self.R.randint([crop_count, slice_count])
        x, y = self.R.randint(np.maximum(np.subtract(slice_shape, self.size), 0) + 1)
        self.region = (crop_index, slice(x, x + self.size[0]), slice(y, y + self.size[1]), z)
        self.flip_axes = [0] if self.R.rand() < self.mirror_probability else []

    def __call__(self, data: Mapping[Any, Any], randomize: bool = True) -> DataDict:
        if randomize:
            self.randomize(data)
        result = {key: data[key].to(self.device) for key in ("domain", "identity") if key in data}
        for key in self.find_volume_keys(data):
            pixels = to_plain_tensor(data[key])[self.region].to(self.device, torch.float32)
            result[key] = center_crop_or_pad(pixels.flip(self.flip_axes), self.size)[None]
        return result

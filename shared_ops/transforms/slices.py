"""Axial slices for the body-part regressor."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from torch import Tensor

from shared_ops.images.filters import scale_window
from shared_ops.images.geometry import make_ras_grid, make_working_grid
from shared_ops.images.resample import (
    compute_voxel_positions,
    resample_volume,
    sample_at_indices,
    to_device_tensor,
)
from shared_ops.transforms.base import RandImageLabelTransform, get_spacing
from shared_ops.transforms.batch import to_plain_tensor
from shared_ops.utils.types import DataDict

SLICE_SIZE = 64
SLICE_MM = 6.0


def _find_body_centre(scaled: Tensor) -> np.ndarray:
    """Return the tissue's centroid, as a voxel index (x, y), in an image scaled to 0..1."""
    tissue = (scaled > 0.1).sum(2).cpu().numpy() + 1e-6
    return np.average(np.indices(tissue.shape).reshape(2, -1), 1, tissue.ravel())


def extract_centred_slices(
    image: Tensor, spacing: Sequence[float], window: Sequence[float]
) -> Tensor:
    """Return axial slices (N, X, Y, 1), `SLICE_MM` apart, centred on the body and scaled to 0..1.

    `image` is in RAS axis order with voxels of `spacing` mm. It and `window` are in HU.
    """
    source = make_ras_grid(image.shape, spacing)
    grid = make_working_grid(source, [SLICE_MM] * 3)
    scaled = scale_window(resample_volume(image, source, grid), window)
    x, y = (round(centre) + SLICE_SIZE // 2 for centre in _find_body_centre(scaled))
    padded = torch.nn.functional.pad(scaled, [0, 0, *[SLICE_SIZE] * 4])
    return padded[x : x + SLICE_SIZE, y : y + SLICE_SIZE].permute(2, 0, 1)[..., None]


class RandSlicesd(RandImageLabelTransform):
    """Sample `count` axial slices, each with an independent rotation, zoom and translation.

    Volumes are (X, Y, Z) or (1, X, Y, Z), and `get_spacing` gives their voxel size. The result has
    each as a plain (count, `SLICE_SIZE`, `SLICE_SIZE`, 1) tensor, and the slices' `height` in mm.

    Args:
        padding: the intensity outside the scan.
        rotation_degrees, zoom: the largest rotation, and the largest scale factor.
        narrow: the probability that a slice's field of view is truncated.
    """

    def __init__(
        self,
        count: int = 16,
        padding: float = -115,
        device: str | torch.device = "cpu",
        rotation_degrees: float = 25,
        zoom: float = 1.35,
        narrow: float = 0.3,
        keys: KeysCollection = "image",
        label_key: str = "label",
    ) -> None:
        super().__init__(keys, label_key)
        self.count = count
        self.padding = padding
        self.device = torch.device(device)
        self.rotation_degrees = rotation_degrees
        self.zoom = zoom
        self.truncation_probability = narrow

    def randomize(self, data: Mapping[Any, Any]) -> None:
        """Draw the slices' voxel `indices` and `heights_mm`."""
        shape = np.array(data[self.image_keys[0]].shape[-3:])
        spacing = get_spacing(data, self.image_keys[0])
        z_indices = self.R.uniform(0, shape[2] - 1, self.count)
        self.indices = torch.stack([self._draw_plane(shape, spacing, z) for z in z_indices])
        self.heights_mm = z_indices * spacing[2]

    def __call__(self, data: Mapping[Any, Any], randomize: bool = True) -> DataDict:
        if randomize:
            self.randomize(data)
        result = {}
        for key in self.find_volume_keys(data):
            volume = (
                to_plain_tensor(data[key]).reshape(data[key].shape[-3:]).to(self.device).float()
            )
            if key == self.label_key:
                slices = sample_at_indices(volume, self.indices, nearest=True)
            else:
                slices = sample_at_indices(volume - self.padding, self.indices).add_(self.padding)
            result[key] = slices[..., None]
        return result | {"height": to_device_tensor(self.heights_mm, self.device)}

    def _draw_plane(self, shape: np.ndarray, spacing: np.ndarray, z: float) -> Tensor:
        """Draw voxel indices (X, Y, 3); those outside the field of view lie outside the scan."""
        angle = np.radians(self.R.triangular(-1, 0, 1) * self.rotation_degrees)
        rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        zoom = self.zoom ** (0.7 * self.R.uniform(-1, 1) + 0.3 * self.R.uniform(-1, 1, 2))
        affine = np.zeros((3, 4))
        affine[:2, :2] = rotation * zoom * SLICE_MM / spacing[:2, None]
        centre = shape[:2] / 2 + self.R.normal(0, 20, 2) / spacing[:2]
        affine[:, 3] = *(centre - affine[:2, :2].sum(1) * SLICE_SIZE / 2), z
        indices = compute_voxel_positions((SLICE_SIZE, SLICE_SIZE, 1), affine, self.device)[:, :, 0]
        if self.R.rand() < self.truncation_probability:
            x, y = self.R.randint(1, SLICE_SIZE // 3, 2)
            indices[:x] = indices[-x:] = indices[:, :y] = indices[:, -y:] = -2
        return indices

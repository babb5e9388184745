"""The distorted sets of the CDD-GAN paper, H_C and H_E, and off-centre crops.

The random transforms take tensors (C, X, Y, Z), and keep the metadata of a `MetaTensor`.
"""

import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import scipy
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform, Randomizable, Transform

from shared_ops.images.geometry import reorient_to_ras
from shared_ops.images.resample import (
    compute_voxel_positions,
    resample_volume,
    sample_at_indices,
    to_device_tensor,
)
from shared_ops.transforms.base import RandImageLabelTransform, get_spacing
from shared_ops.transforms.batch import to_plain_tensor
from shared_ops.transforms.scan import to_finite_tensor
from shared_ops.utils.errors import UsageError
from shared_ops.utils.types import DataDict


class RandPowerd(Randomizable, MapTransform):
    """H_C: raise unscaled intensities to a power from `low` to `high`, per volume or axial slice.

    An image with negative values is first shifted to a minimum of 0.
    """

    def __init__(
        self,
        low: float = 1,
        high: float = 2,
        per_slice: bool = False,
        keys: KeysCollection = "image",
    ) -> None:
        MapTransform.__init__(self, keys)
        self.low = low
        self.high = high
        self.per_slice = per_slice

    def randomize(self, data: Mapping[Any, Any]) -> None:
        """Draw `exponents`."""
        count = data[self.keys[0]].shape[-1] if self.per_slice else 1
        self.exponents = self.R.uniform(self.low, self.high, count)

    def __call__(self, data: Mapping[Any, Any], randomize: bool = True) -> DataDict:
        if randomize:
            self.randomize(data)
        result = dict(data)
        for key in self.keys:
            image = data[key] - data[key].min().clamp(max=0)
            result[key] = image ** to_device_tensor(self.exponents, image.device)
        return result


class _RandDisplacementd(RandImageLabelTransform):
    """Resamples each voxel at an offset, repeating the edge voxels.

    `randomize` sets `displacements`, in voxels: (X, Y, Z, 3), or (3,) for a translation.
    """

    displacements: np.ndarray

    def __call__(self, data: Mapping[Any, Any], randomize: bool = True) -> DataDict:
        if randomize:
            self.randomize(data)
        shape = data[self.image_keys[0]].shape[1:]
        device = data[self.image_keys[0]].device
        indices = compute_voxel_positions(shape, np.eye(4), device)
        indices = indices + to_device_tensor(self.displacements, device)
        indices = indices.clamp_(min=0).minimum(to_device_tensor(shape, device) - 1)
        result = dict(data)
        for key in self.find_volume_keys(data):
            channels = [
                sample_at_indices(channel, indices, nearest=key == self.label_key)
                for channel in to_plain_tensor(data[key]).float()
            ]
            result[key] = torch.stack(channels).to(data[key].dtype)
            if isinstance(data[key], MetaTensor):
                result[key] = MetaTensor(result[key]).copy_meta_from(data[key])
        return result


class RandElasticd(_RandDisplacementd):
    """H_E: a cubic B-spline deformation. `get_spacing` gives the voxel size.

    Args:
        grid: control points per axis. As in TorchIO and ITK, the outermost lie outside the image.
        displacement: the largest displacement of a control point along each axis, in mm.
        locked_borders: the number of outer layers of control points that do not move.
        per_slice: deform each axial slice independently, within its plane.

    Raises:
        UsageError: `grid` leaves no control point free to move.
    """

    def __init__(
        self,
        grid: int = 5,
        displacement: float = 12,
        locked_borders: int = 2,
        per_slice: bool = False,
        keys: KeysCollection = "image",
        label_key: str = "label",
    ) -> None:
        if grid < (min_grid := max(4, 2 * locked_borders + 1)):
            raise UsageError(f"{grid=} must be at least {min_grid} with {locked_borders=}")
        super().__init__(keys, label_key)
        self.grid = grid
        self.displacement = displacement
        self.per_slice = per_slice
        self.free_points = slice(locked_borders, grid - locked_borders)

    def randomize(self, data: Mapping[Any, Any]) -> None:
        shape = data[self.image_keys[0]].shape[1:]
        bases = [self._compute_spline_basis(size) for size in shape]
        limits = self.displacement / get_spacing(data, self.image_keys[0])
        if self.per_slice:
            bases[2] = np.kron(np.eye(shape[2]), self._compute_spline_basis(1))
            limits = limits * (1, 1, 0)
        coefficients = self.R.uniform(-limits, limits, (*(basis.shape[1] for basis in bases), 3))
        self.displacements = np.einsum("xi,yj,zk,ijkc->xyzc", *bases, coefficients, optimize=True)

    def _compute_spline_basis(self, size: int) -> np.ndarray:
        """Return the weight of each free control point at each of `size` voxels."""
        positions = (np.arange(size) + 0.5) / size * (self.grid - 3)
        basis = scipy.interpolate.BSpline.design_matrix(positions, np.arange(-3, self.grid + 1), 3)
        return basis.toarray()[:, self.free_points]


class RandOffCentred(_RandDisplacementd):
    """Translate by `mm`, rounded to whole voxels, along each axis, each with a random sign."""

    def __init__(
        self, mm: float = 5, keys: KeysCollection = "image", label_key: str = "label"
    ) -> None:
        super().__init__(keys, label_key)
        self.mm = mm

    def randomize(self, data: Mapping[Any, Any]) -> None:
        voxel_counts = np.round(self.mm / get_spacing(data, self.image_keys[0]))
        self.displacements = self.R.choice([-1, 1], 3) * voxel_counts


class DistortScand(Transform):
    """Apply `distortions[data["distortion"]]` to the volumes `scan` and `truth` of `ReadScand`.

    The random parameters depend only on `seed`, the distortion's name and the scan's voxels, so
    every bundle is evaluated on the same sets.
    """

    def __init__(self, distortions: Mapping[str, Any], seed: int) -> None:
        self.distortions = distortions
        self.seed = seed

    def __call__(self, data: DataDict) -> DataDict:
        if "distortion" not in data:
            return data
        scan = data["scan"]
        transform = self.distortions[data["distortion"]]
        ras_grid = reorient_to_ras(scan.grid)
        image = resample_volume(to_finite_tensor(scan, "cpu"), scan.grid, ras_grid, nearest=True)
        item: DataDict = {"image": image[None], "spacing": ras_grid.spacing}
        if "truth" in data:
            label = torch.from_numpy(data["truth"].array)
            item["label"] = resample_volume(label, scan.grid, ras_grid, nearest=True)[None]
        name_hash = zlib.crc32(f"{self.seed} {data['distortion']}".encode())
        item = transform.set_random_state(zlib.crc32(scan.array.tobytes(), name_hash))(item)
        result = dict(data)
        for key, volume_key in (("image", "scan"), ("label", "truth")):
            if key in item:
                array = resample_volume(item[key][0], ras_grid, scan.grid, nearest=True).numpy()
                result[volume_key] = replace(data[volume_key], array=array)
        return result

"""Geometry as `MetaTensor` metadata, which MONAI's writers and MONAI Label read.

Only the outputs of pre- and postprocessing are `MetaTensor`s. A `MetaTensor` copies its metadata in
every operation, so inferers and transforms compute on `torch.Tensor`s.
"""

from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import Transform
from monai.utils import ImageMetaKey, MetaKeys
from torch import Tensor

from shared_ops.images.geometry import Grid
from shared_ops.io.volume import Volume


def attach_geometry(tensor: Tensor, grid: Grid, scan: Volume) -> MetaTensor:
    """Return `tensor` (C, X, Y, Z) as a `MetaTensor` that shares its memory.

    Args:
        tensor: values on `grid`.
        grid: gives the `affine`, from voxel indices to RAS millimetres.
        scan: gives `original_affine`, `spatial_shape` and the file name, as `LoadImage` sets them.
    """
    metadata = {
        MetaKeys.AFFINE: torch.tensor(grid.affine, dtype=torch.float64),
        MetaKeys.ORIGINAL_AFFINE: np.array(scan.grid.affine),
        MetaKeys.SPATIAL_SHAPE: np.array(scan.grid.shape),
        MetaKeys.ORIGINAL_CHANNEL_DIM: float("nan"),
        MetaKeys.SPACE: "RAS",
        ImageMetaKey.FILENAME_OR_OBJ: str(scan.path),
    }
    return MetaTensor(tensor, meta=metadata)


def strip_metadata(tensor: Tensor) -> Tensor:
    """Return `tensor`, which may be a `MetaTensor`, as a `torch.Tensor` that shares its memory."""
    return tensor.as_subclass(Tensor)


class AttachGeometryd(Transform):
    """Make `image` a `MetaTensor`; it follows `ToWorkingGridd` or `ToCropsd`.

    The two crops of a head are channels with different grids. `affine` is that of the first
    channel, and the metadata's `channel_affines` (K, 4, 4) has all of them.
    """

    def __call__(self, data: dict[str, Any]) -> dict[str, Any]:
        grids = data["grids"] if "grids" in data else [data["grid"]]
        image = attach_geometry(data["image"], grids[0], data["scan"])
        image.meta["channel_affines"] = np.stack([grid.affine for grid in grids])
        return data | {"image": image}

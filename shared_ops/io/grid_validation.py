"""Build and validate the grid that an image header describes, whatever its format."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from nibabel.affines import from_matvec
from nibabel.orientations import axcodes2ornt

from shared_ops.images.geometry import Grid
from shared_ops.utils.image_errors import ImageError

MAX_VOXELS = 2**30
MAX_EXTENT_MM = 3000
MIN_SPACING_MM = 0.02
_MM_PER_UNIT = {
    r"mm|millimet(er|re)s?|\?*|unknown|none": 1.0,
    r"cm|centimet(er|re)s?": 10.0,
    r"dm|decimet(er|re)s?": 100.0,
    r"m|met(er|re)s?": 1000.0,
    r"[u\u00b5\u03bc]m|microns?|micromet(er|re)s?": 0.001,
    r"in|inch(es)?": 25.4,
}


def check_shape(path: Path, shape: Sequence[int]) -> None:
    """Raise ImageError for `path` unless `shape` is one 3D volume of at most `MAX_VOXELS`."""
    if len(shape) < 3 or min(shape[:3]) < 2 or math.prod(shape[3:]) != 1:
        raise ImageError(path, f"not 3D: its shape is {tuple(shape)}; expected one 3D volume")
    if math.prod(shape) > MAX_VOXELS:
        raise ImageError(path, f"shape {tuple(shape)} is past the limit of {MAX_VOXELS:,} voxels")


def get_mm_per_named_unit(path: Path, unit: str) -> float:
    """Return the length in mm of the `unit` in the header of `path`; 1 if it is unspecified.

    Raises:
        ImageError: `unit` is not a known unit of length.
    """
    for pattern, length_mm in _MM_PER_UNIT.items():
        if re.fullmatch(pattern, unit.strip(" .\0").lower()):
            return length_mm
    raise ImageError(path, f"the header's unit of length is {unit!r}; expected mm, cm, m or um")


def is_invertible(affine: np.ndarray) -> bool:
    return bool(np.isfinite(affine).all()) and np.linalg.matrix_rank(affine[:3, :3]) == 3


def make_checked_grid(path: Path, shape: Sequence[int], affine: np.ndarray) -> Grid:
    """Return the grid of `shape` and `affine` (to RAS+ mm), which are from the header of `path`.

    Raises:
        ImageError: `affine` is singular, or the extent or spacing is outside its limit.
    """
    if not is_invertible(affine):
        raise ImageError(path, "the header's voxel sizes or directions are 0 or not finite")
    grid = Grid(tuple(shape[:3]), affine)
    extent_mm = (grid.spacing * grid.shape).max()
    if extent_mm > MAX_EXTENT_MM:
        raise ImageError(path, f"spans {extent_mm:.0f} mm, past the limit of {MAX_EXTENT_MM} mm")
    if grid.spacing.min() < MIN_SPACING_MM:
        raise ImageError(
            path,
            f"the voxel size of {grid.spacing.min():.2g} mm is below the limit of "
            f"{MIN_SPACING_MM} mm; check the unit in its header",
        )
    return grid


def make_affine_from_orientation(
    path: Path, defect: str, spacing: Sequence[float] | np.ndarray, orientation: str | None
) -> np.ndarray:
    """Return an affine for the file `path`, whose header has no usable one.

    Args:
        defect: what is wrong with the header, for the error message.
        spacing: the voxel size along each array axis.
        orientation: the user's axis codes, such as "LPS".

    Raises:
        ImageError: `orientation` is None or empty.
    """
    if not orientation:
        raise ImageError(
            path,
            f"{defect}; to segment it, pass its axis directions with --orientation, such as LPS",
        )
    axes, signs = axcodes2ornt(orientation.upper()).T
    return from_matvec(np.eye(3)[:, axes.astype(int)] * signs * spacing[:3])

"""The `Volume` that all readers return, and the NIfTI header that describes its geometry."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import nibabel as nib
import numpy as np

from shared_ops.images.geometry import Box, Grid
from shared_ops.io.dicom.series import Series

# Cosines between two axes. ITK rejects an sform from 1e-4.
SHEAR_TOLERANCE = 5e-5
_MAX_QFORM_TILT = 1e-3


@dataclass(frozen=True, eq=False)
class Volume:
    """A 3D array with its grid, and the `path` and DICOM `series` that it was read from.

    Attributes:
        header: the geometry that a NIfTI file needs to overlay it.
        warnings: defects that the reader corrected; they are printed and stored as flags.
        review_reasons: defects that may falsify every measurement; they set the status `review`.
    """

    array: np.ndarray
    grid: Grid
    path: Path
    header: nib.Nifti1Header
    series: Series | None = None
    warnings: tuple[str, ...] = ()
    review_reasons: tuple[str, ...] = ()

    def crop(self, box: Box) -> "Volume":
        """Return a view of the voxels in `box`; its `header` still describes the whole volume."""
        return replace(self, array=self.array[box], grid=self.grid.crop(box))


def is_orientation(codes: str) -> bool:
    """Return whether `codes` has one direction code per anatomical axis, such as "LPS"."""
    return len(codes) == 3 and all(
        re.search(pair, codes.upper()) for pair in ("[RL]", "[AP]", "[SI]")
    )


def make_nifti_header(grid: Grid) -> nib.Nifti1Header:
    """Return a header with `grid` as its sform and, unless its slices are tilted, its qform."""
    header = nib.Nifti1Header()
    header.set_data_shape(grid.shape)
    header.set_xyzt_units("mm")
    header.set_sform(grid.affine, "scanner")
    # A qform cannot hold a shear, and a reader that prefers it would misplace the voxels.
    is_tilted = np.abs(_get_axis_cosines(grid.affine)[2]).max() > _MAX_QFORM_TILT
    header.set_qform(grid.affine, "unknown" if is_tilted else "scanner")
    return header


def _get_axis_cosines(affine: np.ndarray) -> np.ndarray:
    axes = affine[:3, :3] / nib.affines.voxel_sizes(affine)
    return axes.T @ axes - np.eye(3)


def get_shear(affine: np.ndarray) -> float:
    """Return the largest absolute cosine between two voxel axes; 0 if all are orthogonal."""
    return float(np.abs(_get_axis_cosines(affine)).max())


def add_missing_qform(header: nib.Nifti1Header) -> None:
    """Add the nearest qform to a sheared sform that has none, which ITK would refuse to open."""
    sform, code = header.get_sform(True)
    if code and not header["qform_code"] and get_shear(sform) > SHEAR_TOLERANCE:
        pixdim = header["pixdim"][1:4].copy()
        header.set_qform(sform, code)
        header["pixdim"][1:4] = pixdim


def build_file_header(grid: Grid) -> nib.Nifti1Header:
    """Return the header for masks of a file on `grid`; ITK opens it even if `grid` is sheared."""
    header = make_nifti_header(grid)
    add_missing_qform(header)
    return header


def build_unoriented_header(grid: Grid) -> nib.Nifti1Header:
    """Return the header for masks of a file that has voxel sizes but no orientation."""
    header = make_nifti_header(grid)
    header["sform_code"] = 0
    header["qform_code"] = 0
    return header

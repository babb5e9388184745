"""Read NIfTI and Analyze files, and write NIfTI files."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip

from shared_ops.images.geometry import Grid
from shared_ops.io.files import get_pair_data_path
from shared_ops.io.grid_validation import (
    check_shape,
    get_mm_per_named_unit,
    make_affine_from_orientation,
    make_checked_grid,
)
from shared_ops.io.nifti_geometry import resolve_geometry
from shared_ops.io.volume import Volume, build_unoriented_header
from shared_ops.io.voxel_data import open_image_file, read_voxels
from shared_ops.utils.image_errors import ImageError, wrap_read_errors

_SINGLE_HEADERS: tuple[Any, ...] = (nib.Nifti1Header, nib.Nifti2Header)
_PAIR_HEADERS: tuple[Any, ...] = (
    nib.nifti1.Nifti1PairHeader,
    nib.nifti2.Nifti2PairHeader,
    nib.Spm2AnalyzeHeader,
)


def read_nifti(path: Path, orientation: str | None) -> Volume:
    """Read a .nii or .nii.gz file. See `read_volume` for arguments and errors."""
    with wrap_read_errors(path), open_image_file(path) as file:
        header = _read_header(path, file, _SINGLE_HEADERS)
        # Some writers leave the offset at 0; the voxels still follow the header.
        offset = max(header.get_data_offset(), header.single_vox_offset)
        return _read_nifti_volume(path, header, file, offset, orientation)


def read_pair(path: Path, orientation: str | None) -> Volume:
    """Read the NIfTI or Analyze 7.5 pair whose .hdr file is `path`. See `read_volume`."""
    with wrap_read_errors(path), open_image_file(path) as file:
        header = _read_header(path, file, _PAIR_HEADERS)
    data_path = get_pair_data_path(path)
    if data_path is None:
        raise ImageError(path, "its .img file with the voxels is missing")
    with wrap_read_errors(data_path), open_image_file(data_path) as file:
        if isinstance(header, nib.Nifti1Header):
            return _read_nifti_volume(path, header, file, header.get_data_offset(), orientation)
        unit = header["vox_units"].item().decode("latin-1")
        spacing = np.multiply(header.get_zooms()[:3], get_mm_per_named_unit(path, unit))
        defect = "no orientation in the header (Analyze 7.5)"
        affine = make_affine_from_orientation(path, defect, spacing, orientation)
        grid = make_checked_grid(path, header.get_data_shape(), affine)
        array = read_voxels(path, file, header, header.get_data_offset())
    return Volume(array, grid, path, build_unoriented_header(grid))


def _read_header(path: Path, file: Any, header_classes: tuple[Any, ...]) -> Any:
    block = file.read(nib.Nifti2Header.sizeof_hdr)
    for header_class in header_classes:
        if header_class.may_contain_header(block):
            header = header_class(block[: header_class.sizeof_hdr])
            check_shape(path, header.get_data_shape())
            return header
    raise ImageError(path, "truncated or damaged, or not a NIfTI volume")


def _read_nifti_volume(
    path: Path, header: Any, file: Any, offset: int, orientation: str | None
) -> Volume:
    geometry = resolve_geometry(path, header, orientation)
    grid = make_checked_grid(path, header.get_data_shape(), geometry.affine)
    array = read_voxels(path, file, header, offset)
    return Volume(array, grid, path, header, None, geometry.warnings, geometry.review_reasons)


@contextmanager
def _open_for_writing(path: Path) -> Iterator[Any]:
    """The gzip header gets no file name or timestamp, so that equal voxels give equal files."""
    with path.open("wb") as file:
        is_compressed = path.suffix == ".gz"
        with igzip.IGzipFile("", "wb", fileobj=file, mtime=0) if is_compressed else file as stream:
            yield stream


def write_volume(
    array: np.ndarray, reference: Volume, path: Path, slope: float | None = None
) -> None:
    """Write `array` as NIfTI with the geometry of `reference`, and no other field of its header.

    Args:
        slope: the header's `scl_slope`, by which readers multiply the stored values.
    """
    is_nifti2 = isinstance(reference.header, nib.Nifti2Header)
    image = (nib.Nifti2Image if is_nifti2 else nib.Nifti1Image)(array, None)
    image.header.set_zooms(reference.header.get_zooms()[:3])
    image.header.set_xyzt_units(reference.header.get_xyzt_units()[0])
    image.set_qform(*reference.header.get_qform(coded=True))
    image.set_sform(*reference.header.get_sform(coded=True))
    if slope:
        image.header.set_slope_inter(slope, 0)
    with _open_for_writing(path) as file:
        image.to_stream(file)


def write_labels(labels: np.ndarray, reference: Volume, path: Path) -> None:
    """Write `labels` as uint8 NIfTI with the geometry of `reference`."""
    write_volume(labels.astype(np.uint8, copy=False), reference, path)


def write_array(array: np.ndarray, grid: Grid, path: Path) -> None:
    """Write `array` as NIfTI with the affine of `grid`."""
    with _open_for_writing(path) as file:
        nib.Nifti1Image(array, grid.affine).to_stream(file)


def write_displacements(slabs: Iterable[tuple[int, np.ndarray]], grid: Grid, path: Path) -> None:
    """Write a displacement field in the LPS+ convention of ITK, ANTs and 3D Slicer.

    Args:
        slabs: pairs of a component index and a slab (Z, Y, X) of that component in RAS+ mm, sorted
            by component and Z. They are streamed, since the whole field can exceed the memory.
    """
    image = nib.Nifti1Image(np.broadcast_to(np.float32(0), (*grid.shape, 1, 3)), grid.affine)
    image.header.set_intent("vector")
    image.header.set_xyzt_units("mm")
    image.header.set_slope_inter(1, 0)
    with _open_for_writing(path) as file:
        image.header.write_to(file)
        for axis, slab in slabs:
            # Rounding to 1/256 mm makes the file smaller and faster to compress.
            steps = np.rint(slab * np.float32(256 if axis == 2 else -256))
            file.write(np.divide(steps, 256, out=steps).data)

"""Read a scan or label map in any supported format."""

import hashlib
import itertools
import re
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np
from nibabel.orientations import aff2axcodes, apply_orientation, io_orientation, ornt_transform

from shared_ops.images.geometry import Grid, reorient_to_ras
from shared_ops.io.dicom.discovery import get_container_path, read_single_series
from shared_ops.io.dicom.series import Series
from shared_ops.io.dicom.series_reader import read_series
from shared_ops.io.files import (
    MGH_SUFFIXES,
    NIFTI_SUFFIXES,
    PAIR_HEADER_SUFFIXES,
    get_canonical_path,
    get_file_signature,
    get_pair_data_path,
    is_image_name,
    walk_files,
)
from shared_ops.io.itk_formats import read_with_itk
from shared_ops.io.mgh import read_mgh
from shared_ops.io.nifti import read_nifti, read_pair
from shared_ops.io.nifti_geometry import get_mm_per_unit
from shared_ops.io.volume import Volume, get_shear
from shared_ops.utils.image_errors import ImageError, wrap_read_errors

# A file, a directory or zip with one DICOM series, a series' `path`, or a `Series`.
Source = str | PathLike[str]
_READERS = {NIFTI_SUFFIXES: read_nifti, PAIR_HEADER_SUFFIXES: read_pair, MGH_SUFFIXES: read_mgh}
# A cosine between two axes. Direction cosines that are rounded to four digits stay below it.
_MIN_REPORTED_SHEAR = 3e-4
_DATA_FILE = re.compile(rb"(?im)^ *(?:ElementDataFile *=|data ?file:) *(.+?)\s*$")


def read_volume(source: Source, orientation: str | None = None) -> Volume:
    """Read one 3D volume, with the header's scaling applied.

    Args:
        orientation: the axis codes, such as "LPS", for a header that has no orientation.

    Raises:
        ImageError: `source` is missing, damaged, too large, not 3D or has no valid geometry.
    """
    volume = _read_by_format(source, orientation)
    if (shear := get_shear(volume.grid.affine)) > _MIN_REPORTED_SHEAR:
        warning = (
            f"the grid is sheared by {np.degrees(np.arcsin(shear)):.2g} degrees: "
            "measurements account for it, but ITK-based viewers may not"
        )
        return replace(volume, warnings=(*volume.warnings, warning))
    return volume


def _read_by_format(source: Source, orientation: str | None) -> Volume:
    if isinstance(source, Series):
        return read_series(source)
    path = get_canonical_path(Path(source))
    if not is_image_name(path.name) or path.is_dir():
        return read_series(read_single_series(path))
    if not path.is_file():
        raise ImageError(path, "no such file")
    readers = (read for suffixes, read in _READERS.items() if path.name.lower().endswith(suffixes))
    return next(readers, read_with_itk)(path, orientation)


def read_labels(source: Source, orientation: str | None = None) -> Volume:
    """Read a label map as uint8; see `read_volume`. Values outside 0..255 raise ImageError."""
    volume = read_volume(source, orientation)
    array = volume.array
    if array.dtype != np.uint8:
        if not 0 <= array.min() <= array.max() <= 255 or np.abs(array - array.round()).max() > 0.01:
            raise ImageError(volume.path, "not a label map: values must be integers from 0 to 255")
        array = array.round().astype(np.uint8)
    return replace(volume, array=array)


def read_labels_like(source: Source, scan: Volume) -> Volume:
    """Read a label map and reorder its axes to those of `scan`, which an editor may have changed.

    Raises:
        ImageError: as `read_labels`, or the label map is not on the grid of `scan`.
    """
    # If the scan's header has no orientation, its mask has none either.
    labels = read_labels(source, "".join(aff2axcodes(scan.grid.affine)))
    for grids in itertools.product(_list_header_grids(labels), _list_header_grids(scan)):
        if reorient_to_ras(grids[0]).matches(reorient_to_ras(grids[1])):
            reorientation = ornt_transform(*(io_orientation(grid.affine) for grid in grids))
            array = np.asfortranarray(apply_orientation(labels.array, reorientation))
            return replace(labels, array=array, grid=scan.grid)
    raise ImageError(labels.path, f"not on the grid of {scan.path}")


def _list_header_grids(volume: Volume) -> list[Grid]:
    """Return `volume.grid` and the grids of its sform and qform; editors may keep either form."""
    scale = np.diag([get_mm_per_unit(volume.header)] * 3 + [1.0])
    forms = (volume.header.get_sform(True), volume.header.get_qform(True))
    return [volume.grid, *(Grid(volume.grid.shape, scale @ form) for form, code in forms if code)]


def get_patient_hash(source: Source) -> str:
    """Return `SeriesMetadata.patient_hash` of a DICOM `source`; otherwise ""."""
    if isinstance(source, Series):
        return source.metadata.patient_hash
    if is_image_name(Path(source).name):
        return ""
    try:
        return read_single_series(Path(source)).metadata.patient_hash
    except ImageError:
        return ""


def get_source_signature(source: Source) -> str:
    """Return a hash that changes with any file of `source`, without reading its voxels.

    Raises:
        ImageError: a file is missing or inaccessible.
    """
    path = Path(source)
    with wrap_read_errors(path):
        signatures = (
            source.get_file_signatures()
            if isinstance(source, Series)
            else [*map(get_file_signature, _list_source_files(path))]
        )
    return hashlib.sha256(repr(signatures).encode()).hexdigest()[:32]


def _list_source_files(path: Path) -> list[Path]:
    path = get_canonical_path(path)
    if data_path := get_pair_data_path(path):
        return [path, data_path]
    container = get_container_path(path)
    if container.is_dir():
        return [container / name for name in walk_files(container)]
    if path.suffix.lower() in (".mhd", ".nhdr") and (match := _DATA_FILE.search(path.read_bytes())):
        return [path, *filter(Path.is_file, [path.parent / match[1].decode()])]
    return [container]

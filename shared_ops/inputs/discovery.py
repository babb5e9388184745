"""Discover the scans in the user's inputs: files, directories, zips and CSV lists."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import zip_longest
from pathlib import Path

from shared_ops.io.dicom.discovery import (
    DicomExport,
    find_series_by_key,
    get_study_key,
    make_no_scan_error,
    read_export,
    split_key,
)
from shared_ops.io.dicom.series import Series
from shared_ops.io.files import is_image_name, is_zip
from shared_ops.io.layout import FAILURE_COLUMNS, SELECTION_COLUMNS, is_result
from shared_ops.io.path_lists import (
    LIST_SUFFIXES,
    USE_COLUMN,
    Row,
    make_absolute,
    read_list,
    resolve_listed_path,
)
from shared_ops.io.protocol import find_bids_root
from shared_ops.io.pseudonyms import resolve_path
from shared_ops.io.tables import LIST_PREFIX
from shared_ops.utils.errors import UsageError
from shared_ops.utils.image_errors import ImageError

Inputs = str | Path | Sequence[str | Path]
# An explicitly named scan, the candidate series of a study, or the error for an input.
DiscoveredInput = Path | Series | list[Series] | ImageError
_PATH_COLUMNS = ("path", "source", "image", "input", "file", "filename", "folder", "scan")
_NON_MAGNITUDE = re.compile(r"_part-(phase|imag)")


def convert_to_paths(inputs: Inputs) -> list[Path]:
    paths = inputs if isinstance(inputs, list | tuple) else [inputs]
    return [Path(str(path)) for path in paths]


def read_listed_rows(inputs: Inputs) -> dict[Path, dict[str, str]]:
    """Return each absolute path in `inputs` or in their lists, with the other cells of its row.

    Raises:
        UsageError: a list is invalid, or has conflicting rows for one path.
    """
    rows: dict[Path, dict[str, str]] = {}
    for input_path in (resolve_path(make_absolute(path)) for path in convert_to_paths(inputs)):
        is_list = input_path.suffix.lower() in LIST_SUFFIXES and input_path.is_file()
        for path, row in _read_listed_paths(input_path) if is_list else [(input_path, {})]:
            path = path.parent if path.name.upper() == "DICOMDIR" else path
            if row and rows.get(path) not in (None, {}, row):
                raise UsageError(f"{input_path}: {path} is in two rows with different values")
            rows[path] = row or rows.get(path, {})
    return rows


def find_row(source: Path, rows: Mapping[Path, dict[str, str]]) -> dict[str, str]:
    """Return the entry of `rows` for `source` or its nearest parent directory; {} without one."""
    return next((rows[path] for path in (source, *source.parents) if path in rows), {})


def discover_inputs(inputs: Inputs, bids_t1_only: bool = False) -> list[DiscoveredInput]:
    """Return the scans and errors in `inputs`, searched recursively and without result files.

    Args:
        bids_t1_only: in a BIDS data set, return only the raw T1-weighted scans.

    Raises:
        UsageError: as `read_listed_rows`.
    """
    # A list can name thousands of series in one directory.
    read_cached_export = cache(read_export)

    def walk_input(
        path: Path, is_explicit: bool
    ) -> Iterator[Path | DicomExport | Series | ImageError]:
        location, key = split_key(path)
        try:
            if is_image_name(path.name) and not path.is_dir():
                yield path
                return
            export = read_cached_export(location, is_result)
            if key:
                yield find_series_by_key(export.series, path)
                return
            if is_explicit and not (export.series or export.errors or export.other_paths):
                raise make_no_scan_error(path)
        except ImageError as error:
            yield error
            return
        yield export
        for other_path in export.other_paths:
            if path.is_dir() and (is_image_name(other_path.name) or is_zip(other_path)):
                yield from walk_input(other_path, False)
            else:
                yield ImageError(other_path, "only DICOM in a zip is read directly; extract it")

    def discover_path(path: Path) -> list[DiscoveredInput]:
        if bids_t1_only and path.is_dir() and (root := find_bids_root(path)):
            return _discover_bids_scans(root, path)
        items = list(walk_input(path, True))
        exports = [item for item in items if isinstance(item, DicomExport)]
        # A study may be exported as one zip per series.
        studies = group_by_study([series for export in exports for series in export.series])
        errors = (error for export in exports for error in export.errors)
        return [*studies, *errors, *(item for item in items if not isinstance(item, DicomExport))]

    return [item for path in read_listed_rows(inputs) for item in discover_path(path)]


def group_by_study(all_series: Sequence[Series]) -> list[list[Series]]:
    """Group `all_series` by `get_study_key`, in order of first occurrence."""
    studies = defaultdict(list)
    for series in all_series:
        studies[get_study_key(series)].append(series)
    return list(studies.values())


def _discover_bids_scans(root: Path, directory: Path) -> list[DiscoveredInput]:
    """Return the T1 scans below `directory`, and an error for each subject that has none."""
    scans = _find_raw_t1_scans(root, directory)
    covered = {parent for scan in scans for parent in scan.parents}
    subjects = sorted(root.glob("sub-*/")) if directory == root else []
    missing = [path for path in subjects or [directory] if path not in covered]
    return [*scans, *(ImageError(path, "BIDS, but without T1w scans") for path in missing)]


def _find_raw_t1_scans(root: Path, directory: Path) -> list[Path]:
    patterns = ("sub-*/anat", "sub-*/ses-*/anat")
    files = (file for pattern in patterns for file in root.glob(f"{pattern}/sub-*_T1w.nii*"))
    files = (file for file in files if file.is_relative_to(directory))
    files = (file for file in files if not _NON_MAGNITUDE.search(file.name))
    return sorted(file for file in files if is_image_name(file.name))


def _read_listed_paths(path: Path) -> Iterator[tuple[Path, dict[str, str]]]:
    header, rows = read_list(path, lambda row: not set(row).isdisjoint(_PATH_COLUMNS))
    if header:
        names = [name.lower() for name in header]
        path_column = next(names.index(name) for name in _PATH_COLUMNS if name in names)
    else:
        path_column = _find_path_column(rows, path)
    if not rows:
        raise UsageError(f"{path}: lists no scan to use")
    for row in rows:
        if path_column >= len(row) or not row[path_column]:
            raise UsageError(f"{path}: the row {', '.join(row)} has no path")
        other_cells: dict[str, str] = {}
        for index, (name, cell) in enumerate(zip_longest(header or (), row, fillvalue="")):
            if index != path_column and name.lower() != USE_COLUMN and (name or cell):
                is_unique = name and name not in other_cells
                other_cells[name if is_unique else f"column_{index + 1}"] = cell
        yield (
            resolve_path(resolve_listed_path(row[path_column], path)),
            _select_user_columns(other_cells, header or []),
        )


def _select_user_columns(cells: dict[str, str], header: Row) -> dict[str, str]:
    """Drop the generated columns from the `cells` of a list that shiftseg wrote."""
    for generated in (FAILURE_COLUMNS, SELECTION_COLUMNS):
        if set(generated) <= set(header):
            unprefixed = {LIST_PREFIX + name: name for name in generated}
            user_cells = {name: cell for name, cell in cells.items() if name not in generated}
            return {unprefixed.get(name, name): cell for name, cell in user_cells.items()}
    return cells


def _find_path_column(rows: Sequence[Row], path: Path) -> int:
    columns = {
        column
        for row in rows
        for column, cell in enumerate(row)
        if cell and (is_image_name(cell) or os.path.exists(resolve_listed_path(cell, path)))  # noqa: PTH110
    }
    if len(columns) > 1:
        raise UsageError(f"{path}: several columns contain paths; name one of them 'path'")
    return min(columns, default=0)

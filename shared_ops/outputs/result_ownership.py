"""Match results to their scans, and detect files that a user has edited or added."""

import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from shared_ops.io.checks import read_scan
from shared_ops.io.dicom.discovery import get_scan_identity
from shared_ops.io.layout import (
    REPORT_FILE,
    Report,
    get_mask_filename,
    get_report_files,
    read_report,
)
from shared_ops.io.nonfinite_voxels import impute_nonfinite_voxels
from shared_ops.io.pseudonyms import is_stored_form, resolve_path
from shared_ops.io.reader import Source, read_volume
from shared_ops.io.volume import Volume
from shared_ops.utils.files import compute_file_hash
from shared_ops.utils.image_errors import ImageError


class NameTakenError(ImageError):
    """A concurrent run has written another scan's result to `directory`."""

    def __init__(self, source: Source, directory: Path) -> None:
        super().__init__(source, f"{directory} contains the result of another scan")
        self.directory = directory


def is_result_complete(directory: Path, report: Report) -> bool:
    """Return whether all files that `report` lists exist in `directory`."""
    return all((directory / name).is_file() for name in get_report_files(report))


def find_reports_with_masks(output_directory: Path) -> Iterator[Report]:
    """Yield the report of each result directory that still has its mask, sorted by name."""
    for directory in sorted(output_directory.glob("[!.]*/")):
        report = read_report(directory)
        if report and (directory / get_mask_filename(report["scan"])).is_file():
            yield report


def is_edited(path: Path, report: Report) -> bool:
    """Return whether `path`, a file listed in `report`, differs from its recorded hash."""
    return compute_file_hash(path) != get_report_files(report)[path.name]


def get_report_identity(report: Report) -> str:
    """Return the stored form of `get_scan_identity` for the scan of `report`."""
    return report["identity"]


def compute_voxel_checksum(scan: Volume) -> int:
    return zlib.crc32(np.ascontiguousarray(scan.array.T).data)


def read_reported_scan(report: Report) -> Volume:
    """Read the scan of `report`. Raise `ImageError` if it is unreadable or its voxels changed."""
    path = resolve_path(get_report_identity(report))
    scan = read_scan(path, report["settings"]["modality"], report["orientation"])
    checksum = report["voxel_checksum"]
    if checksum != compute_voxel_checksum(scan):
        # Report format 1 has the checksum of the voxels with their original padding.
        original = read_volume(path, report["orientation"])
        impute_nonfinite_voxels(original.array)
        if checksum != compute_voxel_checksum(original):
            raise ImageError(report["source"], "has changed since it was segmented")
    return scan


def is_report_of(report: Report, source: Source) -> bool:
    """Return whether `report` matches `source` by path or by scan identity."""
    pairs = (
        (report["source"], Path(source)),
        (get_report_identity(report), get_scan_identity(source)),
    )
    return any(is_stored_form(stored, path) for stored, path in pairs)


def list_replaceable_files(
    directory: Path, source: Source, new_names: Collection[str] = ()
) -> list[Path]:
    """Return the files of the previous result for `source` in `directory`, except its report.

    Args:
        new_names: the file names that are about to be written.

    Raises:
        ImageError: such a file was edited, or a user's file has one of the `new_names`.
        NameTakenError: there are `new_names`, and `directory` has another scan's result.
    """
    report = read_report(directory) or {}
    is_same_scan = bool(report) and is_report_of(report, source)
    if new_names and report and not is_same_scan:
        raise NameTakenError(source, directory)
    recorded = get_report_files(report) if is_same_scan else {}
    # Listing the directory ensures that a report cannot cause a deletion outside of it.
    existing = {path.name: path for path in directory.iterdir()} if directory.is_dir() else {}
    for name in existing.keys() & {*recorded, *new_names} - ({REPORT_FILE} if recorded else set()):
        if name not in recorded or is_edited(existing[name], report):
            cause = "was edited" if name in recorded else "was not written by shiftseg"
            raise ImageError(
                Path(source),
                f"{existing[name]} {cause} and would be replaced; move it, or use another -o",
            )
    return [path for name, path in existing.items() if name in recorded]

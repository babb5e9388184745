"""Group the files of a DICOM export into series, from their headers alone."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tqdm import tqdm

from shared_ops.io.dicom.archives import Archive, split_member_path
from shared_ops.io.dicom.headers import Frame, read_frames
from shared_ops.io.dicom.series import Series, build_series_keys
from shared_ops.io.dicom.stacks import group_into_stacks
from shared_ops.io.files import (
    PAIR_DATA_SUFFIXES,
    UNSUPPORTED_SUFFIXES,
    ZIP_SUFFIX,
    get_canonical_path,
    is_image_name,
    is_zip,
    walk_files,
)
from shared_ops.utils.image_errors import ImageError, wrap_read_errors

_SERIES_KEY = re.compile(r"series-\d+-[0-9a-f]{8}")
_DICOM_SUFFIXES = (".dcm", ".ima")
_NUMBERED_NAME = re.compile(r"\d[\da-fA-F-]*$")
_ARCHIVE_SUFFIXES = (ZIP_SUFFIX, ".7z", ".rar", ".tar", ".tar.gz", ".tgz")


@dataclass
class DicomExport:
    """The result of `read_export`.

    Attributes:
        errors: for unreadable files that belong to no known series.
        other_paths: archives, and images in formats other than DICOM.
    """

    series: list[Series] = field(default_factory=list)
    errors: list[ImageError] = field(default_factory=list)
    other_paths: list[Path] = field(default_factory=list)


def get_study_key(series: Series) -> tuple[str, ...]:
    """Return a key that is equal for the series of one study.

    It includes the patient, since some anonymisers remove the study UID or give all the same one.
    """
    directory = (series.root / series.files[0]).parent
    return series.metadata.patient_hash, series.metadata.study_uid or str(directory)


def select_volume_series(all_series: Iterable[Series]) -> list[Series]:
    """Drop localizers, single images and, if any others remain, series without a position."""
    stacks = [series for series in all_series if len(series) > 1 and not series.is_localizer]
    return [series for series in stacks if series.metadata.plane_axes] or stacks


def split_key(path: Path) -> tuple[Path, str | None]:
    """Split a `Series.path` into its file or directory, and its series key (None without one)."""
    is_key = _SERIES_KEY.fullmatch(path.name) and not path.exists()
    return (path.parent, path.name) if is_key else (path, None)


def get_scan_identity(source: str | os.PathLike[str]) -> str:
    """Return a stable identifier: `Series.path` changes if a scan is added to its directory."""
    path = Path(source)
    return str(split_key(path)[0] / source.key if isinstance(source, Series) else path)


def get_container_path(path: Path) -> Path:
    """Return the existing file or directory that contains `path`, or raise ImageError."""
    location = split_key(path)[0]
    container = location if location.exists() else next(filter(is_zip, location.parents), None)
    if container is None:
        raise ImageError(path, "no such file")
    return container


def read_export(
    location: Path, is_ignored: Callable[[Path], bool] = lambda _: False
) -> DicomExport:
    """Read the DICOM headers in `location`: a directory, a file, a zip or a directory in a zip.

    Args:
        is_ignored: returns True for a non-DICOM image file that is not an input scan.

    Raises:
        ImageError: `location` does not exist, or is an unreadable zip file.
    """
    container = get_container_path(location)
    export = DicomExport()

    def record_error(error: OSError) -> None:
        export.errors.append(ImageError(error.filename, f"cannot be listed: {error.strerror}"))

    if is_zip(container):
        archive = Archive(container)
        prefix = list(location.relative_to(container).parts)
        names = [
            name
            for name in archive.list_members()
            if split_member_path(name)[: len(prefix)] == prefix
        ]
    else:
        archive = Archive(location if location.is_dir() else location.parent)
        names = list(walk_files(location, record_error)) if location.is_dir() else [location.name]
    frames = list[Frame]()
    non_dicom_names = list[str]()
    for name in tqdm(names, "Reading headers", leave=False, disable=None, delay=1, unit="file"):
        path = archive.get_display_path(name)
        if is_image_name(name) or name.lower().endswith(_ARCHIVE_SUFFIXES):
            export.other_paths += [] if is_ignored(path) else [path]
            continue
        try:
            with wrap_read_errors(path):
                file_frames = read_frames(archive, name)
        except ImageError as error:
            export.errors.append(error)
            continue
        frames += file_frames or ()
        non_dicom_names += [name] if file_frames is None else []
    patterns = {_get_filename_pattern(frame.file) for frame in frames}
    export.errors += [
        ImageError(
            archive.get_display_path(name),
            "truncated or damaged (named like a slice, but not DICOM)",
        )
        for name in non_dicom_names
        if _get_filename_pattern(name) in patterns
        or name.lower().endswith(_DICOM_SUFFIXES)
        or (_NUMBERED_NAME.search(name) and not archive.get_file_signature(name)[0])
    ]
    stacks = group_into_stacks(frames)
    keyed_stacks = zip(stacks, build_series_keys(stacks), strict=True)
    export.series = [Series.from_frames(archive.root, stack, key) for stack, key in keyed_stacks]
    _assign_series_paths(export, location, archive)
    _assign_damaged_files(export, archive)
    export.errors += _find_unsupported_files(archive, non_dicom_names, is_ignored)
    return export


def _find_unsupported_files(
    archive: Archive, names: Iterable[str], is_ignored: Callable[[Path], bool]
) -> list[ImageError]:
    """Return an error for each of the non-DICOM files `names` that may hold a scan."""
    errors = []
    for name in names:
        path = archive.get_display_path(name)
        if name.lower().endswith(UNSUPPORTED_SUFFIXES) and not is_ignored(path):
            errors.append(
                ImageError(path, "this file format is not supported; convert it to NIfTI")
            )
        elif name.lower().endswith(PAIR_DATA_SUFFIXES) and get_canonical_path(path) == path:
            errors.append(ImageError(path, "not DICOM, and there is no .hdr file beside it"))
    return errors


def _get_filename_pattern(name: str) -> tuple[str, str]:
    directory, _, file = name.rpartition("/")
    return directory, re.sub(r"\d[\d.]*", "0", file)


def _assign_series_paths(export: DicomExport, location: Path, archive: Archive) -> None:
    """Set each `path` to the series' directory or file, plus its key if that has other scans."""
    stacks = select_volume_series(export.series)
    is_study_zip = is_zip(archive.root) and len(set(map(get_study_key, stacks))) == 1
    candidates = {
        series: [location] if is_study_zip else _list_candidate_paths(series, location, archive)
        for series in export.series
    }
    scans = [*(candidates[series][-1] for series in stacks), *export.other_paths]
    scan_counts = Counter(path for scan in scans for path in (scan, *scan.parents))
    renamed = []
    for series, paths in candidates.items():
        is_volume = bool(select_volume_series([series]))
        unique_paths = (path for path in paths if is_volume and scan_counts[path] == 1)
        renamed.append(replace(series, path=next(unique_paths, paths[-1] / series.key)))
    export.series = sorted(renamed, key=lambda series: series.path)


def _list_candidate_paths(series: Series, location: Path, archive: Archive) -> list[Path]:
    """Return the common directory of the series' files and, if there is only one, that file."""
    name_by_directory = {name.rpartition("/")[0]: name for name in series.files}
    files = list(map(archive.get_display_path, name_by_directory.values()))
    directory = Path(os.path.commonpath([file.parent for file in files]))
    candidates = [directory, *files] if len(set(series.files)) == 1 else [directory]
    return [path for path in candidates if path.is_relative_to(location)]


def _assign_damaged_files(export: DicomExport, archive: Archive) -> None:
    """Attach errors to the series in the same directory: a missing end slice leaves no gap."""
    series_by_directory: dict[Path, list[Series]] = defaultdict(list)
    for series in select_volume_series(export.series) if export.errors else ():
        for directory in {archive.get_display_path(name).parent for name in series.files}:
            series_by_directory[directory].append(series)
    errors = dict[Series, ImageError]()
    unassigned_errors = defaultdict(list)
    for error in export.errors:
        neighbours = series_by_directory[Path(error.path).parent]
        if len(set(map(get_study_key, neighbours))) == 1:
            errors = dict.fromkeys(neighbours, error) | errors
        else:
            unassigned_errors[Path(error.path).parent].append(error)
    export.series = [replace(series, file_error=errors.get(series)) for series in export.series]
    export.errors = [
        ImageError(
            first.path, first.cause + f"; {len(rest)} more in the same directory" * bool(rest)
        )
        for first, *rest in unassigned_errors.values()
    ]


def find_series_by_key(all_series: Sequence[Series], path: Path) -> Series:
    """Return the series whose key is the last component of `path`, or raise ImageError."""
    matches = [series for series in all_series if series.key == path.name]
    if not matches:
        raise ImageError(path, "no such series; its files have changed since it was listed")
    return next((series for series in matches if series.path == path), matches[0])


def read_single_series(path: Path) -> Series:
    """Return the series that `path` identifies, or the only volume that it contains.

    Raises:
        ImageError: `path` contains no series, or several.
    """
    location, key = split_key(path)
    export = read_export(location)
    if key:
        return find_series_by_key(export.series, path)
    candidates = select_volume_series(export.series) or export.series
    if len(candidates) > 1:
        examples = ", ".join(str(series.path) for series in candidates[:4])
        raise ImageError(
            path, f"contains {len(candidates)} DICOM series; choose one, such as {examples}"
        )
    if not candidates:
        raise export.errors[0] if export.errors else make_no_scan_error(path)
    return candidates[0]


def make_no_scan_error(path: Path) -> ImageError:
    """Return the error for an input `path` that contains no supported scan."""
    if path.is_dir():
        return ImageError(path, "a directory without NIfTI, MGH, NRRD, MetaImage or DICOM scans")
    if is_zip(path):
        return ImageError(path, "a zip without DICOM images; extract scans in other formats")
    return ImageError(path, "not a NIfTI, MGH, NRRD, MetaImage or DICOM image")

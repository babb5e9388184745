"""Assign each scan a unique, stable name for its result directory."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import cache
from itertools import takewhile
from pathlib import Path

from shared_ops.io import layout
from shared_ops.io.dicom.discovery import split_key
from shared_ops.io.dicom.series import Series
from shared_ops.io.files import get_stem
from shared_ops.outputs.cohort_tables import read_unfinished_names
from shared_ops.outputs.result_ownership import is_report_of
from shared_ops.utils.types import DataDict

_MAX_PARENT_COUNT = 4
# File names are limited to 255 bytes, and a structure name may be appended.
_MAX_NAME_BYTES = 160
_RESERVED_NAMES = (
    layout.VOLUMES_FILE,
    layout.SIDES_FILE,
    layout.FAILURES_FILE,
    layout.INDEX_FILE,
    layout.SELECTION_FILE,
    layout.MANIFEST_FILE,
)
# The directory names that DICOM exports repeat in each study.
_GENERIC_NAME = re.compile(
    r"(s|se|ser|series|sr|st|std|stu|study|scan)[-_ ]?\d+|\d{1,4}|0\d+|dicom|images|scans", re.I
)
SuffixCounts = Counter[tuple[str, ...]]


def assign_names(scans: list[DataDict], output_directory: Path) -> list[DataDict]:
    """Set the `name` of the `scans` of `find_scans` and of their alternatives; return `scans`.

    A name is the file's stem, prefixed with its parents' names while it collides with another
    scan's, failed and skipped ones included, or with an entry of `output_directory`. A scan
    keeps the name that it already has there.
    """
    unfinished_sources = read_unfinished_names(output_directory)
    count_suffixes = cache(_count_suffixes)

    def list_names(scan: DataDict) -> list[str]:
        parent_count = _count_required_parents(scan, count_suffixes)
        return _list_free_names(scan, output_directory, unfinished_sources, parent_count)

    candidate_lists = list(map(list_names, scans))
    while True:
        # Many file systems ignore case.
        use_counts = Counter(names[0].casefold() for names in candidate_lists)
        colliding = [
            names for names in candidate_lists if use_counts[names[0].casefold()] > 1 and names[1:]
        ]
        if not colliding:
            break
        for names in colliding:
            del names[0]
    index_by_name = {names[0].casefold(): index for index, names in enumerate(candidate_lists)}
    for index, scan in enumerate(scans):
        scan["name"] = candidate_lists[index][0]
        # Only one series of a study gets a result, so they may share a name.
        for alternative in scan["alternatives"]:
            names = list_names(alternative)
            free_names = (
                name for name in names if index_by_name.setdefault(name.casefold(), index) == index
            )
            alternative["name"] = next(free_names, names[-1])
    return scans


def find_free_name(scan: DataDict, output_directory: Path, used_names: Collection[str]) -> str:
    """Return another name for `scan`, after a concurrent run has taken its name."""
    names = _list_free_names(scan, output_directory, {}, parent_count=0)
    folded_names = {name.casefold() for name in used_names}
    return next((name for name in names if name.casefold() not in folded_names), names[-1])


def _count_suffixes(root: Path, depth: int) -> SuffixCounts:
    """Count the path suffixes of the generically named directories at `depth` below `root`."""
    directories = set(root.glob("[!.]*/"))
    for _ in range(depth - 1):
        children = (child for directory in directories for child in directory.glob("*/"))
        directories = {child for child in children if _GENERIC_NAME.fullmatch(child.name)}
    directories = {path.resolve() for path in directories if not layout.read_report(path)}
    return Counter(path.parts[-length:] for path in directories for length in range(1, depth))


def _count_required_parents(
    scan: DataDict, count_suffixes: Callable[[Path, int], SuffixCounts]
) -> int:
    """Count the parents needed to distinguish a series directory such as SE1 within its export.

    All directories on disk count, so that the name is independent of the selected inputs.
    """
    path = split_key(Path(scan["image"]))[0]
    generic_count = len(list(takewhile(_GENERIC_NAME.fullmatch, reversed(path.parts))))
    if not isinstance(scan["image"], Series) or not 0 < generic_count < len(path.parents) - 1:
        return 0
    counts = count_suffixes(path.parents[generic_count], generic_count + 1)
    return sum(counts[path.parts[-length:]] > 1 for length in range(1, generic_count + 1))


def _list_candidates(path: Path, parent_count: int = 0) -> list[str]:
    """List names with at least `parent_count` parents, ending with a hashed, unique one."""
    location, key = split_key(path)
    parents = [get_stem(Path(name)) for name in location.parent.parts[1:]][-_MAX_PARENT_COUNT:]
    starts = range(len(parents) - parent_count, -1, -1)
    names = ["_".join([*parents[start:], get_stem(location)]) for start in starts]
    names = [*names, f"{get_stem(location)}_{key}"] if key else names
    digest = hashlib.sha256(bytes(path)).hexdigest()[:8]
    hashed_name = f"{get_stem(location)[: _MAX_NAME_BYTES // 5]}_{digest}"
    # A hidden directory would be missing from the tables.
    visible_names = [name.lstrip(".") for name in (*names, hashed_name)]
    return [name for name in visible_names if 0 < len(os.fsencode(name)) <= _MAX_NAME_BYTES]


def _list_free_names(
    scan: DataDict, output_directory: Path, unfinished_sources: Mapping[str, str], parent_count: int
) -> list[str]:
    """`unfinished_sources` maps previously failed and skipped scans' names to their sources."""
    stored_path = Path(scan["source"])
    # Report format 1 derived the name from the unredacted path.
    for name in dict.fromkeys(
        [*_list_candidates(stored_path), *_list_candidates(Path(scan["image"]))]
    ):
        report = layout.read_report(output_directory / name)
        if report and is_report_of(report, scan["image"]):
            return [name]
    study_sources = {scan["source"], str(split_key(stored_path)[0]), *scan["study_sources"]}
    names = _list_candidates(stored_path, parent_count)
    free_names = []
    for name in names:
        directory = output_directory / name
        files = (layout.REPORT_FILE, layout.PREVIEW_FILE, layout.get_mask_filename(name))
        is_taken = directory.is_file() or any((directory / file).exists() for file in files)
        if not is_taken and unfinished_sources.get(name) == scan["source"]:
            return [name]
        is_taken |= unfinished_sources.get(name, scan["source"]) not in study_sources
        if name == names[-1] or not (is_taken or name.lower() in _RESERVED_NAMES):
            free_names.append(name)
    return free_names

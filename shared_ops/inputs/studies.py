"""Find studies: a non-contrast and a contrast scan of one patient."""

import re
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from shared_ops.inputs.series_pairing import find_series_pairs
from shared_ops.inputs.series_selection import PhaseEstimator
from shared_ops.io.files import find_image_files, get_stem, is_image_name, is_zip
from shared_ops.io.path_lists import Row, read_list, resolve_listed_path
from shared_ops.io.pseudonyms import resolve_path
from shared_ops.utils.errors import UsageError
from shared_ops.utils.types import PHASES, Case


def is_paired(case: Mapping[str, Any]) -> bool:
    """Return whether `case` has a scan of each phase."""
    return all(phase in case for phase in PHASES)


@dataclass
class DiscoveredStudies:
    """The `cases`, each with a `name` and a path per phase; the cause per unusable study."""

    cases: list[Case] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)


def find_studies(
    inputs: Sequence[Path], phase_estimator: PhaseEstimator | None = None
) -> DiscoveredStudies:
    """Find the studies in `inputs`: directories of studies or of one study, zips, and CSV lists.

    Args:
        phase_estimator: if set, DICOM series are paired by their contrast phase, not their name.

    Raises:
        UsageError: an input does not exist, is a single scan, or is an unreadable list.
    """
    studies = DiscoveredStudies()
    entries = list[Path | Case]()
    for path in inputs:
        if path.is_dir() or is_zip(path):
            entries += _discover_studies(path.resolve(), phase_estimator, studies.failures)
        elif path.is_file() and is_image_name(path.name):
            raise UsageError(
                f"{path}: is one scan, but a study has two. Give a directory with a subdirectory "
                "per study, each holding noncontrast.nii.gz and contrast.nii.gz; a DICOM export; "
                "or a CSV list with the columns noncontrast and contrast"
            )
        elif path.is_file():
            entries += _read_study_list(path, phase_estimator, studies.failures)
        else:
            raise UsageError(f"{path}: no such file or directory")
    entries = list({str(entry): entry for entry in entries}.values())
    names = _make_unique_names(entries)
    for name, entry in zip(names, entries, strict=True):
        try:
            case = _find_phase_scans(entry) if isinstance(entry, Path) else entry
            studies.cases.append(case | {"name": name})
        except UsageError as error:
            studies.failures[name] = str(error)
    return studies


def report_failure(name: str, cause: str) -> None:
    tqdm.write(f"error: {name} is not used: {cause}", file=sys.stderr)


def get_study_name(case: Mapping[str, str]) -> str:
    """Return `name`, or the non-contrast scan's stem; for a phase name, its directory's name."""
    path = Path(case["noncontrast"])
    return case.get("name") or (path.parent.name if _parse_phase(path) else get_stem(path))


def _make_unique_names(entries: Sequence[Path | Case]) -> list[str]:
    """Disambiguate equal names with the parent directory as a prefix, then with a number."""
    names = [entry.name if isinstance(entry, Path) else get_study_name(entry) for entry in entries]
    paths = [entry if isinstance(entry, Path) else Path(entry["noncontrast"]) for entry in entries]
    name_counts = Counter(names)
    names = [
        f"{path.parent.name}_{name}" if name_counts[name] > 1 else name
        for name, path in zip(names, paths, strict=True)
    ]
    name_counts = Counter(names)
    return [
        f"{name}_{n}" if name_counts[name] > 1 else name for n, name in enumerate(names, start=1)
    ]


def _normalize_text(text: str) -> str:
    return re.sub(r"^non[-_ ]", "non", text.strip().lower())


def _parse_phase(path: Path) -> str | None:
    return next((phase for phase in PHASES if _normalize_text(path.name).startswith(phase)), None)


def _list_phase_scans(directory: Path) -> list[Path]:
    return [path for path in sorted(directory.iterdir()) if _parse_phase(path) and _is_scan(path)]


def _is_scan(path: Path) -> bool:
    """A directory without image files is assumed to be a DICOM series."""
    return not find_image_files(path) if path.is_dir() else is_image_name(path.name) or is_zip(path)


def _discover_studies(
    root: Path, phase_estimator: PhaseEstimator | None, failures: dict[str, str]
) -> list[Path | Case]:
    """Pair scans by their DICOM headers or, where these give no pair, by their file names."""
    pairs, unpaired = find_series_pairs(root, phase_estimator) if phase_estimator else ([], {})
    paired_directories = {parent for case in pairs for parent in Path(case["contrast"]).parents}
    candidates = _find_study_directories(root) if root.is_dir() else []
    directories = [path for path in candidates if path not in paired_directories]
    for path, cause in unpaired.items():
        is_covered = not set(directories).isdisjoint([path, *path.parents])
        if not is_covered and not (directories and path == root):
            failures[str(path)] = cause
    return [*pairs, *directories]


def _find_study_directories(directory: Path) -> list[Path]:
    """Include directories with unusable scans, so that each is reported as a failure."""
    subdirectories = [
        path
        for path in sorted(directory.glob("[!.]*/"))
        if any(map(_parse_phase, path.iterdir())) or find_image_files(path)
    ]
    is_single_study = not any(map(_list_phase_scans, subdirectories)) and _list_phase_scans(
        directory
    )
    return [directory] if is_single_study else subdirectories


def _find_phase_scans(directory: Path) -> Case:
    scans = _list_phase_scans(directory)
    case = {}
    for phase in PHASES:
        prefix_matches = [path for path in scans if _parse_phase(path) == phase]
        # contrast.nii.gz takes precedence over contrast_labels.nii.gz.
        exact_matches = [
            path for path in prefix_matches if _normalize_text(get_stem(path)) == phase
        ]
        candidates = exact_matches or prefix_matches
        if not candidates:
            raise UsageError(f"{directory}: has no {phase}* scan")
        if len(candidates) > 1:
            names = " and ".join(path.name for path in candidates)
            raise UsageError(f"{directory}: {names} could each be the {phase} scan; use a list")
        case[phase] = str(candidates[0].resolve())
    return case


def _is_header(row: Row) -> bool:
    columns = set(map(_normalize_text, row))
    return columns >= set(PHASES) or not columns.isdisjoint({"study", "folder", "path"})


def _read_study_list(
    path: Path, phase_estimator: PhaseEstimator | None, failures: dict[str, str]
) -> list[Path | Case]:
    """A row has a study's directory or its two scans; without a header, non-contrast first."""
    header, rows = read_list(path, _is_header)
    columns = list(map(_normalize_text, header or PHASES))
    entries: list[Path | Case] = []
    for row in rows:
        cells = {column: cell for column, cell in zip(columns, row, strict=False) if cell}
        if is_paired(cells) and not any(row[len(columns) :]):
            paths = {
                phase: resolve_path(resolve_listed_path(cells[phase], path)) for phase in PHASES
            }
            scans = {phase: str(paths[phase].resolve()) for phase in PHASES}
            patient = {"patient": cells["patient"]} if "patient" in cells else {}
            entries.append(scans | patient | {"name": cells.get("study", "")})
        elif not any(row[1:]) and resolve_listed_path(row[0], path).is_dir():
            directory = resolve_listed_path(row[0], path)
            entries += _discover_studies(directory, phase_estimator, failures) or [directory]
        else:
            failures[", ".join(row)] = f"{path}: neither a study's directory nor its two scans"
    return entries

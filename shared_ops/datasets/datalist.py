"""Decathlon-style datalists of labelled cases and of unlabelled studies."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from shared_ops.datasets.nnunet import find_nnunet_cases, parse_label_pairs, resolve_image_path
from shared_ops.datasets.splitting import (
    VALIDATION_INTERVAL,
    partition_cases,
    select_held_out_subjects,
)
from shared_ops.inputs.studies import find_studies, get_study_name, is_paired, report_failure
from shared_ops.inputs.subjects import parse_subject_id
from shared_ops.io.reader import get_patient_hash
from shared_ops.utils.errors import UsageError
from shared_ops.utils.files import read_json
from shared_ops.utils.types import PHASES, Case

NO_DATA_MESSAGE = "no data: pass --dataset_dir, a directory with split.json or dataset.json"
SUBJECT_OVERLAP_REMEDY = 'if they are different subjects, set "subject" in the entries'
_DATALIST_NAMES = ("split.json", "dataset.json")


def read_datalist(
    dataset_dir: str | None,
    datalist: str | None,
    section: str,
    labels: Sequence[str] = (),
    may_be_empty: bool = False,
    label_ids: Sequence[int] | None = None,
) -> list[Case]:
    """Return the cases of `section`, with absolute paths.

    A case has an `image` and a `label`, or a `noncontrast` and a `contrast` scan; other files of
    a study are dropped. A partial label lists the `structures` that it covers.
    A directory of studies needs no datalist.
    Without a `validation` list, every fifth subject is held out for it.

    Args:
        dataset_dir: the directory that relative paths start from.
        datalist: the JSON file; by default `split.json` or `dataset.json` in `dataset_dir`.
        labels, label_ids: the bundle's; the datalist may not map one of these names to another id.

    Raises:
        UsageError: the datalist is missing or invalid, or `section` is empty.
    """
    lists, path = _read_lists_or_studies(dataset_dir, datalist)
    _check_label_names(
        lists.get("labels"), dict(zip(label_ids or count(1), labels, strict=False)), path
    )
    cases = split_cases(lists, Path(str(dataset_dir)), path, section)[section]
    if not cases and not may_be_empty:
        raise UsageError(f'{path}: the "{section}" list is empty')
    for case in cases if labels else ():
        _check_structures(case, labels, path)
    return cases


def _check_structures(case: Case, labels: Sequence[str], datalist: Path) -> None:
    structures = case.get("structures", list(labels))
    if (
        not isinstance(structures, list)
        or not structures
        or any(n not in labels for n in structures)
    ):
        raise UsageError(
            f'{datalist}: "structures" of {case["label"]} is {structures!r}, but must be a list '
            f"of names among {list(labels)}"
        )


def split_cases(
    lists: dict[str, Any], directory: Path, path: Path, *extra_sections: str
) -> dict[str, list[Case]]:
    """Return the cases of `training`, `validation` and `extra_sections` of the datalist at `path`.

    Raises:
        UsageError: an entry is malformed, or a subject or scan is in training and validation.
    """
    names = ("training", "validation", *extra_sections)
    sections = {name: resolve_cases(lists.get(name, []), directory, path) for name in names}
    subjects = get_subject_ids(lists.get("training", []), sections["training"], directory)
    if "validation" in lists:
        validation_subjects = get_subject_ids(
            lists["validation"], sections["validation"], directory
        )
        for case, subject in zip(sections["validation"], validation_subjects, strict=True):
            if subject in subjects:
                raise UsageError(
                    f"{path}: the subject of {_get_scan_paths(case)[0]} is in both training and "
                    f"validation; {SUBJECT_OVERLAP_REMEDY}"
                )
    elif len(set(subjects)) > 1:
        held_out = select_held_out_subjects(subjects, VALIDATION_INTERVAL)
        sections["training"], sections["validation"] = partition_cases(
            sections["training"], subjects, held_out
        )
    check_no_duplicate_scans(sections["training"], sections["validation"], path)
    return sections


def get_subject_ids(entries: Sequence[Case], cases: Sequence[Case], directory: Path) -> list[str]:
    """Return each entry's `subject`, or else its DICOM patient, or else the id in its path."""
    scans = [Path(_get_scan_paths(case)[0]) for case in cases]
    root = directory.resolve()
    return [
        str(entry.get("subject") or get_patient_hash(scan))
        or parse_subject_id(Path(os.path.relpath(scan, root)))
        for entry, scan in zip(entries, scans, strict=True)
    ]


def map_scans_to_subjects(dataset_dir: str | Path) -> dict[str, str]:
    """Return the subject id of each training and validation scan in `dataset_dir`, by path."""
    lists, path = _read_lists_or_studies(str(dataset_dir), None)
    entries = lists.get("training", []) + lists.get("validation", [])
    directory = Path(dataset_dir)
    cases = resolve_cases(entries, directory, path)
    scans = (_get_scan_paths(case)[0] for case in cases)
    return dict(zip(scans, get_subject_ids(entries, cases, directory), strict=True))


def check_no_duplicate_scans(
    training: Sequence[Case], validation: Sequence[Case], datalist: Path
) -> None:
    """Raise `UsageError` if a `validation` scan equals a `training` scan by path or content."""

    def get_size(scan: str) -> int | str:
        return Path(scan).stat().st_size if Path(scan).is_file() else scan

    by_size = defaultdict(list)
    for scan in (scan for case in training for scan in _get_scan_paths(case)):
        by_size[get_size(scan)].append(scan)
    for scan in (scan for case in validation for scan in _get_scan_paths(case)):
        for other in by_size[get_size(scan)]:
            if scan == other or filecmp.cmp(scan, other, shallow=False):
                copy_note = "" if scan == other else f", as {other}"
                raise UsageError(
                    f"{datalist}: {scan} is in both training and validation{copy_note}"
                )


def require_all_labels(labels: Sequence[str], present_ids: Collection[int]) -> None:
    """Raise `UsageError` unless `present_ids` has the id of each of `labels`, counted from 1."""
    if missing := [name for label_id, name in enumerate(labels, 1) if label_id not in present_ids]:
        raise UsageError(
            f"no training case shows {', '.join(missing)}; label it, or remove it from the labels"
        )


def select_trainer_id(
    dataset_dir: str | None, datalist: str | None, labelled: str, paired: str
) -> str:
    """Return `paired` if the training list holds a study, and otherwise `labelled`."""
    lists, path = _read_lists_or_studies(dataset_dir, datalist, report_failures=True)
    cases = resolve_cases(lists.get("training", []), Path(str(dataset_dir)), path)
    return paired if any(map(is_paired, cases)) else labelled


def _get_scan_paths(case: Case) -> list[str]:
    return [case[key] for key in (PHASES if is_paired(case) else ["image"])]


def find_datalist(dataset_dir: str | Path | None, datalist: str | None = None) -> Path | None:
    """Return `datalist`, or else split.json or dataset.json in `dataset_dir`, or else None."""
    if not dataset_dir:
        raise UsageError(NO_DATA_MESSAGE)
    default_paths = (Path(str(dataset_dir), name) for name in _DATALIST_NAMES)
    return Path(str(datalist)) if datalist else next(filter(Path.is_file, default_paths), None)


def read_lists(path: Path) -> dict[str, Any]:
    """Read a datalist. Without lists, the cases in nnU-Net's directories form `training`."""
    lists = read_json(path)
    if not isinstance(lists, dict):
        raise UsageError(f'{path}: expected an object with a "training" list')
    has_lists = lists.keys() & {"training", "validation", "adaptation"}
    if not has_lists and (cases := find_nnunet_cases(path.parent)):
        return lists | {"training": cases}
    return lists


def resolve_entry_path(directory: Path, entry: str) -> str:
    """Return the absolute path of a datalist's `entry`, which may have Windows separators."""
    return str(resolve_image_path(directory / entry.replace("\\", "/")).resolve())


def _read_lists_or_studies(
    dataset_dir: str | None, datalist: str | None, report_failures: bool = False
) -> tuple[dict[str, Any], Path]:
    path = find_datalist(dataset_dir, datalist)
    directory = Path(str(dataset_dir))
    if path is None:
        studies = find_studies([directory])
        if not studies.cases:
            raise UsageError(
                f"{directory}: has no {' or '.join(_DATALIST_NAMES)} and no studies; "
                "name a list with --datalist"
            )
        if report_failures:
            for name, cause in studies.failures.items():
                report_failure(name, cause)
        return {"training": studies.cases}, directory
    return read_lists(path), path


def _check_label_names(datalist_labels: Any, labels: dict[int, str], datalist: Path) -> None:
    bundle_ids = {name.lower(): str(label_id) for label_id, name in labels.items()}
    for label_id, name in (
        parse_label_pairs(datalist_labels) if isinstance(datalist_labels, dict) else ()
    ):
        if (expected := bundle_ids.get(name, label_id)) != label_id:
            raise UsageError(
                f"{datalist}: {name} has id {label_id}, but {expected} in the bundle; set --labels"
            )


def resolve_cases(entries: Any, directory: Path, datalist: Path) -> list[Case]:
    """Return `entries` with paths resolved against `directory`; raise `UsageError` if invalid."""
    if not isinstance(entries, list):
        raise UsageError(f"{datalist}: {entries!r} must be a list of cases")
    cases = []
    for entry in entries:
        keys = PHASES if isinstance(entry, dict) and is_paired(entry) else ("image", "label")
        if not isinstance(entry, dict) or not all(isinstance(entry.get(key), str) for key in keys):
            raise UsageError(
                f'{datalist}: {entry!r} needs an "image" and a "label" path, '
                'or a "noncontrast" and a "contrast" one'
            )
        case: Case = {key: resolve_entry_path(directory, entry[key]) for key in keys}
        if is_paired(case):
            case["name"] = get_study_name(entry | case)
        elif "structures" in entry:
            case["structures"] = entry["structures"]
        cases.append(case)
    return cases


def find_pairs(pairs_dir: str | None) -> list[Case]:
    """Return the complete studies under `pairs_dir`; raise `UsageError` if it has none."""
    if not pairs_dir:
        return []
    pairs = find_studies([Path(str(pairs_dir))]).cases
    if not pairs:
        raise UsageError(f"{pairs_dir}: no subdirectory has noncontrast.nii.gz and contrast.nii.gz")
    return pairs

"""The labelled scans of an experiment, and their folds by subject."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from shared_ops.datasets.datalist import (
    SUBJECT_OVERLAP_REMEDY,
    check_no_duplicate_scans,
    find_datalist,
    get_subject_ids,
    read_lists,
    resolve_cases,
    resolve_entry_path,
)
from shared_ops.datasets.labelled_dataset import read_label_names
from shared_ops.datasets.splitting import (
    VALIDATION_INTERVAL,
    partition_cases,
    select_held_out_subjects,
)
from shared_ops.utils.errors import UsageError
from shared_ops.utils.types import PHASES, Case

_FILE_KEYS = ("image", "label", *PHASES, "noncontrast_label")


def list_case_files(cases: Iterable[Case]) -> list[str]:
    return [case[key] for case in cases for key in _FILE_KEYS if key in case]


def select_keys(cases: Iterable[Case], *keys: str) -> list[Case]:
    """Return only these `keys` of each case, so that a stage cannot read its other files."""
    return [{key: case[key] for key in keys} for case in cases]


class Datalist:
    """The `split.json` or `dataset.json` of `directory`."""

    def __init__(self, directory: Path) -> None:
        if not (path := find_datalist(directory)):
            raise UsageError(f"{directory}: has no split.json or dataset.json")
        self.folder = directory
        self.path = path
        self.lists = read_lists(path)

    @property
    def names(self) -> dict[int, str]:
        return read_label_names(self.folder, self.path)

    def get_test_cases(self) -> list[Case]:
        """Return the `test` cases of an external cohort, or else all of its cases."""
        cases = self.get_cases("test") or self.get_cases("training") + self.get_cases("validation")
        if not cases:
            raise UsageError(f'{self.path}: has no "test" list of labelled scans')
        return cases

    def get_cases(self, section: str) -> list[Case]:
        """Return the labelled cases of `section`, each with its `subject` and absolute paths."""
        entries = self.lists.get(section, [])
        # The Decathlon's test scans have no labels.
        if section == "test" and not any(isinstance(e, dict) and "label" in e for e in entries):
            return []
        subjects = get_subject_ids(
            entries, resolve_cases(entries, self.folder, self.path), self.folder
        )
        return [self._resolve_case(*pair) for pair in zip(entries, subjects, strict=True)]

    def _resolve_case(self, entry: Case, subject: str) -> Case:
        paths = {key: entry[key] for key in _FILE_KEYS if key in entry}
        if not {"image", "label"} <= paths.keys() or {*map(type, paths.values())} != {str}:
            raise UsageError(f'{self.path}: {entry!r} needs an "image" and a "label" path')
        if "noncontrast_label" in paths and "noncontrast" not in paths:
            raise UsageError(f'{self.path}: {entry!r} has a "noncontrast_label", but no such scan')
        case = {key: resolve_entry_path(self.folder, path) for key, path in paths.items()}
        for file in case.values():
            if not Path(file).exists():
                raise UsageError(f"{self.path}: {file} does not exist")
        return case | {"subject": subject}


@dataclass(frozen=True)
class Split:
    """Fold `number`, from 1. The datalist's `test` cases are the same in every fold."""

    datalist: Datalist
    number: int
    training: list[Case]
    held_out: list[Case]
    test: list[Case]


def split_into_folds(datalist: Datalist, folds: int) -> list[Split]:
    """Cross-validate over the training and validation subjects; one fold keeps the listed split.

    Raises:
        UsageError: there are too few subjects, or a subject or scan is trained and scored on.
    """
    training, validation, test = map(datalist.get_cases, ("training", "validation", "test"))
    cases = training + validation
    subjects = [case["subject"] for case in cases]
    if (subject_count := len(set(subjects))) < max(folds, 2):
        raise UsageError(f"{datalist.path}: {subject_count} subjects are too few for folds={folds}")
    interval = folds if folds > 1 else VALIDATION_INTERVAL
    splits = []
    for index in range(folds):
        if folds > 1 or not validation:
            held_out = select_held_out_subjects(subjects, interval, offset=index, seed=0)
            training, validation = partition_cases(cases, subjects, held_out)
        check_disjoint(training, validation + test, datalist.path)
        splits.append(Split(datalist, index + 1, training, validation, test))
    return splits


def check_disjoint(
    training: Sequence[Case], scored: Sequence[Case], origin: Path, by_subject: bool = True
) -> None:
    """Raise `UsageError` if `training` and `scored` share a scan or, with `by_subject`, a subject.

    Subject ids are unique only within a cohort, so disable `by_subject` between two cohorts.
    """
    training_subjects = {case["subject"] for case in training if by_subject}
    for case in scored:
        if case["subject"] in training_subjects:
            raise UsageError(
                f"{origin}: the subject of {case['image']} would be both trained and scored on; "
                + SUBJECT_OVERLAP_REMEDY
            )
    check_no_duplicate_scans(_list_scans(training), _list_scans(scored), origin)


def _list_scans(cases: Sequence[Case]) -> list[Case]:
    return [{"image": case[key]} for case in cases for key in ("image", *PHASES) if key in case]

"""The CT evaluation cohorts, and the organs that each one labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from shared_ops.bundling import Bundle
from shared_ops.bundling.shipped import ABDOMEN
from shared_ops.datasets.datalist import find_datalist, find_pairs
from shared_ops.experiments.contrastmix.training import SIMULATED
from shared_ops.experiments.folds import Datalist, Split, check_disjoint, select_keys
from shared_ops.images.label_ids import remap_labels
from shared_ops.inputs.studies import is_paired
from shared_ops.io.checks import find_present_ids, read_scan
from shared_ops.io.volume import Volume
from shared_ops.transforms import ReadScand
from shared_ops.utils.errors import UsageError
from shared_ops.utils.types import PHASES, Case

ORGANS = Bundle(ABDOMEN).names


@dataclass(frozen=True)
class Cohort:
    """Labelled `cases` of one `phase`, or unlabelled studies.

    Args:
        organs: the labelled organs, by their id in `ORGANS`.
        new_ids: maps each id in the label files to its id in `ORGANS`.
    """

    cases: list[Case]
    phase: str
    organs: dict[int, str]
    new_ids: dict[int, int]

    def read_case(self, case: Case) -> tuple[Volume, np.ndarray]:
        """Return the scan and its ground truth, with the ids of `ORGANS`."""
        names = [ORGANS[label_id] for label_id in self.new_ids.values()]
        sample = ReadScand("CT", names, label_ids=list(self.new_ids))(dict(case))
        ids = dict(enumerate(self.new_ids.values(), start=1))
        return sample["scan"], remap_labels(sample["truth"].array, ids)


def build_checked_cohort(cases: list[Case], phase: str, datalist: Datalist | None = None) -> Cohort:
    """Build a cohort and read every file, so that an invalid one fails before any training.

    Args:
        datalist: of an external cohort, whose label ids may differ from those of `ORGANS`.

    Raises:
        UsageError: a label name is not in `ORGANS`, or the only label has no name.
    """
    names = datalist.names if datalist else {}
    ids_by_name = {name: label_id for label_id, name in ORGANS.items()}
    if datalist and (unknown := sorted(set(names.values()) - set(ids_by_name))):
        raise UsageError(
            f"{datalist.folder}: labels {', '.join(unknown)}, but the valid organ names are "
            f"{', '.join(ids_by_name)}"
        )
    new_ids = {label_id: ids_by_name[name] for label_id, name in (names or ORGANS).items()}
    cohort = Cohort(cases, phase, {}, new_ids)
    present_ids = set[int]()
    for case in cases:
        if is_paired(case):
            read_phases(case)
        else:
            present_ids |= find_present_ids(cohort.read_case(case)[1])
    if datalist and not names and present_ids == {1}:
        raise UsageError(
            f'{datalist.path}: its labels have only the id 1; name that organ, as in "labels": '
            '{"1": "aorta"}'
        )
    return replace(cohort, organs={label_id: ORGANS[label_id] for label_id in sorted(present_ids)})


def read_phases(study: Case) -> list[Volume]:
    return [read_scan(study[phase], "CT") for phase in PHASES]


def get_noncontrast_case(case: Case) -> Case:
    """Return the non-contrast scan with its labels, or the pair of scans if it has none."""
    subject = {"subject": case["subject"]}
    if "noncontrast_label" in case:
        return subject | {"image": case["noncontrast"], "label": case["noncontrast_label"]}
    if "noncontrast" in case:
        return subject | {"noncontrast": case["noncontrast"], "contrast": case["image"]}
    return case


def build_held_out_cohorts(cases: Sequence[Case]) -> dict[str, Cohort]:
    """Group `cases` into the contrast, real, simulated and unlabelled non-contrast cohorts."""
    groups: dict[str, list[Case]] = {}
    for case in cases:
        entry = get_noncontrast_case(case)
        name = "unlabelled pairs" if is_paired(entry) else "non-contrast"
        groups.setdefault("simulated non-contrast" if SIMULATED in case else name, []).append(entry)
    cohorts = {name: build_checked_cohort(group, "noncontrast") for name, group in groups.items()}
    contrast_cases = select_keys(cases, "image", "label", "subject")
    return cohorts | {"contrast": build_checked_cohort(contrast_cases, "contrast")}


def build_test_cohort(cases: Sequence[Case], datalist: Datalist) -> Cohort:
    cohort = build_checked_cohort(list(map(get_noncontrast_case, cases)), "noncontrast")
    if list(cohort.organs) == [1]:
        raise UsageError(
            f'{datalist.path}: its "test" labels have only the id 1, the spleen\'s; pass a cohort '
            "with other label ids as --external"
        )
    return cohort


def read_external_cohort(directory: Path, splits: Sequence[Split]) -> Cohort:
    """Read labelled non-contrast scans, or unlabelled studies if `directory` has no datalist."""
    datalist = Datalist(directory) if find_datalist(directory) else None
    if datalist:
        cases = list(map(get_noncontrast_case, datalist.get_test_cases()))
    else:
        cases = [study | {"subject": study["name"]} for study in find_pairs(str(directory))]
    for split in splits:
        check_disjoint(split.training, cases, directory, by_subject=False)
    return build_checked_cohort(cases, "noncontrast", datalist)

"""Split the data of an adaptation so that no patient is both trained and evaluated on."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from scipy.cluster.hierarchy import DisjointSet

from shared_ops.datasets.splitting import partition_cases, select_held_out_subjects
from shared_ops.inputs.subjects import parse_subject_id
from shared_ops.io.reader import get_patient_hash
from shared_ops.utils.errors import UsageError
from shared_ops.utils.files import compute_file_hash
from shared_ops.utils.types import PHASES, Case

_MIN_HELD_OUT_INTERVAL = 4
_MAX_HELD_OUT_PATIENTS = 10
_BIDS_SUBJECT = re.compile(r"(?<![a-zA-Z0-9])sub-[a-zA-Z0-9]+")


def _get_patient_keys(case: Case) -> set[tuple[str, str]]:
    """A list's `patient` column overrides the DICOM headers, and these override the names."""
    if patient := case.get("patient"):
        return {("listed", patient)}
    if patients := {get_patient_hash(case[phase]) for phase in PHASES} - {""}:
        return {("header", patient) for patient in patients}
    bids_subjects = _BIDS_SUBJECT.findall(case["noncontrast"])[-1:]
    subjects = {*bids_subjects, parse_subject_id(Path(f"{case['name']}.nii"))} - {""}
    return {("name", subject) for subject in subjects}


def group_by_patient(cases: Sequence[Case]) -> list[list[str]]:
    """Return the study names of each patient. A shared or copied scan implies one patient."""
    paths = {case[phase] for case in cases for phase in PHASES}
    sizes = {path: Path(path).stat().st_size for path in paths if Path(path).is_file()}
    size_counts = Counter(sizes.values())
    hashes = {
        path: compute_file_hash(path) for path, size in sizes.items() if size_counts[size] > 1
    }
    components = DisjointSet(case["name"] for case in cases)
    first_names: dict[tuple[str, str], str] = {}
    for case in cases:
        scan_keys = {("scan", hashes.get(case[phase]) or case[phase]) for phase in PHASES}
        for key in _get_patient_keys(case) | scan_keys:
            components.merge(first_names.setdefault(key, case["name"]), case["name"])
    groups = defaultdict(list)
    for case in cases:
        groups[components[case["name"]]].append(case["name"])
    return list(groups.values())


def split_by_patient(
    cases: Sequence[Case], held_out_names: Sequence[str]
) -> tuple[list[Case], list[Case]]:
    """Return the training and the held-out studies.

    Args:
        held_out_names: studies whose patients are held out; by default every fourth patient, and
            at most ten.

    Raises:
        UsageError: a name is unknown, or one side would be empty.
    """
    names = [case["name"] for case in cases]
    if len(cases) < 2:
        raise UsageError(
            f"usable studies: {len(cases)}, but training and evaluation each require one; a study "
            "is a directory with noncontrast* and contrast* scans, or DICOM with both phases"
        )
    if unknown := sorted(set(held_out_names) - set(names)):
        raise UsageError(f"no study is named {', '.join(unknown)}; a valid name is {names[0]}")
    groups = group_by_patient(cases)
    if len(groups) < 2:
        raise UsageError(
            f"all {len(cases)} studies are of one patient by their headers, names or scans, but "
            "evaluation requires a second patient. If an anonymiser gave all patients one id, add "
            "a column `patient` to the list that --dry-run writes, and pass that list"
        )
    # The name of a patient's first study serves as the patient id.
    patient_by_name = {name: group[0] for group in groups for name in group}
    patients = [patient_by_name[name] for name in names]
    interval = max(_MIN_HELD_OUT_INTERVAL, len(groups) // _MAX_HELD_OUT_PATIENTS)
    held_out = {patient_by_name[name] for name in held_out_names} or select_held_out_subjects(
        patients, interval, max_count=_MAX_HELD_OUT_PATIENTS
    )
    if len(held_out) == len(groups):
        raise UsageError("--leave-out holds out every patient, so no training study remains")
    return partition_cases(cases, patients, held_out)


def remove_subject_overlap(
    target_crops: Sequence[Case], source_cases: Sequence[Case]
) -> tuple[list[Case], list[Case]]:
    """Return the `target_crops` for training and the `source_cases` for evaluation.

    A subject in both is removed from training, or from evaluation if its site has no other crop.

    Raises:
        UsageError: no evaluation case remains.
    """

    def get_keys(case: Case) -> set[str]:
        return {case["subject"], case.get("scan") or case["image"]}

    source_keys = set().union(*map(get_keys, source_cases))
    usable_sites = {c["domain"] for c in target_crops if source_keys.isdisjoint(get_keys(c))}
    training = [
        crop
        for crop in target_crops
        if source_keys.isdisjoint(get_keys(crop)) or crop["domain"] not in usable_sites
    ]
    training_keys = set().union(*map(get_keys, training))
    held_out = [case for case in source_cases if training_keys.isdisjoint(get_keys(case))]
    if not held_out:
        raise UsageError(
            "the new scans include all validation subjects of the source, so none remains for "
            'evaluation; if they are different subjects, set "subject" in the datalist entries'
        )
    return training, held_out

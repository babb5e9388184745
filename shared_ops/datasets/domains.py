"""Scans of several named domains, for the generator and the classifier."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from shared_ops.bundling.bundle import Bundle
from shared_ops.datasets.datalist import (
    NO_DATA_MESSAGE,
    SUBJECT_OVERLAP_REMEDY,
    find_datalist,
    read_lists,
    resolve_entry_path,
)
from shared_ops.datasets.splitting import partition_cases, select_held_out_subjects
from shared_ops.inputs.discovery import Inputs, convert_to_paths
from shared_ops.inputs.series_selection import SeriesSelector
from shared_ops.inputs.subjects import parse_subject_id
from shared_ops.io.dicom.series import Series
from shared_ops.io.reader import get_patient_hash
from shared_ops.utils.errors import UsageError
from shared_ops.utils.types import Case

ORIGINAL = "original"


def _complete_entry(entry: Any, datalist_path: Path) -> Case:
    """Return a datalist's `entry` with its `domain` and `subject`."""
    entry = {"image": entry} if isinstance(entry, str) else entry
    if not isinstance(entry, dict) or not isinstance(entry.get("image"), str):
        raise UsageError(f'{datalist_path}: {entry!r} needs an "image" path')
    domain = str(entry.get("domain", ORIGINAL))
    path = Path(entry["image"].replace("\\", "/"))
    # Equal names in two domain directories count as one subject, which prevents data leakage.
    relative_path = path.relative_to(domain) if path.parts[:1] == (domain,) else path
    return entry | {
        "domain": domain,
        "subject": str(entry.get("subject") or parse_subject_id(relative_path)),
    }


def list_cohort(inputs: Inputs) -> dict[Path, str]:
    """Return the subject id of each scan in `inputs`: files, or directories with optional datalist.

    Of a datalist, only the images of `adaptation`, or else of `training`, are listed.

    Raises:
        UsageError: a datalist has neither list, or a malformed entry.
    """
    subjects: dict[Path, str] = {}
    for input_path in convert_to_paths(inputs):
        if datalist := find_datalist(input_path):
            lists = read_lists(datalist)
            raw_entries = lists.get("adaptation") or lists.get("training")
            if not isinstance(raw_entries, list):
                raise UsageError(f'{datalist}: has no "adaptation" or "training" list of scans')
            entries = (_complete_entry(entry, datalist) for entry in raw_entries)
            subjects |= {
                Path(resolve_entry_path(input_path, e["image"])): e["subject"] for e in entries
            }
            continue
        for source in _list_scans(input_path):
            path = Path(source)
            is_inside = input_path.resolve() in path.parents
            relative_path = path.relative_to(input_path.resolve()) if is_inside else path
            subjects[path] = get_patient_hash(source) or parse_subject_id(relative_path)
    return subjects


def _list_scans(input_path: Path) -> list[Path | Series]:
    """Include unusable scans, so that each is reported as a failure."""
    return [
        choice.source
        for choice in SeriesSelector("MR")(input_path)
        if choice.used or choice.refused
    ]


class DomainCohorts:
    """The `names` of the domains, with the source first, and the cases of each section.

    The domains are the `domain` fields of a datalist's entries, or else the subdirectories of
    `dataset_dir`. With only one domain, each of `distortions` derives another from it.

    Args:
        source_domain: by default the first.
        hold_out_every: without a `validation` list, every n-th subject is held out.

    Raises:
        UsageError: `source_domain` is unknown, or there are fewer than two domains.
    """

    def __init__(
        self,
        dataset_dir: str | None,
        datalist: str | None,
        source_domain: str | None,
        distortions: Iterable[str],
        hold_out_every: int,
    ) -> None:
        self.names: list[str] = []
        self.identities: dict[str, int] = {}
        # MONAI builds a network from train.json without any data.
        if not dataset_dir:
            return
        path = find_datalist(dataset_dir, datalist)
        self.directory = Path(str(dataset_dir))
        self.location = path or self.directory
        self._lists = read_lists(path) if path else {"training": self._read_directory_entries()}
        training = self._read_entries("training")
        if "validation" not in self._lists:
            subjects = [entry["subject"] for entry in training]
            domains = [entry["domain"] for entry in training]
            held_out = select_held_out_subjects(
                subjects, hold_out_every, offset=1, seed=0, domains=domains
            )
            training, validation = partition_cases(training, subjects, held_out)
            self._lists |= {"training": training, "validation": validation}
        names = list(dict.fromkeys(entry["domain"] for entry in training))
        self.distortions = list(distortions) if len(names) == 1 else []
        source = names[0] if source_domain is None else str(source_domain)
        if source not in names:
            raise UsageError(f"{self.location}: has no domain {source}, only {', '.join(names)}")
        self.names = list(dict.fromkeys([source, *names, *self.distortions]))
        if len(self.names) < 2:
            raise UsageError(f"{self.location}: holds one domain, but two or more are needed")
        subjects = sorted({entry["subject"] for entry in training})
        self.identities = {subject: index for index, subject in enumerate(subjects)}

    def _read_directory_entries(self) -> list[Case]:
        entries = []
        directory = self.directory.resolve()
        for source in _list_scans(directory):
            if (file := Path(os.path.relpath(source, directory))).name:
                domain = file.parts[0] if file.parent.name else ORIGINAL
                entry = {"image": str(file), "domain": domain, "subject": get_patient_hash(source)}
                entries.append(entry)
        return entries

    def _read_entries(self, section: str) -> list[Case]:
        raw_entries = self._lists.get(section)
        if not raw_entries or not isinstance(raw_entries, list):
            raise UsageError(f"{self.location}: has no scans for {section}")
        return [_complete_entry(entry, self.location) for entry in raw_entries]

    def get_cases(self, section: str, labelled: bool = False) -> list[Case]:
        """Return cases with `image`, `subject`, the index of the `domain`, and any `distortion`.

        Training cases have the index of their subject as `identity`. With `labelled`, each case
        keeps its `label` file if it has one.
        """
        if not self.names:
            raise UsageError(NO_DATA_MESSAGE)
        cases = []
        for entry in self._read_entries(section):
            if entry["domain"] not in self.names:
                raise UsageError(
                    f"{self.location}: no training scan is of the domain {entry['domain']}"
                )
            keys = ("image", "label") if labelled and "label" in entry else ("image",)
            case: Case = {key: resolve_entry_path(self.directory, entry[key]) for key in keys}
            case |= {"subject": entry["subject"], "domain": self.names.index(entry["domain"])}
            if section == "training":
                case["identity"] = self.identities[entry["subject"]]
            elif entry["subject"] in self.identities:
                raise UsageError(
                    f"{self.location}: the subject of {entry['image']} is in both training and "
                    f"{section}; {SUBJECT_OVERLAP_REMEDY}"
                )
            cases.append(case)
            cases += [
                case | {"domain": self.names.index(d), "distortion": d} for d in self.distortions
            ]
        return cases


def get_domain_names(cohorts: DomainCohorts, bundle_root: str | Path) -> list[str]:
    """Return the domains of `cohorts` or, without data, those that the bundle was trained on."""
    return cohorts.names or Bundle(bundle_root).config["domains"]

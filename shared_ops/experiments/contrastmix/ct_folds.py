"""The folds of the ContrastMix experiment: simulated pairs and scoring."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
from tqdm import tqdm

from shared_ops.bundling import Bundle
from shared_ops.bundling.shipped import ABDOMEN
from shared_ops.datasets.datalist import require_all_labels
from shared_ops.experiments.contrastmix.cohorts import (
    ORGANS,
    Cohort,
    build_checked_cohort,
    build_held_out_cohorts,
    build_test_cohort,
    get_noncontrast_case,
    read_external_cohort,
    read_phases,
)
from shared_ops.experiments.contrastmix.training import SIMULATED, CtTraining
from shared_ops.experiments.folds import Split, select_keys
from shared_ops.experiments.protocol import Example, Fold, Model, RunOptions, compute_overlap_rows
from shared_ops.experiments.statistics import Row
from shared_ops.inputs.studies import is_paired
from shared_ops.io.cache_keys import get_cache_path
from shared_ops.io.code_hash import hash_all_code
from shared_ops.io.files import get_stem
from shared_ops.io.layout import atomic_directory
from shared_ops.metrics.overlap import compute_volume_agreement
from shared_ops.phantom.pairs import simulate_noncontrast
from shared_ops.transforms import ReadScand
from shared_ops.utils.errors import UsageError
from shared_ops.utils.types import PHASES, Case

# The paper omits the last BTCV organ, the left adrenal gland.
_SCORED_ORGAN_COUNT = 12


@dataclass(frozen=True)
class CtFold:
    training: CtTraining
    cohorts: dict[str, Cohort]

    @property
    def evaluation_cases(self) -> Mapping[str, Sequence[Case]]:
        return {f"{name} {cohort.new_ids}": cohort.cases for name, cohort in self.cohorts.items()}

    def score_model(self, model: Model) -> Iterator[Row]:
        trained_organs = dict(enumerate(self.training.labels[:_SCORED_ORGAN_COUNT], start=1))
        for name, cohort in self.cohorts.items():
            organs = {key: trained_organs[key] for key in cohort.organs if key in trained_organs}
            for case in cohort.cases:
                if is_paired(case):
                    yield from _compute_agreement_rows(name, case, model, trained_organs)
                    continue
                scan, ground_truth = cohort.read_case(case)
                prediction = model.segment(scan, cohort.phase)
                yield from compute_overlap_rows(name, case, scan, prediction, ground_truth, organs)

    def get_notes(self) -> list[str]:
        return self.training.get_notes()

    def get_example(self) -> Example:
        labelled = [cohort for cohort in self.cohorts.values() if cohort.organs]
        cohort = next((cohort for cohort in labelled if cohort.phase == "noncontrast"), labelled[0])
        return Example(
            *cohort.read_case(cohort.cases[0]), cohort.phase, Bundle(ABDOMEN).config["window"]
        )


def _compute_agreement_rows(
    cohort: str, study: Case, model: Model, organs: Mapping[int, str]
) -> Iterator[Row]:
    scans = zip(read_phases(study), PHASES, strict=True)
    first, second = ((model.segment(scan, phase), scan.grid) for scan, phase in scans)
    row_keys = {"cohort": cohort, "subject": study["subject"], "case": study["subject"]}
    for name, value in zip(
        organs.values(), compute_volume_agreement(first, second, len(organs)), strict=True
    ):
        if not np.isnan(value):
            yield row_keys | {"structure": name, "volume_agreement": float(value)}


def _add_noncontrast_scan(case: Case, work_directory: Path) -> Case:
    """Return `case`, with a simulated non-contrast scan and its labels if it has no real one."""
    if "noncontrast" in case:
        return case
    settings = [case["subject"], hash_all_code()]
    sources = [case["image"], case["label"]]
    directory = get_cache_path(work_directory / SIMULATED, sources, settings, "")
    name = get_stem(Path(case["image"]))
    files = {"noncontrast": f"{name}.nii", "noncontrast_label": f"{name}_labels.nii.gz"}
    if not directory.exists():
        sample = ReadScand("CT", list(ORGANS.values()))(dict(case))
        seed = zlib.crc32(f"{case['subject']} {name}".encode())
        simulated = simulate_noncontrast(sample["scan"], sample["truth"], seed)
        with atomic_directory(directory, directory.parent) as staging_directory:
            nib.save(simulated.image, staging_directory / files["noncontrast"])
            nib.save(simulated.labels, staging_directory / files["noncontrast_label"])
    return case | {key: str(directory / file) for key, file in files.items()} | {SIMULATED: "yes"}


def prepare_folds(splits: Sequence[Split], options: RunOptions) -> list[tuple[int, Fold]]:
    """Validate all scans, simulate missing non-contrast scans, and return (number, fold) pairs.

    Raises:
        UsageError: the label ids are not BTCV's, or a selected method lacks non-contrast labels.
    """
    datalist = splits[0].datalist
    work_directory = options.stages.work_directory
    if any(name in ORGANS.values() for _, name in datalist.names.items() - ORGANS.items()):
        raise UsageError(f"{datalist.folder}: its label ids must be BTCV's, {ORGANS}")
    shared_cohorts = {path.name: read_external_cohort(path, splits) for path in options.external}
    if splits[0].test:
        shared_cohorts = {"test": build_test_cohort(splits[0].test, datalist)} | shared_cohorts
    folds: list[tuple[int, Fold]] = []
    for split in splits:
        contrast_cases = select_keys(split.training, "image", "label")
        present_organs = build_checked_cohort(contrast_cases, "contrast").organs
        labels = list(ORGANS.values())[: max(present_organs, default=1)]
        require_all_labels(labels, present_organs)
        real_cases = [
            get_noncontrast_case(case) for case in split.training if "noncontrast" in case
        ]
        build_checked_cohort(real_cases, "noncontrast")
        cases = tqdm(split.training + split.held_out, "Simulating", leave=False, disable=None)
        paired = [_add_noncontrast_scan(case, work_directory) for case in cases]
        training_count = len(split.training)
        training = CtTraining(
            options.stages, paired[:training_count], labels, options.full_supervision
        )
        if not training.noncontrast_cases and (
            options.full_supervision or "dou" in options.methods
        ):
            raise UsageError(
                f'{datalist.path}: has no "noncontrast_label", which the method dou and '
                "--full-supervision need"
            )
        folds.append(
            (
                split.number,
                CtFold(training, build_held_out_cohorts(paired[training_count:]) | shared_cohorts),
            )
        )
    return folds

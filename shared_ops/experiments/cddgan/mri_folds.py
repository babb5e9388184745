"""The folds of the CDD-GAN experiment: source crops, their distorted copies and other sites."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from monai.bundle import ConfigParser

from shared_ops.bundling.shipped import HIPPOCAMPUS
from shared_ops.datasets.domains import ORIGINAL, list_cohort
from shared_ops.experiments.cddgan.training import BINARY_LABELS, SITE_DOMAIN, MriModel, MriTraining
from shared_ops.experiments.folds import Datalist, Split, check_disjoint, select_keys
from shared_ops.experiments.protocol import Example, Fold, Model, RunOptions, compute_overlap_rows
from shared_ops.experiments.statistics import Row
from shared_ops.io.checks import read_scan
from shared_ops.training.runner import build_train_config
from shared_ops.utils.errors import UsageError
from shared_ops.utils.types import Case, DataDict

_COHORT_NAMES = {ORIGINAL: "H_O", "contrast": "H_C", "elastic": "H_E"}
_STRUCTURES = {1: "hippocampus"}
_CONFIG = ConfigParser(build_train_config(HIPPOCAMPUS, BINARY_LABELS))


def read_crop(case: Case, domain: str = ORIGINAL) -> DataDict:
    """Read a labelled crop, and apply the distortion that defines `domain`."""
    sample = _CONFIG.get_parsed_content("reader")(dict(case))
    distortion = {} if domain == ORIGINAL else {"distortion": domain}
    return _CONFIG.get_parsed_content("distort")(sample | distortion)


def _score_crop(cohort: str, case: Case, sample: DataDict, prediction: np.ndarray) -> Iterator[Row]:
    ground_truth = sample["truth"].array
    mask = np.sign(prediction)
    return compute_overlap_rows(cohort, case, sample["scan"], mask, ground_truth, _STRUCTURES)


@dataclass(frozen=True)
class DistortedFold:
    """Scores the paper's three domains. The keys of `evaluation_cases` prefix the cohort names."""

    training: MriTraining
    evaluation_cases: Mapping[str, Sequence[Case]]

    def score_model(self, model: Model) -> Iterator[Row]:
        assert isinstance(model, MriModel)
        for prefix, cases in self.evaluation_cases.items():
            for case in cases:
                yield from self._score_case(prefix, case, model)
        if model.evaluate_classifier:
            scores = self.training.evaluate_domain_classifier(
                model.generator, list(self.evaluation_cases[""])
            )
            for name, key in (("subject", "balanced"), ("slice", "slice")):
                row = {"cohort": f"classifier, by {name}", "subject": "", "structure": "domain"}
                yield row | {"accuracy": scores[f"val_{key}_accuracy"]}

    def _score_case(self, prefix: str, case: Case, model: Model) -> Iterator[Row]:
        for domain, name in _COHORT_NAMES.items():
            sample = read_crop(case, domain)
            prediction = model.segment(sample["scan"], domain)
            yield from _score_crop(prefix + name, case, sample, prediction)
            if domain == "elastic":
                yield from _score_crop(
                    f"{prefix}{name}, undeformed labels", case, read_crop(case), prediction
                )

    def get_notes(self) -> list[str]:
        return []

    def get_example(self) -> Example:
        sample = read_crop(self.evaluation_cases[""][0], "contrast")
        return Example(sample["scan"], sample["truth"].array, "contrast", None)


@dataclass(frozen=True)
class SiteFold:
    """Scores another scanner's labelled crops, after training on its unlabelled ones."""

    training: MriTraining
    evaluation_cases: Mapping[str, Sequence[Case]]

    def score_model(self, model: Model) -> Iterator[Row]:
        for name, cases in self.evaluation_cases.items():
            for case in cases:
                sample = read_crop(case)
                prediction = model.segment(sample["scan"], SITE_DOMAIN)
                yield from _score_crop(name, case, sample, prediction)

    def get_notes(self) -> list[str]:
        subject_count = len({case["subject"] for case in self.training.site_cases})
        site_names = ", ".join(self.evaluation_cases)
        return [f"For {site_names}, generators train on {subject_count} unlabelled subjects."]

    def get_example(self) -> None:
        return None


def _read_site_cases(directory: Path) -> tuple[list[Case], list[Case]]:
    """Return a site's unlabelled training cases and its labelled evaluation cases."""
    datalist = Datalist(directory)
    subjects = list_cohort(directory)
    unlabelled = [{"image": str(path), "subject": subject} for path, subject in subjects.items()]
    labelled = select_keys(datalist.get_test_cases(), "image", "label", "subject")
    check_disjoint(unlabelled, labelled, datalist.path)
    for case in unlabelled:
        read_scan(case["image"], "MR")
        # The prefix separates the site's subject ids from equal ones in the source dataset.
        case.update(subject=f"{SITE_DOMAIN} {case['subject']}", domain=SITE_DOMAIN)
    return unlabelled, labelled


def prepare_folds(splits: Sequence[Split], options: RunOptions) -> list[tuple[int, Fold]]:
    """Validate all scans; return (number, fold) for each split, and for each external site."""
    if options.full_supervision:
        raise UsageError("--full-supervision is for the experiment contrastmix")
    sites = {directory: _read_site_cases(directory) for directory in options.external}
    folds: list[tuple[int, Fold]] = []
    for split in splits:
        held_out = select_keys(split.held_out, "image", "label", "subject")
        test = select_keys(split.test, "image", "label", "subject")
        training = MriTraining(options.stages, split.training, held_out[:2])
        evaluation_cases = {"": test, "validation ": held_out} if test else {"": held_out}
        folds.append((split.number, DistortedFold(training, evaluation_cases)))
        for directory, (unlabelled, cases) in sites.items():
            check_disjoint(split.training, cases, directory, by_subject=False)
            fold = SiteFold(replace(training, site_cases=unlabelled), {directory.name: cases})
            folds.append((split.number, fold))
    # An invalid file must fail before any training.
    cohorts = [cases for _, fold in folds for cases in fold.evaluation_cases.values()]
    for case in {case["image"]: case for cases in cohorts for case in cases}.values():
        read_crop(case)
    return folds

"""Measure the domain shift between cohorts as the accuracy of a domain classifier."""

import random
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.stats import fisher_exact

from shared_ops.adaptation.cohort_crops import extract_cohort_crops
from shared_ops.bundling.bundle import Bundle
from shared_ops.bundling.shipped import CLASSIFIER
from shared_ops.datasets.domains import list_cohort
from shared_ops.handlers.mlflow_run import MlflowRun
from shared_ops.inputs.discovery import Inputs
from shared_ops.metrics.domain_classification import DomainClassificationResult
from shared_ops.training.runner import make_epoch_settings, train_stage
from shared_ops.utils.errors import UsageError
from shared_ops.utils.types import Case

MIN_SUBJECTS = 8
MAX_SUBJECTS = 200
CLASSIFIER_STEPS = 500
# "no difference found" requires this many held-out subjects per cohort, and a confidence interval
# below this accuracy.
_NO_DIFFERENCE_MIN_SUBJECTS = 10
_NO_DIFFERENCE_MAX_ACCURACY = 0.75
_EXPLANATIONS = {
    "different": "a classifier distinguishes the cohorts, by scanner or by population",
    "no difference found": "a classifier's accuracy is at chance level",
    "inconclusive": f"too few subjects; a large difference requires {MIN_SUBJECTS} per cohort, "
    "and a small difference or none requires many more",
}


@dataclass(frozen=True)
class DomainShiftResult:
    """The number of usable `subjects` by cohort, and the cause for each unusable scan.

    `classification` is None if a cohort has fewer than `MIN_SUBJECTS`.
    """

    subjects: dict[str, int]
    classification: DomainClassificationResult | None
    failures: dict[str, str]

    @property
    def verdict(self) -> str:
        if not (result := self.classification):
            return "inconclusive"
        lower_bound, upper_bound = result.interval
        if lower_bound > result.chance:
            # The interval alone gives false positives when the cohort sizes are unbalanced.
            is_significant = fisher_exact(result.confusion, alternative="greater").pvalue < 0.025
            return "different" if is_significant else "inconclusive"
        has_enough_subjects = result.subjects.min() >= _NO_DIFFERENCE_MIN_SUBJECTS
        if has_enough_subjects and upper_bound < _NO_DIFFERENCE_MAX_ACCURACY:
            return "no difference found"
        return "inconclusive"

    def format_lines(self) -> list[str]:
        """Return the subject counts, the metrics and the verdict, for the console."""
        counts = ", ".join(f"{count} in {name}" for name, count in self.subjects.items())
        metrics = self.classification.format_lines() if self.classification else []
        verdict = f"{self.verdict.capitalize()}: {_EXPLANATIONS[self.verdict]}."
        return [f"Subjects, identified from paths or a datalist: {counts}", *metrics, verdict]


def measure_domain_shift(
    cohorts: Mapping[str, Inputs], work_directory: Path, device: torch.device
) -> DomainShiftResult:
    """Train a classifier on half of each cohort's subjects, and test it on the other half.

    Raises:
        UsageError: a cohort has no usable scan.
    """
    model = Bundle(CLASSIFIER, device=device)
    cases = []
    subject_counts = {}
    failures: dict[str, str] = {}
    for name, inputs in cohorts.items():
        crops = extract_cohort_crops(_limit_subjects(list_cohort(inputs)), work_directory, model)
        if not crops.cases:
            raise UsageError(f"cohort {name} has no usable scan")
        cases += [case | {"domain": name} for case in crops.cases]
        subject_counts[name] = len({case["subject"] for case in crops.cases})
        failures |= crops.failures
    classification = None
    if min(subject_counts.values()) >= MIN_SUBJECTS:
        classification = train_domain_classifier(cases, work_directory / "run", {"device": device})
    return DomainShiftResult(subject_counts, classification, failures)


def train_domain_classifier(
    cases: list[Case],
    directory: Path,
    settings: dict[str, Any],
    tracking_run: MlflowRun | None = None,
) -> DomainClassificationResult:
    """Train or resume a classifier in `directory`; `settings` override ids of its train.json."""
    settings = make_epoch_settings(CLASSIFIER_STEPS) | settings
    datalist = {"training": cases}
    model = Bundle(
        train_stage(
            CLASSIFIER, directory, settings, "Classifier", datalist, parent_run=tracking_run
        )
    )
    confusion = model.metadata["provenance"]["classifier"]["confusion"]
    return DomainClassificationResult(model.config["domains"], np.array(confusion))


def _limit_subjects(subjects: dict[Path, str]) -> dict[Path, str]:
    subject_ids = sorted(set(subjects.values()))
    sample = set(random.Random(0).sample(subject_ids, min(len(subject_ids), MAX_SUBJECTS)))
    return {path: subject for path, subject in subjects.items() if subject in sample}

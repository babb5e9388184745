"""Statistics of several methods on the same cases. The sampling unit is the subject."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
from scipy import stats

Row = dict[str, Any]
METRICS = ("dice", "msd_mm", "volume_agreement", "accuracy")
MEAN = "mean"
CASE_COLUMNS = ("method", "fold", "cohort", "subject", "case", "structure", *METRICS)
SUMMARY_COLUMNS = ("cohort", "metric", "method", "structure", "subjects", "mean", "low", "high")
_TEST_STATISTICS = ("subjects", "difference", "low", "high", "p", "holm_p", "converged")
TEST_COLUMNS = ("cohort", "metric", "reference", "method", *_TEST_STATISTICS)
# By cohort, metric, method and structure: each subject's value.
SubjectValues = dict[tuple[str, str, str, str], dict[str, float]]


@dataclass(frozen=True)
class MethodInfo:
    """A method's entry in report.json; `unconverged` names its networks that have not converged."""

    title: str
    labels: str
    ablates: str | None
    unconverged: list[str]


def average_by_subject(rows: Iterable[Row]) -> SubjectValues:
    """Average each subject's scans and folds, and add the structure `MEAN` over its structures."""
    samples: dict[Any, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        for metric in METRICS:
            if row.get(metric) is not None:
                key = row["cohort"], metric, row["method"], row["structure"]
                samples[key][row["subject"]].append(row[metric])
    for (*key, _), subjects in list(samples.items()):
        for subject, values in subjects.items():
            samples[*key, MEAN][subject].append(fmean(values))
    return {
        key: {subject: fmean(values) for subject, values in subjects.items()}
        for key, subjects in samples.items()
    }


def compute_bootstrap_interval(values: Sequence[float]) -> tuple[float | None, float | None]:
    """Return the 95% percentile bootstrap interval of the mean; None for fewer than 2 values."""
    if len(values) < 2:
        return None, None
    low, high = stats.bootstrap(
        (values,), np.mean, method="percentile", random_state=np.random.default_rng(0)
    ).confidence_interval
    return float(low), float(high)


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return the Holm-adjusted p-values, in input order."""
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1)[np.argsort(order)].tolist()


def summarise_scores(rows: Iterable[Row]) -> list[Row]:
    """Return one row of `SUMMARY_COLUMNS` per cohort, metric, method and structure."""
    summary = []
    for key, subjects in average_by_subject(rows).items():
        values = list(subjects.values())
        cells = (*key, len(values), fmean(values), *compute_bootstrap_interval(values))
        summary.append(dict(zip(SUMMARY_COLUMNS, cells, strict=True)))
    return summary


def run_paired_tests(
    rows: Iterable[Row], methods: Mapping[str, MethodInfo], proposed: str, default: str
) -> list[Row]:
    """Run two-sided Wilcoxon signed-rank tests on the subjects' means; return `TEST_COLUMNS` rows.

    Each method is compared with `default`, and with `proposed` or the method that it ablates.
    Holm's correction is over the methods, or the ablations, of one cohort, metric and reference.
    """
    values = average_by_subject(rows)
    families = defaultdict[Any, list[Row]](list)
    for (cohort, metric, method, structure), method_values in values.items():
        ablates = methods[method].ablates
        for reference in dict.fromkeys([ablates or proposed, default]):
            reference_values = values.get((cohort, metric, reference, MEAN), {})
            differences = [
                method_values[subject] - reference_values[subject]
                for subject in method_values
                if subject in reference_values
            ]
            is_identical_ablation = ablates and not any(differences)
            is_testable = len(differences) > 1 and not is_identical_ablation
            if structure == MEAN and method != reference and is_testable:
                keys = (cohort, metric, reference, method)
                test: Row = dict(zip(TEST_COLUMNS, keys, strict=False))
                unconverged = methods[method].unconverged + methods[reference].unconverged
                test |= _run_wilcoxon_test(differences)
                test["converged"] = "no" if unconverged else "yes"
                families[cohort, metric, reference, bool(ablates)].append(test)
    tests = []
    for family in families.values():
        adjusted = apply_holm_correction([test["p"] for test in family])
        tests += [
            test | {"holm_p": p_value} for test, p_value in zip(family, adjusted, strict=True)
        ]
    return tests


def _run_wilcoxon_test(differences: Sequence[float]) -> Row:
    low, high = compute_bootstrap_interval(differences)
    p_value = float(stats.wilcoxon(differences).pvalue) if any(differences) else 1.0
    interval = {"subjects": len(differences), "low": low, "high": high}
    return interval | {"difference": fmean(differences), "p": p_value}

"""The acceptance criteria of CDD-GAN, which detect a degradation but cannot verify a gain."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

from shared_ops.adaptation.acceptance import AcceptanceResult
from shared_ops.metrics.domain_classification import DomainClassificationResult

MAX_DROPS = {"source_dice": 0.02, "moved_dice": 0.005, "found": 0}
# In percentage points. A smaller increase is within the noise of the simulation.
MAX_CV_INCREASE = 0.1
_SCORE_TITLES = {
    "source_dice": "Dice on the source's validation crops",
    "moved_dice": "Dice on those crops, translated to the new scanner's domain",
    "found": "Fraction of the new crops in which a hippocampus is detected",
    "mean_ml": "Mean volume in the new crops, ml",
}
_CV_TITLE = "Coefficient of variation of a volume over simulated rescans, %"
_UNVERIFIED_REASON = (
    "the new scans have no labels, so these metrics only detect a degradation. "
    "Score both bundles on a few labelled scans of the new scanner"
)


@dataclass(frozen=True)
class ModelScores:
    """One model's fields in report.json; `_SCORE_TITLES` describes the scalar ones.

    Attributes:
        rescan_cv: per sampled crop, in percent; None if a rescan has no detection.
        sites: by site, the number of `crops`, and the `mean_ml` and `sd_ml` of their volumes.
    """

    source_dice: float
    moved_dice: float
    found: float
    mean_ml: float
    rescan_cv: list[float | None]
    sites: dict[str, dict[str, float]]


def check_degradation(
    before: ModelScores,
    after: ModelScores,
    classifications: Mapping[str, DomainClassificationResult],
) -> AcceptanceResult:
    """Apply the criteria. The domain classifier's results are reported but decide nothing."""
    summary = []
    reasons = []
    metrics: dict[str, float] = {}
    for name, title in _SCORE_TITLES.items():
        old = getattr(before, name)
        new = getattr(after, name)
        metrics |= {f"before/{name}": old, f"after/{name}": new}
        summary.append(f"{title}: {old:.3f} -> {new:.3f}")
        if name in MAX_DROPS and new < old - MAX_DROPS[name]:
            reasons.append(f"{title}: fell by more than {MAX_DROPS[name]}.")
    old_cv, new_cv = _compute_mean_cvs(before, after)
    summary.append(f"{_CV_TITLE}: {old_cv:.2f} -> {new_cv:.2f}")
    if new_cv > old_cv + MAX_CV_INCREASE:
        reasons.append(f"{_CV_TITLE}: rose by more than {MAX_CV_INCREASE}.")
    for site, volumes in before.sites.items():
        change = " -> ".join(
            "{mean_ml:.2f} (SD {sd_ml:.2f})".format_map(scores.sites[site])
            for scores in (before, after)
        )
        summary.append(f"Volume at {site}, {volumes['crops']:.0f} crops, ml: {change}")
    for stage, classification in classifications.items():
        summary.append(f"Classifier {stage}: {classification.format_summary()}")
        metrics[f"{stage}/classifier"] = classification.accuracy
    if not classifications:
        summary.append("Classifier: inconclusive, too few subjects")
    return AcceptanceResult(summary, reasons, _UNVERIFIED_REASON, metrics)


def _compute_mean_cvs(before: ModelScores, after: ModelScores) -> tuple[float, float]:
    """Average each model's `rescan_cv` over the crops for which both have a value."""
    pairs = zip(before.rescan_cv, after.rescan_cv, strict=True)
    complete = [(old, new) for old, new in pairs if old is not None and new is not None] or [(0, 0)]
    return fmean(old for old, _ in complete), fmean(new for _, new in complete)

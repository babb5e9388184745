"""The acceptance criteria of ContrastMix, from the scores of the held-out studies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import wilcoxon

from shared_ops.adaptation.acceptance import AcceptanceResult
from shared_ops.metrics.overlap import compute_mean_or_zero

MIN_PATIENTS_TO_VERIFY = 5
SIGNIFICANCE_LEVEL = 0.05
MIN_CONTRAST_DICE = 0.88
# An organ is lost when its Dice falls from above _DETECTED_DICE to below _MISSED_DICE.
_DETECTED_DICE = 0.3
_MISSED_DICE = 0.1
# A smaller organ may be a false positive of the initial model, which the student should drop.
_MIN_ORGAN_ML = 2
SCORE_NAMES = ("before", "after", "contrast")


@dataclass(frozen=True, eq=False)
class StudyScores:
    """Arrays with one value per organ.

    Attributes:
        before, after: the phase agreement of the initial and of the adapted model.
        contrast: the Dice between both models' masks of the contrast scan.
    """

    before: np.ndarray
    after: np.ndarray
    contrast: np.ndarray
    reference_ml: np.ndarray

    @property
    def gain(self) -> float:
        return compute_mean_or_zero(self.after) - compute_mean_or_zero(self.before)


def compute_gain_p_value(
    studies: Mapping[str, StudyScores], patients: Sequence[Sequence[str]]
) -> float:
    """Return the one-sided Wilcoxon p-value of the gain; `patients` groups the study names."""
    gains = [np.mean([studies[name].gain for name in names]) for names in patients]
    return float(wilcoxon(gains, alternative="greater").pvalue) if any(gains) else 1


def check_phase_agreement(
    studies: Mapping[str, StudyScores], labels: Sequence[str], patients: Sequence[Sequence[str]]
) -> AcceptanceResult:
    """Apply the criteria to the held-out `studies`; `patients` groups their names."""
    means = _compute_mean_scores(studies, labels)
    reasons = [] if means["after"] > means["before"] else ["Phase agreement did not improve."]
    for name, study in studies.items():
        is_lost = (study.before > _DETECTED_DICE) & (study.after < _MISSED_DICE)
        is_lost |= study.contrast < _MISSED_DICE
        is_lost &= study.reference_ml >= _MIN_ORGAN_ML
        lost_organs = [labels[index] for index in np.flatnonzero(is_lost).tolist()]
        reasons += [f"In {name}, the {organ} is no longer detected." for organ in lost_organs]
    if means["contrast"] < MIN_CONTRAST_DICE:
        reasons.append(
            "The masks of the contrast scans drifted: their Dice to the starting model's is "
            f"{means['contrast']:.3f}, below {MIN_CONTRAST_DICE}."
        )
    unverified_reason = None
    if len(patients) < MIN_PATIENTS_TO_VERIFY:
        unverified_reason = (
            f"that requires {MIN_PATIENTS_TO_VERIFY} held-out patients, not {len(patients)}"
        )
    elif not (p_value := compute_gain_p_value(studies, patients)) < SIGNIFICANCE_LEVEL:
        unverified_reason = (
            f"over {len(patients)} patients it is not significant (p = {p_value:.2f})"
        )
    summary = (
        f"Phase agreement on {len(studies)} held-out {'study' if len(studies) == 1 else 'studies'}"
        f": {means['before']:.3f} before, {means['after']:.3f} after."
    )
    return AcceptanceResult([summary], reasons, unverified_reason, means)


def _compute_mean_scores(
    studies: Mapping[str, StudyScores], labels: Sequence[str]
) -> dict[str, float]:
    """Return each score's overall mean, and as `<score>/<organ>` its mean for one organ."""
    means = {}
    for score_name in SCORE_NAMES:
        table = np.array([getattr(study, score_name) for study in studies.values()])
        means[score_name] = float(np.mean([compute_mean_or_zero(row) for row in table]))
        for organ, values in zip(labels, table.T, strict=True):
            if not np.isnan(values).all():
                means[f"{score_name}/{organ}"] = compute_mean_or_zero(values)
    return means

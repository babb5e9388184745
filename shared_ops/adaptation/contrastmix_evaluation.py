"""Compare the initial and the adapted cascade on held-out studies, without ground truth."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from shared_ops.adaptation.contrastmix_acceptance import (
    SCORE_NAMES,
    StudyScores,
    check_phase_agreement,
    compute_gain_p_value,
)
from shared_ops.adaptation.patient_split import group_by_patient
from shared_ops.adaptation.report import AdaptationReport
from shared_ops.adaptation.strategy import AdaptationRun
from shared_ops.bundling import Bundle
from shared_ops.inferers.scans import segment_or_empty, segment_scan
from shared_ops.io.pseudonyms import redact_strings
from shared_ops.io.reader import read_volume
from shared_ops.metrics.agreement import TeacherReference
from shared_ops.metrics.overlap import compute_mean_or_zero
from shared_ops.registration.aligned import AlignedStudy
from shared_ops.utils.types import PHASES, Case
from shared_ops.visualization.page import Section, Table
from shared_ops.visualization.preview import draw_comparison

ADAPTATION_FORMAT = 2
_EXPLANATION = (
    "Phase agreement is the Dice between a mask of the non-contrast scan and the starting "
    "model's mask of the registered contrast scan, where both scans have data. It is agreement, "
    "not accuracy: the reference is model-labelled, and the registration is not exact."
)


def compare_on_studies(
    run: AdaptationRun, initial_model: Bundle, adapted_model: Bundle
) -> AdaptationReport:
    """Score both models on the held-out studies of `run`, and apply the acceptance criteria."""
    labels = initial_model.get("labels")
    training, held_out = run.split
    scores = {}
    images = {}
    for case in tqdm(held_out, "Evaluating", leave=False, disable=None):
        name = case["name"]
        scores[name], images[name] = _evaluate_study(case, initial_model, adapted_model)
    registrations = {
        case["name"]: _get_registration_fields(case) | {"use": use}
        for use, cases in (("training", training), ("left out", held_out))
        for case in cases
    }
    scores, images, patients, registrations = redact_strings(
        [scores, images, group_by_patient(held_out), registrations], run.data.replacements
    )
    acceptance = check_phase_agreement(scores, labels, patients)
    means = {name: round(acceptance.metrics[name], 4) for name in SCORE_NAMES}
    fields = {
        "adaptation_format": ADAPTATION_FORMAT,
        "left_out_patients": len(patients),
        "gain_p_value": round(compute_gain_p_value(scores, patients), 4),
        "phase_agreement": {"before": means["before"], "after": means["after"]},
        "contrast_dice": means["contrast"],
        "left_out": {
            name: {key: _map_to_organs(getattr(study, key), labels) for key in SCORE_NAMES}
            for name, study in scores.items()
        },
        "registered": registrations,
    }
    sections = _build_sections(fields, images)
    return AdaptationReport(acceptance, fields, "Adaptation", sections)


def _evaluate_study(
    case: Case, initial_model: Bundle, adapted_model: Bundle
) -> tuple[StudyScores, Image.Image]:
    noncontrast, contrast = (read_volume(case[phase]) for phase in PHASES)
    study = AlignedStudy.load(case["aligned"])
    class_count = len(initial_model.get("labels"))
    reference = TeacherReference(study, noncontrast.grid, class_count, initial_model.get("device"))
    initial_mask = segment_or_empty(partial(segment_scan, initial_model), noncontrast)
    adapted_mask = segment_or_empty(partial(segment_scan, adapted_model), noncontrast)
    contrast_mask = segment_or_empty(partial(segment_scan, adapted_model), contrast)
    scores = StudyScores(
        reference.compute_phase_agreement(initial_mask),
        reference.compute_phase_agreement(adapted_mask),
        reference.compute_contrast_dice(contrast_mask, contrast.grid),
        reference.ml,
    )
    masks = {
        "Reference: the starting model on the contrast scan, registered": reference.labels,
        "Before": initial_mask,
        "After": adapted_mask,
    }
    return scores, draw_comparison(noncontrast, masks, initial_model.get("window"))


def _get_registration_fields(case: Case) -> dict[str, object]:
    study = AlignedStudy.load(case["aligned"])
    similarity = {stage: round(value, 4) for stage, value in study.similarity.items()}
    paths = {phase: case[phase] for phase in PHASES}
    return paths | {"similarity": similarity, "folded_share": round(study.folded, 6)}


def _map_to_organs(values: np.ndarray, labels: Sequence[str]) -> dict[str, float]:
    """Return the `mean` and each organ's value, omitting NaN."""
    items = [("mean", compute_mean_or_zero(values)), *zip(labels, values, strict=True)]
    return {name: round(value, 4) for name, value in items if not np.isnan(value)}


def _build_sections(fields: Mapping[str, Any], images: Mapping[str, Image.Image]) -> list[Section]:
    rows = []
    for name, study in fields["registered"].items():
        scores = fields["left_out"].get(name)
        agreement = [scores[key]["mean"] if scores else "" for key in ("before", "after")]
        similarity = study["similarity"]["deformable"]
        rows.append([name, study["use"], *agreement, similarity, f"{study['folded_share']:.2%}"])
    columns = ["Study", "Use", "Agreement before", "After", "Registered similarity", "Folded"]
    sections = [Section("Studies", _EXPLANATION, Table(columns, rows))]
    columns = ["Organ", "Agreement before", "After", "Contrast scan, after against before"]
    for name, scores in fields["left_out"].items():
        rows = [
            [organ, *(scores[key].get(organ, "") for key in SCORE_NAMES)]
            for organ in scores["before"]
        ]
        sections.append(Section(name, table=Table(columns, rows), image=images[name]))
    return sections

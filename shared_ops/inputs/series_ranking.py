"""Rank the DICOM series of a study for a model, by their headers. See docs/inputs.md."""

import re
from collections.abc import Sequence

import numpy as np

from shared_ops.io.checks import get_slice_count_error
from shared_ops.io.dicom.series import Series, compute_slice_normal

_MAX_GANTRY_DEGREES = 35
_SIMILAR_LENGTH_RATIO = 0.9
# The slice step of the networks' input; thinner slices only take longer to read.
_IDEAL_STEP_MM = 3
# Bolus tracking does not move the table, so it covers one collimation width at most.
_MAX_TRACKING_LENGTH_MM = 45
_MAX_T1_ECHO_TIME_MS = 40
_PROJECTION = re.compile(r"MIP|MINIP|M(AX|IN) ?IP|PROJECTION|MOSAIC|\bVRT?\b|CPR|CURVED|SCREEN")
_SHARP_KERNEL = re.compile(r"LUNG|BONE|EDGE|\b[BIHU][A-Z]?[5-9]\d|\bFC[358]\d|\bY[A-F]\b", re.I)
_TRACKING = re.compile(r"monitoring|track|bolus", re.I)
_T1 = re.compile(r"T1|MP-?_?RAGE|SPGR|BRAVO|TFE", re.I)
_OTHER_WEIGHTING = re.compile(r"T2|FLAIR|DWI", re.I)
_WITH_CONTRAST = re.compile(r"\b(post\w*|gd|gado?|ce|km|contrast|enhanced)\b|\+ ?c", re.I)
_WITHOUT_CONTRAST = re.compile(r"\b(pre\w*|non\w*|un(enhanced)?|without|native?|plain)\b", re.I)
_NON_ANATOMICAL_KINDS = frozenset({"phase", "imaginary"})
_AUXILIARY_KINDS = frozenset({"inv1", "inv2", "t1_map", "fat"})
# The scanner computes these, and marks them as DERIVED, but they are the anatomical image.
_PRIMARY_KINDS = frozenset({"uni", "water", "in_phase"})


def rank_series(study: Sequence[Series], modality: str) -> tuple[list[Series], dict[Series, str]]:
    """Return the candidates, the best first, and the exclusion reason of each other series.

    Args:
        modality: the model's modality; "" accepts any.
    """
    reasons = {series: _get_exclusion_reason(series, modality) for series in study}
    excluded = {series: reason for series, reason in reasons.items() if reason}
    candidates = [series for series in study if series not in excluded]
    # These must not replace a rejected T1, but are used if the study has nothing else.
    if not all(map(_is_other_weighting, candidates)):
        excluded |= dict.fromkeys(filter(_is_other_weighting, candidates), "not T1-weighted")
        candidates = [series for series in candidates if series not in excluded]
    return sorted(candidates, key=lambda series: _get_sort_key(series, candidates)), excluded


def _get_exclusion_reason(series: Series, modality: str) -> str | None:
    metadata = series.metadata
    if modality and not modality.upper().startswith(metadata.modality):
        return f"its modality is {metadata.modality}, not {modality}"
    if series.is_localizer:
        return "a localizer"
    if _PROJECTION.search(" ".join(metadata.image_type)):
        return "a projection or a screen capture"
    if kinds := metadata.image_kinds & _NON_ANATOMICAL_KINDS:
        return f"{min(kinds)} images, not magnitude images"
    if series.file_error:
        return None
    if cause := get_slice_count_error((*metadata.size, len(series))):
        return cause
    is_tracking = _is_stationary(series) and _TRACKING.search(metadata.description)
    return "a bolus-tracking series" if is_tracking else None


def _is_stationary(series: Series) -> bool:
    metadata = series.metadata
    is_short = _get_length_mm(series) <= _MAX_TRACKING_LENGTH_MM
    return metadata.modality == "CT" and bool(metadata.plane_axes) and is_short


def _get_length_mm(series: Series) -> float:
    return float(np.ptp(series.slice_locations))


def _is_other_weighting(series: Series) -> bool:
    metadata = series.metadata
    if metadata.modality != "MR":
        return False
    if metadata.image_kinds & _AUXILIARY_KINDS:
        return True
    has_long_echo = (metadata.echo_time_ms or 0) > _MAX_T1_ECHO_TIME_MS
    is_other = has_long_echo or bool(_OTHER_WEIGHTING.search(metadata.description))
    return is_other and "T1" not in metadata.description.upper()


def get_geometry_drawback(series: Series) -> str | None:
    """Return why `series` is used only if no axial series is: it is a reformat or converted."""
    metadata = series.metadata
    if not metadata.plane_axes:
        return "its images have no position or orientation"
    is_axial = abs(compute_slice_normal(metadata)[2]) >= np.cos(np.radians(_MAX_GANTRY_DEGREES))
    return "not axial" if metadata.modality == "CT" and not is_axial else None


def get_drawback(series: Series) -> str | None:
    """Return the header property that lowers the rank of `series`, if it has one."""
    if cause := get_geometry_drawback(series):
        return cause
    if series.metadata.modality == "MR" and any(_get_contrast_evidence(series)):
        return "with contrast agent"
    return "derived" if _is_derived(series) else None


def _is_derived(series: Series) -> bool:
    metadata = series.metadata
    return metadata.image_type[:1] == ("DERIVED",) and not metadata.image_kinds & _PRIMARY_KINDS


def _get_contrast_evidence(series: Series) -> tuple[bool, bool]:
    """The description has priority: some scanners copy the agent to all series of a study."""
    metadata = series.metadata
    if _WITHOUT_CONTRAST.search(metadata.description):
        return False, False
    return bool(_WITH_CONTRAST.search(metadata.description)), metadata.has_contrast_agent


def _get_ct_tier(series: Series) -> tuple[bool, ...]:
    return _is_stationary(series), bool(get_geometry_drawback(series)), _is_derived(series)


def _get_sort_key(series: Series, candidates: Sequence[Series]) -> tuple[object, ...]:
    metadata = series.metadata
    step = round(series.step_mm, 1)
    tiebreak = (metadata.number, series.acquisition, series.path)
    lacks_position = not metadata.plane_axes
    if metadata.modality == "MR":
        is_t1 = "uni" in metadata.image_kinds or bool(_T1.search(metadata.description))
        voxel_mm = max(step, np.linalg.norm(metadata.plane_axes[:3]).round(1))
        quality = ("real" in metadata.image_kinds, _is_derived(series), voxel_mm)
        return lacks_position, (not is_t1, *_get_contrast_evidence(series), *quality), tiebreak
    tier = _get_ct_tier(series)
    longest = max(_get_length_mm(other) for other in candidates if _get_ct_tier(other) == tier)
    length = round(min(_get_length_mm(series), _SIMILAR_LENGTH_RATIO * longest))
    is_sharp = bool(_SHARP_KERNEL.search(metadata.kernel))
    return lacks_position, (*tier, -length, is_sharp, max(step, _IDEAL_STEP_MM), -step), tiebreak

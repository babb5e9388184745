"""Combine the checks of a T1 scan into one decision per hippocampus."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shared_ops.images.regions import expand_box
from shared_ops.io.checks import find_border_ids
from shared_ops.io.volume import Volume
from shared_ops.registration.head import CERTAIN_SIMILARITY, SIDES, Head, check_head_size
from shared_ops.transforms.hippocampus_checks import (
    DARK_REGION,
    Candidate,
    check_slice_thickness,
    check_slope,
    check_volume,
    has_dark_region,
    is_resected,
)
from shared_ops.transforms.scan import to_finite_tensor
from shared_ops.utils.image_errors import ImageError

# In voxels around a head's crops: more anatomy stabilises the estimate of the slice thickness.
_REGION_MARGINS = (8, 8, 8)


@dataclass(frozen=True)
class Assessment:
    """Whether a candidate's mask is kept, and why its volume needs review."""

    keeps_mask: bool
    review_reasons: list[str]


def assess_scan(
    scan: Volume,
    candidates: Sequence[Candidate],
    head: Head | None,
    min_ml: float,
    min_probability: float,
    is_hippocampus: bool,
) -> list[Assessment]:
    """Return an assessment for each of `candidates`.

    Args:
        candidates: one for a crop, or one for each of `SIDES` for a `head`.
        min_ml, min_probability: the limits below which a candidate is not detected.
        is_hippocampus: false for a model of other anatomy; only the scan's resolution is checked.

    Raises:
        ImageError: no mask is kept, or a candidate is not detected in a scan that is not
            certainly a T1 head.
    """
    detected = [
        candidate.volume_ml >= min_ml and candidate.probability >= min_probability
        for candidate in candidates
    ]
    assessments = [
        _assess_candidate(candidates, index, head, detected[index], min_ml)
        if is_hippocampus
        else Assessment(True, [])
        for index in range(len(candidates))
    ]
    is_certain_head = head is not None and head.fit.similarity >= CERTAIN_SIMILARITY
    keeps_any_mask = any(assessment.keeps_mask for assessment in assessments)
    if not all(detected) and not (is_certain_head and keeps_any_mask):
        index = detected.index(False)
        name = f"{SIDES[index]} hippocampus" if head else "hippocampus"
        raise ImageError(
            scan.path,
            f"found no {name}: the best candidate has {candidates[index].volume_ml:.1f} ml at a "
            f"probability of {candidates[index].probability:.2f}, but min_ml is {min_ml:g} and "
            f"min_probability is {min_probability:g}; check that the scan is T1-weighted and that "
            "its header's orientation is correct",
        )
    corners = np.concatenate([candidate.grid.corners for candidate in candidates])
    box = scan.grid.compute_bounding_box(corners)
    region = scan.crop(expand_box(box, _REGION_MARGINS, scan.grid.shape))
    scan_reasons = check_slice_thickness(to_finite_tensor(region, "cpu").numpy(), region.grid)
    scan_reasons += check_head_size(head.fit) if head else []
    return [
        Assessment(assessment.keeps_mask, [*scan_reasons, *assessment.review_reasons])
        for assessment in assessments
    ]


def _assess_candidate(
    candidates: Sequence[Candidate], index: int, head: Head | None, is_detected: bool, min_ml: float
) -> Assessment:
    candidate = candidates[index]
    if head and head.coverages[index] < 1:
        # The status is `cut off` or `outside scan`, and the checks need the whole hippocampus.
        return Assessment(is_detected, [])
    opposite = candidates[1 - index] if head and head.coverages[1 - index] == 1 else None
    if opposite and is_resected(candidate, opposite, is_detected):
        return Assessment(False, [])
    keeps_mask = candidate.volume_ml >= min_ml
    reasons = [DARK_REGION] if has_dark_region(candidate, opposite) else []
    if not is_detected:
        reasons.append(
            f"low confidence: the best candidate has {candidate.volume_ml:.1f} ml at a "
            f"probability of {candidate.probability:.2f}"
        )
    if keeps_mask and not find_border_ids(candidate.mask.astype(np.uint8)):
        reasons += check_volume(candidate.volume_ml)
    if not head:
        reasons += check_slope(candidate)
    return Assessment(keeps_mask, reasons)

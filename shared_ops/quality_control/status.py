"""The status of a structure's row, and the evidence that determines it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

OK = "ok"
CUT_OFF = "cut off"
REVIEW = "review"
ABSENT = "absent"
OUTSIDE_SCAN = "outside scan"
STRUCTURE_STATUSES = (OK, CUT_OFF, REVIEW, ABSENT, OUTSIDE_SCAN)

# Prefixes of the review reasons that describe a mask, not its scan. An edit invalidates them.
LOW_CONFIDENCE = "low confidence"
IMPLAUSIBLE_VOLUME = "implausible size of the structure"
UNCERTAIN_DIAMETER = "uncertain diameter"
NOT_FOUND = "not found"
_MASK_REASON_PREFIXES = (LOW_CONFIDENCE, IMPLAUSIBLE_VOLUME, UNCERTAIN_DIAMETER, NOT_FOUND)


@dataclass(frozen=True)
class Evidence:
    """The results of all checks for one structure; `|` merges two.

    Attributes:
        is_cut_off: the field of view truncates the structure.
        is_outside_scan: its expected position is not covered. Applies only to an empty mask.
        review_reasons: why its measurements may be wrong.
    """

    is_cut_off: bool = False
    is_outside_scan: bool = False
    review_reasons: tuple[str, ...] = ()

    def __or__(self, other: "Evidence") -> "Evidence":
        return Evidence(
            self.is_cut_off or other.is_cut_off,
            self.is_outside_scan or other.is_outside_scan,
            tuple(dict.fromkeys([*self.review_reasons, *other.review_reasons])),
        )

    def drop_mask_evidence(self) -> "Evidence":
        """Return the part that still holds after the structure's mask has been edited."""
        reasons = (
            text for text in self.review_reasons if not text.startswith(_MASK_REASON_PREFIXES)
        )
        return Evidence(False, self.is_outside_scan, tuple(reasons))


def get_status_fields(evidence: Evidence, is_detected: bool) -> dict[str, Any]:
    """Return a row's `status` and `cause`, and a `volume_ml` of None for `outside scan`.

    `review` takes precedence over `cut off` and `absent`, so that a filter that accepts those
    two never accepts an unreliable row. Its `cause` then names the overridden status too.

    Args:
        is_detected: the structure's mask has at least one voxel.
    """
    if not is_detected and evidence.is_outside_scan:
        return {"status": OUTSIDE_SCAN, "cause": None, "volume_ml": None}
    status = (CUT_OFF if evidence.is_cut_off else OK) if is_detected else ABSENT
    if not evidence.review_reasons:
        return {"status": status, "cause": None}
    causes = list(evidence.review_reasons)
    if status == CUT_OFF:
        causes.append(CUT_OFF)
    if status == ABSENT and not any(cause.startswith(NOT_FOUND) for cause in causes):
        causes.append(NOT_FOUND)
    return {"status": REVIEW, "cause": "; ".join(causes)}


def format_status_flag(row: Mapping[str, Any]) -> str:
    """Return the report's flag for `row`, such as "liver: review (low confidence: ...)"."""
    cause = f" ({row['cause']})" if row.get("cause") else ""
    return f"{row['structure']}: {row['status']}{cause}"

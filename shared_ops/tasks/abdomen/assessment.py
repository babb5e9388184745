"""The quality control checks that determine the status of each abdominal structure."""

from collections.abc import Collection, Mapping

from shared_ops.images.label_names import match_label_names
from shared_ops.inferers.scans import MIRRORED_FLAG
from shared_ops.io.field_of_view import FieldOfView
from shared_ops.outputs.scan_measurements import Measurement, ScanMeasurements
from shared_ops.quality_control.artefacts import find_artefact_reasons
from shared_ops.quality_control.status import ABSENT, LOW_CONFIDENCE, NOT_FOUND, Evidence
from shared_ops.tasks.abdomen.atlas import ALWAYS_PARTIAL_ORGANS, ORGANS
from shared_ops.tasks.abdomen.coverage import is_position_covered, predict_organ_centres
from shared_ops.tasks.abdomen.size_checks import (
    check_body_diameter,
    check_organ_scale,
    check_organ_volume,
)

# For a label that is not in `ORGANS`.
DEFAULT_MIN_QUALITY = 0.5
# A fragment has more surface per volume than its whole organ, and so a lower quality score.
CUT_OFF_QUALITY_TOLERANCE = 0.2
# Without one of these, a scan that is mirrored against its header cannot be detected.
_ASYMMETRIC_ORGANS = ("liver", "spleen")
_UNCERTAIN_SIDE = "uncertain side: no confident mask of the liver or spleen confirms left and right"


class OrganAssessment(Measurement):
    """Checks each structure's coverage, size, side and confidence, and a CT for artefacts."""

    def measure_structures(self, result: ScanMeasurements) -> None:
        if not result.field_of_view:
            return
        checks = _ScanChecks(
            result.field_of_view,
            result.names,
            {row["label"]: row["volume_ml"] for row in result.rows if row["status"] != ABSENT},
            [label for label in result.names if result.evidence[label].is_cut_off],
            result.quality,
            MIRRORED_FLAG in result.flags,
        )
        for label, evidence in checks.collect_evidence(bool(result.ct_window)).items():
            result.evidence[label] |= evidence


class _ScanChecks:
    """The checks of one scan.

    Args:
        names: of the structures, by label id. Those of `ORGANS` match in any common spelling.
        volumes_ml: of the detected structures, by label id.
        cut_off: the ids that reach the edge of `field`.
        quality: by label id; None for an edited mask, whose empty labels are intentional.
        is_mirrored: the patient has situs inversus.
    """

    def __init__(
        self,
        field: FieldOfView,
        names: Mapping[int, str],
        volumes_ml: Mapping[int, float],
        cut_off: Collection[int],
        quality: Mapping[int, float | None] | None,
        is_mirrored: bool,
    ) -> None:
        self.field = field
        self.labels = list(names)
        self.volumes_ml = volumes_ml
        self.quality = quality
        matches = match_label_names(list(names.values()), list(ORGANS))
        self.organ_names = {label: name for label, name in zip(names, matches, strict=True) if name}
        self.centres = predict_organ_centres(field, self.organ_names, is_mirrored)
        # The mask of an organ whose centre lies outside the scan is a fragment.
        self.cut_off = set(cut_off) | {
            label
            for label, centre in self.centres.items()
            if label in volumes_ml and not field.contains_points(centre[None])[0]
        }
        self.cut_off |= {
            label for label, name in self.organ_names.items() if name in ALWAYS_PARTIAL_ORGANS
        }

    def collect_evidence(self, is_ct: bool) -> dict[int, Evidence]:
        """Return each label's evidence. The checks in Hounsfield units run only if `is_ct`."""
        size_reason = self._check_scan_size(is_ct)
        artefacts = find_artefact_reasons(self.field, self.labels) if is_ct else {}
        evidence = {}
        for label in self.labels:
            is_detected = label in self.volumes_ml
            reasons = [*artefacts.get(label, ()), size_reason, self._check_side(label)]
            if is_detected:
                reasons += [self._check_volume(label), self._check_confidence(label)]
            else:
                reasons.append(self._check_absence(label))
            is_outside = (
                not is_detected
                and label in self.centres
                and not is_position_covered(self.field, self.centres[label])
            )
            evidence[label] = Evidence(
                label in self.cut_off, is_outside, tuple(filter(None, reasons))
            )
        return evidence

    def _check_scan_size(self, is_ct: bool) -> str | None:
        labels = {
            name: label for label, name in self.organ_names.items() if label in self.volumes_ml
        }
        volumes_ml = {name: self.volumes_ml[label] for name, label in labels.items()}
        cut_off = [name for name, label in labels.items() if label in self.cut_off]
        reason = check_organ_scale(volumes_ml, cut_off)
        if not reason and is_ct and "liver" in labels:
            return check_body_diameter(self.field, labels["liver"])
        return reason

    def _check_side(self, label: int) -> str | None:
        is_paired = self.organ_names.get(label, "").startswith(("left_", "right_"))
        if not is_paired or "liver" not in self.organ_names.values() or self.quality is None:
            return None
        landmarks = [
            label for label, name in self.organ_names.items() if name in _ASYMMETRIC_ORGANS
        ]
        if any(
            label in self.volumes_ml and not self._check_confidence(label) for label in landmarks
        ):
            return None
        return _UNCERTAIN_SIDE

    def _check_volume(self, label: int) -> str | None:
        name = self.organ_names.get(label)
        return name and check_organ_volume(name, self.volumes_ml[label], label in self.cut_off)

    def _check_confidence(self, label: int) -> str | None:
        quality = self.quality.get(label) if self.quality else None
        name = self.organ_names.get(label)
        minimum = ORGANS[name].min_quality if name else DEFAULT_MIN_QUALITY
        minimum -= CUT_OFF_QUALITY_TOLERANCE * (label in self.cut_off)
        if quality is None or quality >= minimum:
            return None
        return f"{LOW_CONFIDENCE}: quality {quality:.3f}, expected at least {minimum:.2f}"

    def _check_absence(self, label: int) -> str | None:
        """Return a review reason unless an empty mask is evidence that the structure is absent."""
        if self.quality is None:
            return None
        if label in self.centres:
            is_removable = ORGANS[self.organ_names[label]].is_removable
            return None if is_removable else f"{NOT_FOUND}, although it is rarely absent"
        tubular = {label for label, name in self.organ_names.items() if ORGANS[name].is_tubular}
        if label in self.organ_names or not self.volumes_ml or self.cut_off - tubular:
            return f"{NOT_FOUND}, and the scan may not cover its position"
        return None

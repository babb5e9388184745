"""Select the scans to process: each image file, and one series of each DICOM study."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Protocol

from shared_ops import ranks
from shared_ops.images.phases import AORTA_HU, classify_phase
from shared_ops.inputs.discovery import DiscoveredInput, Inputs, discover_inputs
from shared_ops.inputs.series_ranking import get_drawback, get_geometry_drawback, rank_series
from shared_ops.io.dicom.series import Series
from shared_ops.io.reader import Source
from shared_ops.utils.errors import UsageError
from shared_ops.utils.image_errors import ImageError

Scan = Path | Series
_PHASE_PRIORITY = ("noncontrast", "portal", "arterial", None)
# Fractions of the largest organ volume that a series of the study covers.
_MIN_COVERAGE = 0.5
_SIMILAR_COVERAGE = 0.8


class PhaseMeasurement(NamedTuple):
    """The aorta's median HU (NaN if undetected), and the total organ volume (0 if no abdomen)."""

    aorta_hu: float
    organ_ml: float


class PhaseEstimator(Protocol):
    """Measures a CT with a model, which needs a label for the aorta."""

    has_aorta_label: bool

    def measure_scan(self, source: Source) -> PhaseMeasurement:
        """Raise ImageError if `source` is rejected."""


@dataclass(frozen=True)
class SeriesSelection:
    """Whether `source` is `used`, and the `reason`.

    Each file or study has one representative selection, which is `used`, `refused` or `skipped`.

    Attributes:
        refused: the file or study has nothing that can be used.
        skipped: it has a usable scan, but none of the requested phase.
        alternatives: the series to try, in order, if `source` is refused later.
        rejected: the cause for each series that might have been preferred, but is faulty.
        study: all series of its study.
    """

    source: Scan
    used: bool
    reason: str
    refused: bool = False
    skipped: bool = False
    alternatives: tuple[Scan, ...] = ()
    rejected: tuple[tuple[Scan, str], ...] = ()
    study: tuple[Series, ...] = ()

    @property
    def is_representative(self) -> bool:
        return self.used or self.refused or self.skipped


class SeriesSelector:
    """Selects each image file, and one series of each DICOM study.

    Args:
        modality: that of the model; "" accepts any.
        phase: one of `AORTA_HU`; only a scan of that phase is used. Without it, a study's
            non-contrast CT series is preferred, then its portal one.
        phase_estimator: without it, series are ranked by their headers only.

    Raises:
        UsageError: `phase` is unknown.
    """

    def __init__(
        self,
        modality: str = "",
        phase: str | None = None,
        phase_estimator: PhaseEstimator | None = None,
    ) -> None:
        if phase is not None and phase not in AORTA_HU:
            raise UsageError(f"unknown phase {phase}; use {', '.join(AORTA_HU)}")
        self.modality = modality
        self.phase = phase
        self.phase_estimator = phase_estimator

    def __call__(self, inputs: Inputs) -> list[SeriesSelection]:
        selections: dict[Path, SeriesSelection] = {}
        discovered = ranks.run_on_main_process(
            lambda: discover_inputs(inputs, self.modality.upper() != "CT")
        )
        for group in ranks.distributed_map(self.select_scans, discovered, "Selecting scans"):
            for selection in group:
                if selection.used or Path(selection.source) not in selections:
                    selections[Path(selection.source)] = selection
        return list(selections.values())

    def select_scans(self, discovered: DiscoveredInput) -> list[SeriesSelection]:
        """Return a selection for each scan in `discovered`, the representative one first."""
        if isinstance(discovered, ImageError):
            return [SeriesSelection(Path(discovered.path), False, discovered.cause, refused=True)]
        if not isinstance(discovered, list):
            return self._select_candidate([discovered], ())
        candidates, excluded = rank_series(discovered, self.modality)
        selections = self._select_candidate(candidates, discovered) if candidates else []
        selections += [SeriesSelection(series, False, cause) for series, cause in excluded.items()]
        first, *others = selections
        first = replace(first, study=tuple(discovered), refused=not (first.used or first.skipped))
        if others and not first.used:
            reasons = "; ".join(
                f"{describe_series(item.source)}: {item.reason}" for item in selections
            )
            first = replace(first, reason=f"its study has no series to use ({reasons})")
        return [first, *others]

    def _select_candidate(
        self, candidates: Sequence[Scan], study: Sequence[Series]
    ) -> list[SeriesSelection]:
        faults = {scan: cause for scan in candidates if (cause := _find_fault(scan, study))}
        readable = [scan for scan in candidates if scan not in faults]
        compared = [scan for scan in readable if not _is_reformat(scan)] or readable
        measurements: dict[Scan, PhaseMeasurement] = {}
        if self.phase_estimator and self._needs_measurement(self.phase_estimator, compared):
            for scan in compared:
                try:
                    measurements[scan] = self.phase_estimator.measure_scan(scan)
                except ImageError as error:
                    faults[scan] = format_cause(error, scan)
        ordered = _sort_by_measurement(measurements)
        ordered += [scan for scan in readable if scan not in measurements and scan not in faults]
        notes = {scan: self._describe_phase(value) for scan, value in measurements.items()}
        accepted = [scan for scan in ordered if self._has_phase(measurements.get(scan))]

        reasons = dict(faults)
        for scan in ordered:
            is_outranked = scan in accepted or scan not in measurements
            prefix = f"ranks below {describe_series(accepted[0])}" if accepted else None
            parts = (prefix if is_outranked else None, _get_drawback(scan), notes.get(scan))
            reasons[scan] = ": ".join(filter(None, parts))
        rejected = [(scan, cause) for scan, cause in faults.items() if not _is_reformat(scan)]
        if accepted:
            best = accepted[0]
            summary = f"the best of {len(candidates)} eligible series" if candidates[1:] else None
            summary = (summary or "the only eligible series") if study else None
            parts = (summary, _get_drawback(best) if study else None, notes.get(best))
            first = SeriesSelection(best, True, ": ".join(filter(None, parts)) or "given")
            first = replace(first, alternatives=tuple(accepted[1:]), rejected=tuple(rejected))
        else:
            # A faulty series might have had the phase, and a scan without abdomen has none.
            is_skipped = not rejected and any(value.organ_ml for value in measurements.values())
            best = ordered[0] if is_skipped else next(iter(reasons))
            first = SeriesSelection(best, False, reasons[best], not is_skipped, is_skipped)
        return [
            first,
            *(SeriesSelection(scan, False, reasons[scan]) for scan in candidates if scan != best),
        ]

    def _needs_measurement(self, estimator: PhaseEstimator, scans: Sequence[Scan]) -> bool:
        is_ambiguous = len(scans) > 1 and self.modality.upper() == "CT"
        return bool(self.phase) or (is_ambiguous and estimator.has_aorta_label)

    def _has_phase(self, measurement: PhaseMeasurement | None) -> bool:
        if not (self.phase and self.phase_estimator):
            return True
        low, high = AORTA_HU[self.phase]
        return measurement is not None and low <= measurement.aorta_hu < high

    def _describe_phase(self, measurement: PhaseMeasurement) -> str:
        if not measurement.organ_ml:
            return "shows no abdomen"
        if math.isnan(measurement.aorta_hu):
            return "no aorta was detected, so its phase is unknown"
        negation = "" if self._has_phase(measurement) else "not "
        phase = self.phase or classify_phase(measurement.aorta_hu)
        return f"{negation}{phase} (aorta {measurement.aorta_hu:.0f} HU)"


def _sort_by_measurement(measurements: Mapping[Scan, PhaseMeasurement]) -> list[Scan]:
    """Sort by phase and by coverage of the organs; ties keep the order of the headers."""
    largest_ml = max((value.organ_ml for value in measurements.values()), default=0)

    def get_sort_key(scan: Scan) -> tuple[bool, int, bool]:
        measurement = measurements[scan]
        phase = None if math.isnan(measurement.aorta_hu) else classify_phase(measurement.aorta_hu)
        return (
            measurement.organ_ml < _MIN_COVERAGE * largest_ml,
            _PHASE_PRIORITY.index(phase),
            measurement.organ_ml < _SIMILAR_COVERAGE * largest_ml,
        )

    return sorted(measurements, key=get_sort_key)


def _find_fault(scan: Scan, study: Sequence[Series]) -> str | None:
    """Return the cause if the headers alone show that `scan` cannot be read."""
    if not isinstance(scan, Series):
        return None
    try:
        scan.compute_grid()
    except ImageError as error:
        return format_cause(error, scan)
    other = next(filter(scan.is_continued_by, study), None)
    return None if other is None else f"only part of its series; more is in {other.path}"


def _is_reformat(scan: Scan) -> bool:
    return isinstance(scan, Series) and get_geometry_drawback(scan) is not None


def _get_drawback(scan: Scan) -> str | None:
    return get_drawback(scan) if isinstance(scan, Series) else None


def describe_series(scan: Scan) -> str:
    """Return the series number or the file name of `scan`, for messages."""
    return f"series {scan.metadata.number}" if isinstance(scan, Series) else scan.name


def format_cause(error: ImageError, source: Source) -> str:
    """Return the message of `error`, without the path if that is `source`."""
    return error.cause if Path(error.path) == Path(source) else str(error)

"""Measure one scan's labels for its report and its preview."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from shared_ops.images.geometry import Box
from shared_ops.io.field_of_view import sample_field_of_view
from shared_ops.io.volume import Volume
from shared_ops.measurements.diameter import Diameter
from shared_ops.measurements.structures import format_sides, measure_structures
from shared_ops.quality_control.status import (
    ABSENT,
    CUT_OFF,
    OK,
    Evidence,
    format_status_flag,
    get_status_fields,
)
from shared_ops.quality_control.truncation import find_cut_off_labels
from shared_ops.utils.errors import UsageError
from shared_ops.visualization.preview import draw_diameter, draw_preview

# Equal values mean that an edit has left the structure's mask unchanged.
_FINGERPRINT_COLUMNS = ("volume_ml", "mean_intensity", "sd_intensity")


class Measurement:
    """A task's check or measurement. `ResultWriter` lists it in `measurements`."""

    def measure_structures(self, result: "ScanMeasurements") -> None:
        """Add to the `rows`, `evidence` or `scan_fields` of `result`, before statuses are set."""

    def summarize_rows(self, result: "ScanMeasurements") -> None:
        """Add to the `scan_fields` of `result`, after statuses are set."""


def load_measurement(name: str) -> Measurement:
    """Instantiate the `Measurement` at `shared_ops.tasks.<name>`, or raise UsageError.

    Reports store these names, because `shiftseg measure` runs without a bundle. A report is data,
    so a name cannot refer to any other code.
    """
    if match := re.fullmatch(r"(\w+)\.(\w+)", str(name)):
        with suppress(ModuleNotFoundError):
            candidate = getattr(import_module(f"shared_ops.tasks.{match[1]}"), match[2], None)
            if isinstance(candidate, type) and issubclass(candidate, Measurement):
                return candidate()
    raise UsageError(
        f"unknown measurement {name!r}; expected TASK.CLASS, a Measurement in shared_ops.tasks"
    )


def get_ct_window(settings: Mapping[str, Any]) -> Sequence[float] | None:
    """Return the HU window in a report's `settings`, or None if the modality is not CT."""
    return settings["window"] if settings["modality"].upper() == "CT" else None


class ScanMeasurements:
    """Measures each structure into `rows`, and collects the `evidence` for its status.

    Args:
        names: of the structures, by their id in `labels`.
        ct_window: the HU range of the preview; None if `scan` is not a CT.
        measurements: those of the task, which run in order.
        scanned_box: the part of `scan` without blank slices. None for a crop model, whose
            postprocessing detects truncation.
        quality: by label id; None for an edited mask.
        flags: those of the report.
        has_both_sides: `names` has a `left_` and a `right_` version of each structure.
    """

    def __init__(
        self,
        scan: Volume,
        labels: np.ndarray,
        names: Mapping[int, str],
        ct_window: Sequence[float] | None,
        measurements: Sequence[Measurement],
        scanned_box: Box | None,
        quality: Mapping[int, float | None] | None,
        flags: Collection[str] = (),
        has_both_sides: bool = False,
    ) -> None:
        self.scan = scan
        self.labels = labels
        self.names = names
        self.ct_window = ct_window
        self.quality = quality
        self.flags = flags
        self.has_both_sides = has_both_sides
        self.diameter: Diameter | None = None
        self.scan_fields: dict[str, Any] = {}
        field = sample_field_of_view(scan, labels, scanned_box) if scanned_box else None
        self.field_of_view = field
        edge_labels = find_cut_off_labels(field) if field else ()
        self.rows = measure_structures(
            scan, labels, names, edge_labels, field.padding_values if field else ()
        )
        self.evidence = {
            row["label"]: Evidence(row["status"] == CUT_OFF, review_reasons=scan.review_reasons)
            for row in self.rows
        }
        self._measurements = measurements
        for measurement in self._measurements:
            measurement.measure_structures(self)

    def restore_evidence(self, records: Sequence[Mapping[str, Any]], is_outdated: bool) -> None:
        """Apply the stored `records` of `serialize_evidence`, which describe the model's mask.

        An unchanged structure gets its stored evidence, which may depend on structures and
        probabilities that were not written. An edited one keeps the part about the scan.

        Args:
            is_outdated: other code wrote `records`, so the current checks add to them.
        """
        rows = {row["label"]: row for row in self.rows}
        for record in records:
            label = record["label"]
            reasons = tuple(record["review_reasons"])
            stored = Evidence(record["is_cut_off"], record["is_outside_scan"], reasons)
            if record["fingerprint"] == _get_fingerprint(rows[label]):
                self.evidence[label] = stored | self.evidence[label] if is_outdated else stored
            else:
                self.evidence[label] |= stored.drop_mask_evidence()

    def serialize_evidence(self, written_ids: Mapping[int, int]) -> list[dict[str, Any]]:
        """Return a JSON record per label in `written_ids`; call it before `finalize_rows`."""
        return [
            {"label": written_ids[row["label"]], "fingerprint": _get_fingerprint(row)}
            | asdict(self.evidence[row["label"]])
            for row in self.rows
            if row["label"] in written_ids
        ]

    def finalize_rows(self, label_ids: Collection[int]) -> None:
        """Set each row's status and quality, and keep only the rows of `label_ids`."""
        for row in self.rows:
            is_detected = row["status"] != ABSENT
            quality = self.quality.get(row["label"]) if self.quality and is_detected else None
            row |= get_status_fields(self.evidence[row["label"]], is_detected)
            row["quality"] = quality and round(quality, 3)
        for measurement in self._measurements:
            measurement.summarize_rows(self)
        self.rows = [row for row in self.rows if row["label"] in label_ids]

    def get_report_fields(self, notes: Sequence[str]) -> dict[str, Any]:
        """Return fields of the report. Its flags are `notes`, and each status that is not ok."""
        status_flags = [format_status_flag(row) for row in self.rows if row["status"] != OK]
        return {"structures": self.rows, "flags": [*notes, *status_flags], **self.scan_fields}

    def save_preview(self, labels: np.ndarray, name: str, path: Path) -> None:
        """Write a PNG of `labels`, which has the ids of `rows`, with `name` in its title."""
        sides = self.scan_fields.get("sides")
        title = f"{name}: {format_sides(sides)}" if sides else name
        image = draw_preview(self.scan, labels, self.rows, self.ct_window, title)
        if self.ct_window and self.diameter and any("diameter_mm" in row for row in self.rows):
            draw_diameter(image, self.scan, self.diameter, self.ct_window)
        image.save(path, compress_level=1)


def _get_fingerprint(row: Mapping[str, Any]) -> list[float | None]:
    return [row[column] for column in _FINGERPRINT_COLUMNS]

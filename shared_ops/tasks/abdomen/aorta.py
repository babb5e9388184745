"""The aorta's diameter, and the contrast phase that its attenuation indicates."""

from shared_ops.images.phases import classify_phase
from shared_ops.measurements.diameter import measure_largest_diameter
from shared_ops.outputs.scan_measurements import Measurement, ScanMeasurements
from shared_ops.quality_control.status import UNCERTAIN_DIAMETER, Evidence

_UNCERTAIN_REASON = f"{UNCERTAIN_DIAMETER}: the widest section is at an end or a bifurcation"


class AortaMeasurement(Measurement):
    """Adds `diameter_mm` to the row of the label `aorta` in a CT, and `phase` to the report."""

    def measure_structures(self, result: ScanMeasurements) -> None:
        row = next((row for row in result.rows if row["structure"] == "aorta"), None)
        if not (result.ct_window and row) or row["median_intensity"] is None:
            return
        result.scan_fields["phase"] = classify_phase(row["median_intensity"])
        diameter = measure_largest_diameter(result.labels == row["label"], result.scan.grid)
        result.diameter = diameter
        row["diameter_mm"] = diameter and round(diameter.mm, 1)
        if diameter and diameter.is_uncertain:
            result.evidence[row["label"]] |= Evidence(review_reasons=(_UNCERTAIN_REASON,))

"""Compare the left and the right hippocampus of a head."""

from collections.abc import Mapping, Sequence
from typing import Any

from shared_ops.outputs.scan_measurements import Measurement, ScanMeasurements
from shared_ops.quality_control.status import ABSENT, CUT_OFF, OK, OUTSIDE_SCAN, REVIEW

_STATUS_PRECEDENCE = (REVIEW, OUTSIDE_SCAN, CUT_OFF, ABSENT, OK)


class SideComparison(Measurement):
    """Adds `sides` to the report: both volumes, and left minus right in percent of their mean.

    The asymmetry is None unless every row is `ok`. A side's volume is None if one of its
    structures is outside the scan.
    """

    def summarize_rows(self, result: ScanMeasurements) -> None:
        if not result.has_both_sides:
            return
        left_ml = _sum_side_volume(result.rows, "left_")
        right_ml = _sum_side_volume(result.rows, "right_")
        status = min((row["status"] for row in result.rows), key=_STATUS_PRECEDENCE.index)
        asymmetry = None
        if status == OK and left_ml and right_ml:
            asymmetry = round(200 * (left_ml - right_ml) / (left_ml + right_ml), 1)
        result.scan_fields["sides"] = {
            "left_ml": left_ml,
            "right_ml": right_ml,
            "asymmetry_percent": asymmetry,
            "status": status,
        }


def _sum_side_volume(rows: Sequence[Mapping[str, Any]], prefix: str) -> float | None:
    volumes = [row["volume_ml"] for row in rows if row["structure"].startswith(prefix)]
    return None if None in volumes else round(sum(volumes), 3)

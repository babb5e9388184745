"""Build the rows of `volumes.csv`, including the user's columns from input lists."""

from collections.abc import Mapping, Sequence
from typing import Any

from shared_ops.io.layout import Report
from shared_ops.io.protocol import BIDS_COLUMNS, PROTOCOL_COLUMNS
from shared_ops.io.tables import prefix_reserved_columns
from shared_ops.outputs.manifest import CohortManifest
from shared_ops.outputs.result_ownership import get_report_identity

Row = dict[str, Any]
_REPORT_COLUMNS = ("source", "phase", "intracranial_ml", "intracranial_note")
COLUMNS = (
    *("scan", "label", "structure", "status", "volume_ml", "mean_intensity", "sd_intensity"),
    *("quality", "median_intensity", "eroded_mean_intensity", "eroded_median_intensity"),
    *("eroded_sd_intensity", "diameter_mm", "edited", "cause", *_REPORT_COLUMNS, "weights_sha256"),
    *("voxel_mm", *PROTOCOL_COLUMNS, *BIDS_COLUMNS),
)


def build_volume_table(
    reports: Sequence[Report], failures: Mapping[str, str], manifest: CohortManifest
) -> tuple[list[str], list[Row]]:
    """Return the columns and rows: one per structure, or per failed, skipped or excluded scan."""
    rows = [row for report in reports for row in _build_report_rows(report, manifest.excluded)]
    for status, causes in (("failed", failures), ("skipped", manifest.skipped)):
        for source, cause in sorted(causes.items()):
            rows.append({"source": source, "status": status, "cause": cause})
    # A user's column overrides a column that is only parsed from a BIDS file name.
    reserved_columns = set(COLUMNS) - set(BIDS_COLUMNS)
    user_cells = {
        source: prefix_reserved_columns(manifest.listed.get(source, {}), reserved_columns)
        for source in dict.fromkeys(row["source"] for row in rows)
    }
    user_columns = (column for cells in user_cells.values() for column in cells)
    rows = [manifest.facts.get(row["source"], {}) | row | user_cells[row["source"]] for row in rows]
    return list(dict.fromkeys([*COLUMNS, *user_columns])), rows


def _build_report_rows(report: Report, excluded: Mapping[str, str]) -> list[Row]:
    scan_cells = {key: report.get(key) for key in ("scan", *_REPORT_COLUMNS)}
    scan_cells["weights_sha256"] = report["versions"]["weights_sha256"]
    scan_cells["voxel_mm"] = " x ".join(f"{mm:.3g}" for mm in report["spacing_mm"])
    scan_cells["edited"] = "yes" if report.get("edited") else "no"
    if get_report_identity(report) in excluded:
        scan_cells |= {"status": "excluded", "cause": excluded[get_report_identity(report)]}
        return [scan_cells | {"intracranial_ml": None}]
    return [scan_cells | row for row in report["structures"]]

"""Write `index.html`: a cohort's failures, volume histograms and previews."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from shared_ops.io import layout
from shared_ops.io.pseudonyms import has_pseudonym
from shared_ops.measurements.structures import format_sides, format_volume
from shared_ops.metrics.quality import compute_scan_quality
from shared_ops.quality_control.status import OK, REVIEW, STRUCTURE_STATUSES
from shared_ops.utils.errors import UsageError
from shared_ops.visualization.colours import get_colour
from shared_ops.visualization.page import PAGE_PREFIX, write_template

_BIN_COUNT = 24
_MAX_BAR_HEIGHT = 30


def check_page_replaceable(output_directory: Path) -> None:
    """Raise `UsageError` if `output_directory` has an index page that shiftseg did not write."""
    path = output_directory / layout.INDEX_FILE
    if path.exists() and not path.read_bytes().startswith(PAGE_PREFIX.encode()):
        raise UsageError(
            f"{path}: not written by shiftseg; move it or choose another output directory"
        )


def write_cohort_page(
    output_directory: Path,
    reports: Sequence[layout.Report],
    failures: Mapping[str, str],
    excluded_count: int = 0,
    skipped: Mapping[str, str] | None = None,
) -> None:
    """Write the page atomically. `failures` and `skipped` map a stored source to its cause."""
    skipped = skipped or {}
    rows_by_structure = defaultdict(list)
    for report in reports:
        for row in report["structures"]:
            rows_by_structure[row["label"], row["structure"]].append(row)
    # Like a pseudonymised input path, the output directory's name may identify a patient.
    sources = [*(report["source"] for report in reports), *failures, *skipped]
    is_pseudonymised = any(map(has_pseudonym, sources))
    with layout.atomic_directory(output_directory, output_directory) as staging_directory:
        write_template(
            staging_directory / layout.INDEX_FILE,
            "cohort.html",
            title="shiftseg"
            if is_pseudonymised
            else f"shiftseg: {output_directory.resolve().name}",
            scans=[_summarize_scan(report) for report in sorted(reports, key=_get_sort_key)],
            histograms=[
                _compute_histogram(*key, rows) for key, rows in sorted(rows_by_structure.items())
            ],
            failures=sorted(failures.items()),
            skipped=sorted(skipped.items()),
            review_count=sum(map(needs_review, reports)),
            excluded_count=excluded_count,
            bin_count=_BIN_COUNT,
            volumes_file=layout.VOLUMES_FILE,
            failures_file=layout.FAILURES_FILE,
        )


def needs_review(report: layout.Report) -> bool:
    """Return whether any structure in `report` has the status `review`."""
    return any(row["status"] == REVIEW for row in report.get("structures", ()))


def _get_sort_key(report: layout.Report) -> tuple[bool, float]:
    quality = 1 if report.get("edited") else compute_scan_quality(report["structures"])
    return not needs_review(report), quality


def _compute_histogram(label: int, name: str, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    status_counts = Counter(row["status"] for row in rows)
    notes = [
        f"{status_counts[status]:,} {status}"
        for status in STRUCTURE_STATUSES
        if status in status_counts
    ]
    bar_heights = []
    axis_limits = []
    if volumes := [row["volume_ml"] for row in rows if row["status"] == OK]:
        counts, edges = np.histogram(volumes, _BIN_COUNT)
        bar_heights = np.ceil(_MAX_BAR_HEIGHT * counts / counts.max()).astype(int).tolist()
        axis_limits = [format_volume(edges[0]), format_volume(edges[-1])]
        notes.insert(0, f"median {format_volume(float(np.median(volumes)))}")
    return {
        "name": name.replace("_", " "),
        "colour": tuple(get_colour(label).tolist()),
        "bar_heights": bar_heights,
        "axis_limits": axis_limits,
        "caption": ", ".join(notes),
    }


def _summarize_scan(report: layout.Report) -> dict[str, Any]:
    rows = report["structures"]
    status = "Edited" if report.get("edited") else f"Quality {compute_scan_quality(rows):.2f}"
    return {
        "name": report["scan"],
        "status": f"{status}, needs review" if needs_review(report) else status,
        "preview_url": f"./{quote(os.fsencode(report['scan']))}/{layout.PREVIEW_FILE}",
        "details": [
            format_sides(report["sides"]) if "sides" in report else "",
            ", ".join(_format_structure(row) for row in rows if row["volume_ml"]),
            "; ".join(report["flags"]),
            report["source"],
        ],
    }


def _format_structure(row: Mapping[str, Any]) -> str:
    quality = "" if row.get("quality") is None else f" ({row['quality']:.2f})"
    return f"{row['structure'].replace('_', ' ')} {format_volume(row['volume_ml'])}{quality}"

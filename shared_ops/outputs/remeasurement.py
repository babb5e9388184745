"""Measure a stored mask again, after an edit or a change of the code."""

import sys
from pathlib import Path

from tqdm import tqdm

from shared_ops.bundling.migrations import get_format_1_measurements
from shared_ops.images.geometry import Box
from shared_ops.io import layout
from shared_ops.io.checks import check_labels
from shared_ops.io.code_hash import hash_bundle_code
from shared_ops.io.field_of_view import find_field_of_view
from shared_ops.io.reader import read_labels_like
from shared_ops.io.volume import Volume
from shared_ops.outputs.mask_exports import refresh_mask_exports
from shared_ops.outputs.result_ownership import is_edited, read_reported_scan
from shared_ops.outputs.scan_measurements import ScanMeasurements, get_ct_window, load_measurement
from shared_ops.quality_control.status import CUT_OFF, Evidence, format_status_flag
from shared_ops.utils.errors import UsageError
from shared_ops.utils.files import compute_file_hash
from shared_ops.utils.image_errors import ImageError, wrap_read_errors

EDITED_FLAG = "the mask was edited; any probability maps are the model's"
# Flags of format-1 reports.
_LEGACY_FLAGS = (
    "the mask was edited; any other masks and maps are the model's",
    "aorta: widest at an end or a fork, so look at its diameter",
)


def remeasure_scan(directory: Path, report: layout.Report) -> None:
    """Update the `report`, preview and exports in `directory` if its mask or the code has changed.

    Raises:
        ImageError: the mask or its scan cannot be read, or they do not match.
    """
    path = directory / layout.get_mask_filename(report["scan"])
    preview = directory / layout.PREVIEW_FILE
    with wrap_read_errors(path):
        digest = compute_file_hash(path)
        files = layout.get_report_files(report)
    is_measured = digest == report.get("measured") and preview.exists()
    is_outdated = report.get("measured_code_sha256") != hash_bundle_code()
    if is_measured and not is_outdated:
        return
    try:
        if preview.exists() and is_edited(preview, report):
            raise ImageError(
                preview, "was edited and would be replaced; move it to another directory"
            )
        scan = read_reported_scan(report)
    except ImageError as error:
        if not is_measured:
            raise
        # Only the code has changed, and the stored measurements still describe this mask.
        tqdm.write(
            f"warning: {directory}: keeps its earlier measurements: {error}", file=sys.stderr
        )
        return
    settings = report["settings"]
    settings.setdefault("measurements", get_format_1_measurements(settings["window"]))
    try:
        measurements = [load_measurement(name) for name in settings["measurements"]]
    except UsageError as error:
        raise ImageError(directory / layout.REPORT_FILE, str(error)) from error
    stored_rows = {row["label"]: row for row in report["structures"]}
    mask = read_labels_like(path, scan)
    check_labels(mask, scan, stored_rows)
    has_edits = is_edited(path, report)
    names = {label: row["structure"] for label, row in stored_rows.items()}
    if "aorta" in names.values():
        report.pop("phase", None)
    # With a subset of the structures, the volume of a side would be incomplete.
    has_all_labels = list(names) == list(range(1, len(names) + 1))
    has_both_sides = bool(report.pop("sides", None)) and has_all_labels
    quality = {label: row.get("quality") for label, row in stored_rows.items()}
    box = _get_scanned_box(report, scan)
    result = ScanMeasurements(
        scan,
        mask.array,
        names,
        get_ct_window(settings),
        measurements,
        box,
        None if has_edits else quality,
        report["flags"],
        has_both_sides,
    )
    if "evidence" in report:
        result.restore_evidence(report["evidence"], is_outdated)
    elif not has_edits:
        for label, row in stored_rows.items():
            result.evidence[label] |= Evidence(is_cut_off=row["status"] == CUT_OFF)
    evidence = result.serialize_evidence({label: label for label in names})
    result.finalize_rows(names)
    stale_flags = {EDITED_FLAG, *_LEGACY_FLAGS, *map(format_status_flag, stored_rows.values())}
    notes = [flag for flag in report["flags"] if flag not in stale_flags]
    notes += [EDITED_FLAG] if has_edits else []
    if is_outdated and not has_edits:
        report["evidence"] = evidence
    with layout.atomic_directory(directory, directory.parent) as staging_directory:
        if has_edits or report.get("edited"):
            files |= refresh_mask_exports(scan, mask.array, report, directory, staging_directory)
        title = report["scan"] + (" (edited)" if has_edits else "")
        result.save_preview(mask.array, title, staging_directory / preview.name)
        files |= {preview.name: compute_file_hash(staging_directory / preview.name)}
        state = {"files": files, "measured": digest, "edited": has_edits}
        state["measured_code_sha256"] = hash_bundle_code()
        layout.write_report(staging_directory, report | result.get_report_fields(notes) | state)


def _get_scanned_box(report: layout.Report, scan: Volume) -> Box | None:
    if "scanned_box" in report:
        return tuple(slice(*side) for side in report["scanned_box"]) or None
    window = get_ct_window(report["settings"])
    return find_field_of_view(scan, window[0]) if window else None

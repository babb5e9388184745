"""Write the tables and the index page of an output directory, merged across runs."""

import sys
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from shared_ops.images.phases import AORTA_HU
from shared_ops.io import layout
from shared_ops.io.dicom.discovery import get_container_path, get_scan_identity, split_key
from shared_ops.io.files import is_image_name, is_zip
from shared_ops.io.layout import FAILURE_COLUMNS, Report
from shared_ops.io.pseudonyms import redact_strings, resolve_path
from shared_ops.io.tables import check_replaceable, read_table, write_table
from shared_ops.outputs.cohort_page import check_page_replaceable, write_cohort_page
from shared_ops.outputs.manifest import CohortManifest
from shared_ops.outputs.result_ownership import find_reports_with_masks, get_report_identity
from shared_ops.outputs.volume_table import COLUMNS, build_volume_table
from shared_ops.utils.image_errors import ImageError
from shared_ops.utils.types import DataDict

SIDE_COLUMNS = ("scan", "left_ml", "right_ml", "asymmetry_percent", "status")
_MAX_PRINTED_NAMES = 10


def check_cohort_files(output_directory: Path) -> None:
    """Raise `UsageError` if `write_cohort_files` would overwrite a user's file."""
    previous_headers = CohortManifest.read(output_directory).headers
    check_replaceable(output_directory / layout.VOLUMES_FILE, COLUMNS, *previous_headers)
    check_replaceable(output_directory / layout.SIDES_FILE, SIDE_COLUMNS)
    check_replaceable(output_directory / layout.FAILURES_FILE, FAILURE_COLUMNS)
    check_page_replaceable(output_directory)


def record_run(
    output_directory: Path,
    scans: Sequence[DataDict],
    results: Collection[Path],
    failures: Mapping[Path, str],
    weights_sha256: str,
) -> None:
    """Merge a run into the cohort files, and warn if they then mix contrast phases.

    Args:
        scans: the entries of `find_scans`.
        results, failures: the paths of the finished scans, and the message of each failed one.
    """
    has_skipped = any("skipped" in scan for scan in scans)
    if not (
        results
        or has_skipped
        or len(failures) > 1
        or (output_directory / layout.VOLUMES_FILE).exists()
    ):
        return
    with layout.lock_directory(output_directory):
        manifest = CohortManifest.read(output_directory)
        renamed_sources = _get_renamed_sources(scans)
        manifest.rename_sources(renamed_sources)
        manifest.add_scans(scans, weights_sha256)
        reports = [
            _migrate_report(output_directory, report, renamed_sources)
            for report in find_reports_with_masks(output_directory)
        ]
        causes = {
            renamed_sources.get(source, source): cause
            for source, cause in read_failures(output_directory).items()
        }
        sources_with_result = {report["source"] for report in reports}
        finished_scans = [
            scan for scan in scans if "skipped" in scan or Path(scan["image"]) in results
        ]
        causes = _drop_resolved_failures(causes, finished_scans, sources_with_result)
        for scan in scans:
            path = Path(scan["image"])
            if path in failures:
                # A study has one row, regardless of which series was selected.
                for source in set(scan["study_sources"]) - sources_with_result:
                    causes.pop(source, None)
                cause = failures[path].removeprefix(f"{path}: ")
                causes[scan["source"]] = redact_strings(cause, scan["redactions"])
            for series, cause in scan["rejected"]:
                # The previous result of a series that is now rejected is stale.
                if (
                    source := redact_strings(str(Path(series)), scan["redactions"])
                ) in sources_with_result:
                    causes[source] = redact_strings(cause, scan["redactions"])
        _warn_about_mixed_phases(write_cohort_files(output_directory, manifest, causes, reports))


def _get_renamed_sources(scans: Sequence[DataDict]) -> dict[str, str]:
    """Map the paths that an earlier run may have stored unredacted to their stored form."""
    renamed_sources = {str(Path(scan["image"])): scan["source"] for scan in scans}
    renamed_sources |= {get_scan_identity(scan["image"]): scan["identity"] for scan in scans}
    return {path: stored for path, stored in renamed_sources.items() if path != stored}


def _migrate_report(
    output_directory: Path, report: Report, renamed_sources: Mapping[str, str]
) -> Report:
    fields = {
        key: renamed_sources[report[key]]
        for key in ("source", "identity")
        if report.get(key) in renamed_sources
    }
    if fields:
        report = report | fields | {"report_format": layout.REPORT_FORMAT}
        with layout.atomic_directory(
            output_directory / report["scan"], output_directory
        ) as staging_directory:
            layout.write_report(staging_directory, report)
    return report


def write_cohort_files(
    output_directory: Path,
    manifest: CohortManifest,
    causes: Mapping[str, str],
    reports: Sequence[Report],
) -> list[Report]:
    """Write the manifest, the tables and the page. Return the `reports` that they include.

    Args:
        causes: the failure cause by stored source. A previous result of a failed or skipped scan
            is omitted.
    """
    omitted = {*causes, *manifest.skipped}
    reports = [
        report
        for report in reports
        if omitted.isdisjoint([report["source"], get_report_identity(report)])
    ]
    header, rows = build_volume_table(reports, causes, manifest)
    if header not in manifest.headers:
        manifest.headers.append(header)
    manifest.write(output_directory)
    write_table(output_directory / layout.VOLUMES_FILE, header, rows)
    reports = [report for report in reports if get_report_identity(report) not in manifest.excluded]
    side_rows = [
        {"scan": report["scan"], **report["sides"]} for report in reports if "sides" in report
    ]
    failure_rows = [
        dict(zip(FAILURE_COLUMNS, pair, strict=True)) for pair in sorted(causes.items())
    ]
    optional_tables = (
        (layout.SIDES_FILE, SIDE_COLUMNS, side_rows),
        (layout.FAILURES_FILE, FAILURE_COLUMNS, failure_rows),
    )
    for name, columns, table in optional_tables:
        if table:
            write_table(output_directory / name, columns, table)
        else:
            (output_directory / name).unlink(missing_ok=True)
    write_cohort_page(output_directory, reports, causes, len(manifest.excluded), manifest.skipped)
    return reports


def _warn_about_mixed_phases(reports: Sequence[Report]) -> None:
    names_by_phase = defaultdict(list)
    for report in reports:
        names_by_phase[report.get("phase")].append(report["scan"])
    phases = [phase for phase in AORTA_HU if phase in names_by_phase]
    for phase in phases[1:]:
        names = names_by_phase[phase]
        listing = ", ".join(names[:_MAX_PRINTED_NAMES])
        if len(names) > _MAX_PRINTED_NAMES:
            listing += ", ..."
        print(
            f"warning: {layout.VOLUMES_FILE} mixes contrast phases: "
            f"{len(names_by_phase[phases[0]])} {phases[0]}, but {len(names)} {phase} ({listing}); "
            "filter on the column phase, or pass --phase",
            file=sys.stderr,
        )


def _is_source_present(source: str) -> bool:
    try:
        get_container_path(resolve_path(source))
    except ImageError:
        return False
    return True


def _drop_resolved_failures(
    causes: Mapping[str, str],
    finished_scans: Sequence[DataDict],
    sources_with_result: Collection[str],
) -> dict[str, str]:
    """Return the `causes` of inputs that still exist and that no finished scan supersedes."""
    paths = {Path(scan["source"]) for scan in finished_scans}
    locations = {split_key(path)[0] for path in paths}
    related = {Path(source) for scan in finished_scans for source in scan["study_sources"]}
    related |= {parent for path in paths for parent in path.parents}

    def is_resolved(source: str) -> bool:
        path = Path(source)
        if not _is_source_present(source) or (
            path in related and source not in sources_with_result
        ):
            return True
        location, key = split_key(path)
        if key:
            return path in paths or location in paths
        original = resolve_path(path)
        is_slice = original.is_file() and not (is_image_name(path.name) or is_zip(original))
        return path in locations or (is_slice and path.parent in locations)

    return {source: cause for source, cause in causes.items() if not is_resolved(source)}


def read_failures(output_directory: Path) -> dict[str, str]:
    """Return the cause of each failed scan, by its source as reports and tables store it."""
    return {
        row["source"]: row["cause"] for row in read_table(output_directory / layout.FAILURES_FILE)
    }


def read_unfinished_names(output_directory: Path) -> dict[str, str]:
    """Map the name of each failed or skipped scan that still exists to its stored source."""
    manifest = CohortManifest.read(output_directory)
    if not manifest.facts:
        return {}
    check_replaceable(output_directory / layout.FAILURES_FILE, FAILURE_COLUMNS)
    sources = [*read_failures(output_directory), *manifest.skipped]
    names = {manifest.facts.get(source, {}).get("scan"): source for source in sources}
    return {name: source for name, source in names.items() if name and _is_source_present(source)}

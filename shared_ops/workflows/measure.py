"""Recompute the tables, previews and index page of an output directory from its masks."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from shared_ops.io import layout
from shared_ops.io.path_lists import read_list, resolve_listed_path
from shared_ops.io.pseudonyms import PathRedactor, has_pseudonym, redact_strings, resolve_path
from shared_ops.outputs.cohort_page import needs_review
from shared_ops.outputs.cohort_tables import check_cohort_files, read_failures, write_cohort_files
from shared_ops.outputs.manifest import CohortManifest
from shared_ops.outputs.remeasurement import remeasure_scan
from shared_ops.outputs.result_ownership import find_reports_with_masks, get_report_identity
from shared_ops.utils.errors import UsageError
from shared_ops.utils.image_errors import ImageError

_NAME_COLUMNS = ("scan", "source", "path", "name")
_FAILURE_PREFIX = "cannot be measured: "


@dataclass(frozen=True)
class MeasurementResult:
    """The state of an output directory after `measure`.

    Attributes:
        scans, edited, excluded: the names of the measured, edited and excluded scans.
        failures: by source, why its mask could not be measured.
        unsegmented: by source, why it failed in an earlier run of `segment`.
        skipped: by source, why the options of an earlier run excluded it.
        review: the names of the scans that have a structure with the status `review`.
    """

    scans: list[str]
    edited: list[str]
    excluded: list[str]
    failures: dict[Path, str]
    unsegmented: dict[Path, str]
    skipped: dict[Path, str]
    review: list[str]


def measure(output_dir: str | Path, exclude: str | Path | None = None) -> MeasurementResult:
    """Measure each mask in `output_dir` that has changed. No mask is written.

    Args:
        exclude: a CSV list of scans to exclude, by name or source, with an optional reason. It
            applies until another list is passed.

    Raises:
        UsageError: `output_dir` contains no results, or `exclude` names an unknown scan.
    """
    output_directory = Path(output_dir)
    reports = {
        directory: report
        for directory in sorted(output_directory.glob("[!.]*/"))
        if (report := layout.read_report(directory))
    }
    if not reports:
        raise UsageError(
            f"{output_directory}: contains no shiftseg results; pass the -o of a segmentation"
        )
    check_cohort_files(output_directory)
    manifest = CohortManifest.read(output_directory)
    if exclude:
        manifest.excluded = _read_exclusions(Path(exclude), list(reports.values()), manifest)
    excluded = [
        report["scan"]
        for report in reports.values()
        if get_report_identity(report) in manifest.excluded
    ]
    # A scan that could not be segmented again still has its stale result.
    unsegmented = {
        source: cause
        for source, cause in read_failures(output_directory).items()
        if not cause.startswith(_FAILURE_PREFIX)
    }
    omitted = {*unsegmented, *manifest.skipped}
    failures = {}
    for directory, report in tqdm(reports.items(), "Measuring", leave=False, disable=None):
        try:
            if report["scan"] not in excluded and report["source"] not in omitted:
                remeasure_scan(directory, report)
        except ImageError as error:
            failures[report["source"]] = _FAILURE_PREFIX + _redact_error(
                error, report, output_directory
            )
            tqdm.write(f"error: {error}", file=sys.stderr)
    measured_reports = write_cohort_files(
        output_directory,
        manifest,
        unsegmented | failures,
        list(find_reports_with_masks(output_directory)),
    )
    return MeasurementResult(
        scans=[report["scan"] for report in measured_reports],
        edited=[report["scan"] for report in measured_reports if report.get("edited")],
        excluded=excluded,
        failures=_resolve_keys(failures),
        unsegmented=_resolve_keys(unsegmented),
        skipped=_resolve_keys(manifest.skipped),
        review=[report["scan"] for report in measured_reports if needs_review(report)],
    )


def _resolve_keys(causes: Mapping[str, str]) -> dict[Path, str]:
    return {resolve_path(source): cause for source, cause in causes.items()}


def _redact_error(error: ImageError, report: layout.Report, output_directory: Path) -> str:
    """Return the message to store. An error in the scan may quote identifying file names."""
    if not has_pseudonym(report["source"]):
        return str(error)
    path = Path(error.path)
    if path.parent != output_directory / report["scan"]:
        return "its scan is missing, unreadable or has changed since it was segmented"
    redactor = PathRedactor([report["source"]])
    replacements = redactor.get_replacements([resolve_path(report["source"])])
    return f"{path.name}: {redact_strings(error.cause, replacements)}"


def _read_exclusions(
    path: Path, reports: Sequence[layout.Report], manifest: CohortManifest
) -> dict[str, str]:
    header, rows = read_list(path, lambda row: not set(row).isdisjoint(_NAME_COLUMNS))
    columns = [name.lower() for name in header or ("scan", "reason")]
    sources = {source: source for source in manifest.facts}
    sources |= {cells["scan"]: source for source, cells in manifest.facts.items() if cells["scan"]}
    redactor = PathRedactor(manifest.facts)
    sources |= {
        report[key]: get_report_identity(report) for report in reports for key in ("source", "scan")
    }
    excluded = {}
    for row in rows:
        cells = dict(zip(columns, row, strict=False))
        name = next((cells[column] for column in _NAME_COLUMNS if cells.get(column)), "")
        lookup_keys = (
            name,
            name.removeprefix("'"),
            str(redactor.redact_path(resolve_listed_path(name, path))),
        )
        if not (source := next(filter(None, map(sources.get, lookup_keys)), None)):
            raise UsageError(f"{path}: the row {', '.join(row)} matches no scan name or source")
        excluded[source] = cells.get("reason", "")
    return excluded

"""`shiftseg abdomen`, `hippocampus` and `segment`, which differ in their default bundle."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from shared_ops.cli.arguments import (
    Subparsers,
    add_bundle_option,
    add_command,
    add_device_option,
    add_dry_run_option,
    add_flag,
    add_output_option,
    get_set_options,
)
from shared_ops.cli.printing import print_dry_run_summary, print_review_count
from shared_ops.io import layout

if TYPE_CHECKING:
    from shared_ops.workflows.segment import SegmentationResult

_SUMMARIES = {
    "abdomen": "Segment 13 abdominal organs in contrast-enhanced or non-contrast CT.",
    "hippocampus": "Segment the hippocampi in T1-weighted MRI: whole heads or crops.",
    "segment": "Segment scans with the bundle specified by --bundle.",
}
_COHORT_FILES = {
    "Volumes": layout.VOLUMES_FILE,
    "Left and right": layout.SIDES_FILE,
    "Failures": layout.FAILURES_FILE,
    "All scans": layout.INDEX_FILE,
}


def add_parser(subparsers: Subparsers) -> None:
    for name, summary in _SUMMARIES.items():
        parser = add_command(subparsers, name, summary, run_command, is_distributed=True)
        _add_input_arguments(parser, accepts_ct=name != "hippocampus")
        _add_output_arguments(parser)
        add_bundle_option(parser, required=name == "segment")
        add_device_option(parser)


def _add_input_arguments(parser: ArgumentParser, accepts_ct: bool) -> None:
    parser.add_argument(
        "inputs",
        nargs="+",
        type=Path,
        metavar="INPUT",
        help="NIfTI, NRRD or MetaImage file; DICOM directory or zip; or a directory or CSV list "
        "of these",
    )
    if accepts_ct:
        parser.add_argument(
            "--phase", help="select by contrast phase: noncontrast, contrast, portal or arterial"
        )
        add_flag(parser, "--situs-inversus", "accept a scan with the liver on the left")
    parser.add_argument(
        "--orientation", help="axis codes, such as LPS, for files whose header has no orientation"
    )
    add_dry_run_option(parser)


def _add_output_arguments(parser: ArgumentParser) -> None:
    add_output_option(parser)
    parser.add_argument("--structures", metavar="NAME,...", help="output only these structures")
    add_flag(parser, "--split", "also write a binary mask per structure")
    add_flag(parser, "--probabilities", "also write a probability map per structure")
    add_flag(parser, "--dicom-seg", "also write a DICOM Segmentation of each DICOM scan")
    parser.add_argument(
        "--key-file", type=Path, help="CSV file that links results to DICOM patient identifiers"
    )


def run_command(arguments: Namespace) -> int:
    from shared_ops.bundling.shipped import ABDOMEN, HIPPOCAMPUS
    from shared_ops.workflows.segment import plan, segment

    bundle = arguments.bundle or (HIPPOCAMPUS if arguments.command == "hippocampus" else ABDOMEN)
    options = get_set_options(arguments, "device", "phase", "orientation", "key_file")
    if arguments.dry_run:
        path, selections = plan(arguments.inputs, arguments.output_directory, bundle, **options)
        if skipped_count := sum(selection.skipped for selection in selections):
            print(f"Would skip {skipped_count} without a scan of the phase {arguments.phase}.")
        refused_count = sum(selection.refused for selection in selections)
        print_dry_run_summary(path, sum(selection.used for selection in selections), refused_count)
        return 1 if refused_count else 0
    options |= get_set_options(
        arguments, "situs_inversus", "structures", "split", "probabilities", "dicom_seg"
    )
    result = segment(arguments.inputs, arguments.output_directory, bundle, **options)
    _print_result(result, arguments.output_directory, options.get("phase"))
    return 1 if result.failures else 0


def _print_result(result: "SegmentationResult", output_directory: Path, phase: str | None) -> None:
    from shared_ops.measurements.structures import format_sides
    from shared_ops.outputs.cohort_page import needs_review

    scan_count = len(result.results) + len(result.failures) + len(result.skipped)
    if scan_count > 1 or result.kept or result.skipped:
        reused = f", {len(result.kept)} of them in an earlier run" if result.kept else ""
        print(f"Segmented {len(result.results)} of {scan_count} scans{reused}.")
    if result.skipped:
        print(f"Skipped {len(result.skipped)} without a scan of the phase {phase}.")
    reports = (layout.read_report(path) or {} for path in result.results.values())
    print_review_count(sum(map(needs_review, reports)))
    if len(result.results) == 1:
        (path,) = result.results.values()
        if sides := (layout.read_report(path) or {}).get("sides"):
            print(f"Hippocampi: {format_sides(sides)}")
        print(f"Preview: {path / layout.PREVIEW_FILE}" if path.is_dir() else f"Result: {path}")
    if result.results or result.skipped or scan_count > 1:
        for title, name in _COHORT_FILES.items():
            if (output_directory / name).is_file():
                print(f"{title}: {output_directory / name}")

"""`shiftseg measure`."""

from argparse import Namespace
from pathlib import Path

from shared_ops.cli.arguments import Subparsers, add_command
from shared_ops.cli.printing import print_review_count
from shared_ops.io.layout import FAILURES_FILE, VOLUMES_FILE


def add_parser(subparsers: Subparsers) -> None:
    summary = "Recompute measurements, previews and index.html from the masks in OUT."
    parser = add_command(subparsers, "measure", summary, run_command)
    parser.add_argument(
        "output_directory", type=Path, metavar="OUT", help="output directory of a segmentation"
    )
    parser.add_argument("--exclude", type=Path, metavar="LIST", help="CSV list of scans to exclude")


def run_command(arguments: Namespace) -> int:
    from shared_ops.workflows.measure import measure

    result = measure(arguments.output_directory, arguments.exclude)
    print(f"Measured {len(result.scans)} scans, {len(result.edited)} with an edited mask.")
    failed_count = len(result.failures) + len(result.unsegmented)
    print(
        f"Excluded: {len(result.excluded)}. Skipped: {len(result.skipped)}. Failed: {failed_count}."
    )
    print_review_count(len(result.review))
    if failed_count:
        print(f"Failures: {arguments.output_directory / FAILURES_FILE}")
    print(f"Volumes: {arguments.output_directory / VOLUMES_FILE}")
    return 1 if result.failures else 0

"""`shiftseg shift`."""

from argparse import Namespace
from pathlib import Path

from shared_ops.cli.arguments import Subparsers, add_command, add_device_option, add_output_option
from shared_ops.io.layout import REPORT_FILE


def add_parser(subparsers: Subparsers) -> None:
    summary = "Test for domain shift between two cohorts of T1-weighted scans."
    parser = add_command(subparsers, "shift", summary, run_command)
    for name in ("cohort_a", "cohort_b"):
        parser.add_argument(
            name, type=Path, metavar=name.upper(), help="directory of heads or crops"
        )
    add_output_option(parser, f"output directory for {REPORT_FILE}", required=False)
    add_device_option(parser)


def run_command(arguments: Namespace) -> int:
    from shared_ops.workflows.shift import shift

    output_directory = arguments.output_directory
    result = shift(arguments.cohort_a, arguments.cohort_b, output_directory, arguments.device)
    print(*result.format_lines(), sep="\n")
    if output_directory:
        print(f"Report: {output_directory / REPORT_FILE}")
    return 1 if result.failures else 0

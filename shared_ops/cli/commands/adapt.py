"""`shiftseg adapt abdomen` and `shiftseg adapt hippocampus`."""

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
    add_tracking_option,
    get_set_options,
)
from shared_ops.cli.printing import print_dry_run_summary

if TYPE_CHECKING:
    from shared_ops.adaptation.runner import AdaptationResult


def add_parser(subparsers: Subparsers) -> None:
    summary = "Adapt a model to unlabelled scans of your site (unsupervised domain adaptation)."
    parser = subparsers.add_parser("adapt", help=summary, description=summary)
    tasks = parser.add_subparsers(dest="task", required=True, metavar="TASK")
    for task_parser in (_add_abdomen_parser(tasks), _add_hippocampus_parser(tasks)):
        add_output_option(task_parser)
        add_tracking_option(task_parser)
        add_bundle_option(task_parser)
        add_device_option(task_parser)


def _add_abdomen_parser(tasks: Subparsers) -> ArgumentParser:
    summary = "Adapt to non-contrast CT, from pairs of contrast and non-contrast scans."
    parser = add_command(tasks, "abdomen", summary, run_abdomen_command, is_distributed=True)
    parser.add_argument(
        "pairs",
        nargs="+",
        type=Path,
        metavar="PAIRS",
        help="DICOM export, directory of studies with noncontrast* and contrast* scans, or CSV",
    )
    parser.add_argument("--steps", type=int, help="training steps of each of the two networks")
    parser.add_argument(
        "--leave-out",
        action="append",
        metavar="STUDY",
        help="hold out this study for validation; repeatable (default: every fourth)",
    )
    add_dry_run_option(parser)
    return parser


def _add_hippocampus_parser(tasks: Subparsers) -> ArgumentParser:
    summary = "Adapt to a new MRI scanner, from its T1-weighted scans."
    parser = add_command(tasks, "hippocampus", summary, run_hippocampus_command)
    parser.add_argument(
        "scans",
        nargs="+",
        type=Path,
        metavar="SCANS",
        help="target domain: heads, crops or directories of them; NAME=PATH for several sites",
    )
    parser.add_argument(
        "--source",
        type=Path,
        required=True,
        metavar="LABELLED",
        help="source domain: directory of labelled crops with a datalist",
    )
    parser.add_argument(
        "--steps", type=int, help="steps of each retraining; the GAN trains for twice as many"
    )
    add_flag(parser, "--self-training", "also train on the model's pseudo-labels for SCANS")
    return parser


def run_abdomen_command(arguments: Namespace) -> int:
    from shared_ops.workflows.adapt import adapt_abdomen, plan_pairs

    options = get_set_options(arguments, "bundle", "device")
    if arguments.dry_run:
        path, studies = plan_pairs(arguments.pairs, arguments.output_directory, **options)
        print_dry_run_summary(path, len(studies.cases), len(studies.failures))
        return 1 if studies.failures else 0
    options |= get_set_options(arguments, "steps", "leave_out", "track")
    result = adapt_abdomen(arguments.pairs, arguments.output_directory, **options)
    _print_result(result)
    return 1 if result.failures else 0


def run_hippocampus_command(arguments: Namespace) -> int:
    from shared_ops.workflows.adapt_hippocampus import adapt_hippocampus, parse_site_arguments

    options = get_set_options(arguments, "bundle", "device", "steps", "self_training", "track")
    sites = parse_site_arguments(arguments.scans)
    result = adapt_hippocampus(sites, arguments.source, arguments.output_directory, **options)
    _print_result(result)
    return 1 if result.failures else 0


def _print_result(result: "AdaptationResult") -> None:
    print(*result.verdict.format_lines(), sep="\n")
    print(f"Bundle: {result.bundle}")
    print(f"Report: {result.page}")

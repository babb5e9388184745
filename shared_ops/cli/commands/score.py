"""`shiftseg score`."""

from argparse import Namespace
from pathlib import Path

from shared_ops.cli.arguments import Subparsers, add_command, add_output_option
from shared_ops.cli.printing import print_table


def add_parser(subparsers: Subparsers) -> None:
    summary = "Evaluate masks against the ground truth: Dice, surface distance and volume error."
    parser = add_command(subparsers, "score", summary, run_command)
    parser.add_argument(
        "predicted", type=Path, metavar="PREDICTED", help="predicted mask, or a directory of them"
    )
    parser.add_argument(
        "truth", type=Path, metavar="TRUTH", help="ground truth mask, or a directory of them"
    )
    add_output_option(parser, "output directory for the tables and the plot", required=False)
    parser.add_argument(
        "--images", type=Path, help="scans for the HU error (default: those in each report.json)"
    )
    parser.add_argument(
        "--map", help="label mapping, as [NAME:]PREDICTED=TRUE; for example 6=1,kidneys:2+3=2"
    )
    parser.add_argument(
        "--tolerance", type=float, default=2.0, help="surface Dice tolerance in mm (default: 2)"
    )


def run_command(arguments: Namespace) -> int:
    from shared_ops.metrics.bias import BIAS_COLUMNS
    from shared_ops.workflows.score import SUMMARY_COLUMNS, score

    scores = score(
        arguments.predicted,
        arguments.truth,
        arguments.output_directory,
        arguments.map,
        arguments.tolerance,
        arguments.images,
    )
    print_table(SUMMARY_COLUMNS, scores.summary)
    print()
    print_table(BIAS_COLUMNS, scores.bias)
    if scores.unmatched:
        print(
            f"Not scored: {len(scores.unmatched)} ground truth masks without a prediction, "
            f"such as {scores.unmatched[0].name}."
        )
    return 1 if scores.failures else 0

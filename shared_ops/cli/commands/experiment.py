"""`shiftseg experiment`."""

from argparse import Namespace
from pathlib import Path

from shared_ops.cli.arguments import (
    Subparsers,
    add_command,
    add_device_option,
    add_flag,
    add_output_option,
    add_tracking_option,
    get_set_options,
)
from shared_ops.cli.printing import print_table
from shared_ops.utils.errors import UsageError


def add_parser(subparsers: Subparsers) -> None:
    summary = "Reproduce a paper's comparison of methods on your data."
    parser = add_command(subparsers, "experiment", summary, run_command)
    parser.add_argument("paper", choices=("contrastmix", "cddgan"))
    parser.add_argument("--data", type=Path, metavar="DIR", help="labelled scans with a datalist")
    add_output_option(parser, required=False)
    parser.add_argument(
        "--external",
        type=Path,
        action="append",
        metavar="DIR",
        help="external test cohort; repeatable",
    )
    add_flag(parser, "--list", "only list the methods and ablations")
    parser.add_argument(
        "--methods",
        metavar="NAME,...",
        help="names from --list, or `methods` or `ablations` (default: all)",
    )
    parser.add_argument(
        "--folds",
        type=int,
        help="cross-validation folds; 1 uses the datalist's split (default: 5; for cddgan 1)",
    )
    parser.add_argument(
        "--fold",
        dest="only_folds",
        type=int,
        action="append",
        metavar="N",
        help="run only this fold; repeatable",
    )
    parser.add_argument("--steps", type=int, help="training steps per network (default: 6000)")
    add_flag(parser, "--full-supervision", "train supervised methods on both phases' labels")
    add_flag(parser, "--smoke", "smoke test: a few steps of each method on synthetic data")
    add_tracking_option(parser)
    add_device_option(parser)


def run_command(arguments: Namespace) -> int:
    from shared_ops.workflows.experiments.run import EXPERIMENTS, experiment

    if arguments.list:
        for name, method in EXPERIMENTS[arguments.paper].methods.items():
            kind = f"ablation of {method.ablates}" if method.ablates else method.labels
            print(f"{name:22}{method.title:27}{kind}")
        return 0
    if not arguments.output_directory:
        raise UsageError("specify the output directory with -o")
    options = get_set_options(arguments, "data", "external", "folds", "only_folds", "steps")
    options |= get_set_options(arguments, "smoke", "full_supervision", "device", "track")
    methods = (arguments.methods or "").replace(",", " ").split()
    result = experiment(arguments.paper, arguments.output_directory, methods=methods, **options)
    comparison = result.comparison
    rows = {name: {"method": comparison.get_method_title(name)} for name in comparison.methods}
    for row in comparison.mean_rows:
        rows[row["method"]][row["cohort"]] = row["mean"]
    cohorts = dict.fromkeys(row["cohort"] for row in comparison.mean_rows)
    print_table(["method", *cohorts], rows.values())
    print(*comparison.notes, "* is not known to have converged.", sep="\n")
    print(f"Report: {result.page}")
    return 0

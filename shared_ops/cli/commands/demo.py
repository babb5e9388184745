"""`shiftseg demo`."""

from argparse import Namespace
from pathlib import Path

from shared_ops.cli.arguments import Subparsers, add_command, add_device_option, add_output_option


def add_parser(subparsers: Subparsers) -> None:
    summary = "Generate a synthetic non-contrast CT and segment it."
    parser = add_command(subparsers, "demo", summary, run_command)
    add_output_option(parser, "output directory (default: %(default)s)", required=False)
    parser.set_defaults(output_directory=Path("out/demo"))
    add_device_option(parser)


def run_command(arguments: Namespace) -> int:
    from shared_ops.workflows.demo import demo

    print(f"Preview: {demo(arguments.output_directory, arguments.device)}")
    return 0

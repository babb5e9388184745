"""`shiftseg pack`."""

from argparse import Namespace
from pathlib import Path

from shared_ops.cli.arguments import Subparsers, add_command, add_output_option, get_set_options


def add_parser(subparsers: Subparsers) -> None:
    summary = "Pack bundles as self-contained zips that MONAI runs without shiftseg."
    parser = add_command(subparsers, "pack", summary, run_command)
    add_output_option(parser)
    parser.add_argument(
        "--bundle",
        dest="bundles",
        type=Path,
        action="append",
        metavar="BUNDLE",
        help="bundle to pack; repeatable (default: the five pretrained bundles)",
    )
    parser.add_argument("--name", help="new name of the packed bundle, if there is only one")


def run_command(arguments: Namespace) -> int:
    from shared_ops.workflows.pack import pack

    zip_paths = pack(arguments.output_directory, **get_set_options(arguments, "bundles", "name"))
    print(*zip_paths, sep="\n")
    return 0

"""Parser helpers, and the options that several commands have in common."""

from argparse import ArgumentParser, Namespace, _SubParsersAction
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

Subparsers: TypeAlias = "_SubParsersAction[ArgumentParser]"


def add_command(
    subparsers: Subparsers,
    name: str,
    summary: str,
    run_command: Callable[[Namespace], int],
    is_distributed: bool = False,
    needs_monai: bool = True,
) -> ArgumentParser:
    """Add and return the parser of a command.

    Args:
        run_command: takes the parsed arguments and returns the exit status.
        is_distributed: under torchrun, run on every rank instead of the main process only.
        needs_monai: import MONAI at startup.
    """
    parser = subparsers.add_parser(name, help=summary, description=summary)
    parser.set_defaults(
        run_command=run_command, is_distributed=is_distributed, needs_monai=needs_monai
    )
    return parser


def add_flag(parser: ArgumentParser, name: str, help_text: str) -> None:
    parser.add_argument(name, action="store_true", help=help_text)


def add_output_option(
    parser: ArgumentParser,
    help_text: str = "output directory",
    required: bool = True,
    metavar: str = "OUT",
) -> None:
    parser.add_argument(
        "-o",
        "--out",
        dest="output_directory",
        type=Path,
        required=required,
        metavar=metavar,
        help=help_text,
    )


def add_bundle_option(parser: ArgumentParser, required: bool = False) -> None:
    default = "" if required else " (default: the pretrained bundle)"
    parser.add_argument(
        "--bundle", type=Path, required=required, help=f"bundle directory or zip{default}"
    )


def add_device_option(parser: ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="auto (default), cpu, cuda or cuda:N")


def add_tracking_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--no-track", dest="track", action="store_false", help="disable MLflow tracking"
    )


def add_dry_run_option(parser: ArgumentParser) -> None:
    add_flag(parser, "--dry-run", "only write the selected scans to an editable CSV file")


def get_set_options(arguments: Namespace, *names: str) -> dict[str, Any]:
    """Return the options among `names` that are not None; the workflow defines the defaults."""
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}

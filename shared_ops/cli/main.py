"""Entry point of the `shiftseg` command. torch is imported only after the arguments are parsed."""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import suppress

from shared_ops import __version__
from shared_ops.cli.commands import (
    adapt,
    benchmark,
    demo,
    experiment,
    measure,
    pack,
    register,
    score,
    segment,
    shift,
    train,
)
from shared_ops.cli.startup import prepare_process

# The shell's convention: 128 plus the number of the signal.
_SIGINT_STATUS = 130
_SIGPIPE_STATUS = 141


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="shiftseg",
        description="CT and MRI segmentation with domain adaptation to new scanners and "
        "protocols. For research use only.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for module in (
        *(segment, measure, score, register, adapt, shift),
        *(train, experiment, pack, demo, benchmark),
    ):
        module.add_parser(subparsers)
    return parser


def main(argv: Sequence[str]) -> int:
    """Run a command in the calling process.

    Returns:
        The exit status: 0 on success, 1 if an input failed, 2 for a usage error.
    """
    return _execute_command(build_parser().parse_args(argv))


def run() -> None:
    """Run the command in `sys.argv` with a faster startup, and terminate the process."""
    try:
        arguments = build_parser().parse_args()
        prepare_process(arguments.needs_monai)
        status = _execute_command(arguments)
    except SystemExit as error:
        if not isinstance(error.code, int):
            raise
        status = error.code
    except KeyboardInterrupt:
        status = _SIGINT_STATUS
    except BrokenPipeError:
        status = _SIGPIPE_STATUS
    for stream in (sys.stdout, sys.stderr):
        with suppress(BrokenPipeError):
            stream.flush()
    # All files are closed. Interpreter shutdown with torch and MONAI loaded takes 0.2 s.
    os._exit(status)


def _execute_command(arguments: Namespace) -> int:
    from shared_ops.cli.execution import execute_command

    return execute_command(arguments)

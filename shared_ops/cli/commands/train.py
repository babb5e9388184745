"""`shiftseg train`."""

from argparse import Namespace
from pathlib import Path

from shared_ops.cli.arguments import (
    Subparsers,
    add_command,
    add_device_option,
    add_output_option,
    add_tracking_option,
    get_set_options,
)


def add_parser(subparsers: Subparsers) -> None:
    summary = "Train or fine-tune a bundle on a Decathlon or nnU-Net dataset."
    parser = add_command(subparsers, "train", summary, run_command, is_distributed=True)
    parser.add_argument("data", type=Path, metavar="DATA", help="directory with dataset.json")
    add_output_option(parser, "directory of the new bundle", metavar="BUNDLE")
    parser.add_argument(
        "--from", dest="start", type=Path, metavar="BUNDLE", help="bundle to fine-tune"
    )
    parser.add_argument(
        "--steps", type=int, help="training steps per stage (default: 4000; with --from 1000)"
    )
    parser.add_argument("--model", help="cascade or unet (default: selected from DATA)")
    add_tracking_option(parser)
    add_device_option(parser)


def run_command(arguments: Namespace) -> int:
    from shared_ops.workflows.train import train

    options = get_set_options(arguments, "start", "device", "steps", "model", "track")
    result = train(arguments.data, arguments.output_directory, **options)
    for name, value in result.settings.items():
        print(f"{name}: {value}")
    dice = "unknown, as there are none" if result.dice is None else f"{result.dice:.3f}"
    print(f"Mean Dice on the validation cases: {dice}")
    print(f"Bundle: {result.bundle}")
    print(f"The work directory contains patient data; delete it after use: {result.work}")
    return 0

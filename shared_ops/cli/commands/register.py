"""`shiftseg register`."""

from argparse import Namespace
from pathlib import Path

from shared_ops.cli.arguments import Subparsers, add_command, add_device_option, add_output_option
from shared_ops.io.layout import PREVIEW_FILE


def add_parser(subparsers: Subparsers) -> None:
    summary = "Register two scans with DEEDS: affine, then deformable."
    parser = add_command(subparsers, "register", summary, run_command, needs_monai=False)
    parser.add_argument("fixed", type=Path, metavar="FIXED", help="reference scan")
    parser.add_argument("moving", type=Path, metavar="MOVING", help="scan to warp onto FIXED")
    add_output_option(parser)
    parser.add_argument("--labels", type=Path, help="label map of MOVING, to warp with it")
    add_device_option(parser)


def run_command(arguments: Namespace) -> int:
    from shared_ops.workflows.register import register

    registration = register(
        arguments.fixed,
        arguments.moving,
        arguments.output_directory,
        arguments.labels,
        arguments.device,
    )
    similarities = (f"{stage} {value:.2f}" for stage, value in registration.similarity.items())
    print("Similarity:", ", ".join(similarities))
    print(f"Folded voxels: {registration.folded:.3%}")
    print(f"Preview: {arguments.output_directory / PREVIEW_FILE}")
    return 0

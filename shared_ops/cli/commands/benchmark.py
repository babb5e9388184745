"""`shiftseg benchmark`."""

from argparse import Namespace
from pathlib import Path

from shared_ops.cli.arguments import (
    Subparsers,
    add_bundle_option,
    add_command,
    add_device_option,
    add_flag,
    get_set_options,
)

_PARTS = {
    "headline": "`abdomen` against TotalSegmentator's 3 mm network (the default)",
    "scale": "thin slices, a whole-body scan, DICOM input and 100 scans",
    "interfaces": "the command, monai.bundle, the Python API and MONAI Label",
    "commands": "the other commands",
    "bundles": "each bundle's training and inference",
    "peers": "larger networks, paper.json, nnU-Net and elastix",
}


def add_parser(subparsers: Subparsers) -> None:
    summary = "Measure run time and peak memory, and compare them with other tools."
    parser = add_command(subparsers, "benchmark", summary, run_command)
    parser.add_argument("scan", type=Path, metavar="SCAN", help="abdominal CT")
    for name, help_text in _PARTS.items():
        parser.add_argument(
            f"--{name}", dest="parts", action="append_const", const=name, help=help_text
        )
    add_flag(parser, "--all", "all of the above")
    parser.add_argument(
        "--head", type=Path, metavar="T1", help="whole-head MRI for the hippocampus benchmarks"
    )
    parser.add_argument(
        "--peers-python", type=Path, metavar="PYTHON", help="interpreter with nnU-Net and elastix"
    )
    parser.add_argument(
        "--label-python", type=Path, metavar="PYTHON", help="interpreter with MONAI Label"
    )
    parser.add_argument(
        "--repeats", type=int, default=3, help="repetitions of short benchmarks (default: 3)"
    )
    add_bundle_option(parser)
    add_device_option(parser)


def run_command(arguments: Namespace) -> int:
    from shared_ops.workflows.benchmarks.run import PARTS, benchmark, describe_hardware

    options = get_set_options(
        arguments, "head", "bundle", "device", "repeats", "peers_python", "label_python"
    )
    parts = list(PARTS if arguments.all else dict.fromkeys(arguments.parts or ["headline"]))
    print(describe_hardware(arguments.device))
    previous_part = None
    for part, cost in benchmark(arguments.scan, parts, **options):
        if part != previous_part:
            print(f"\n{part.capitalize()}")
            previous_part = part
        memory = f"{cost.peak_gb:.2f} GB" if cost.peak_gb else ""
        stages = ", ".join(f"{name} {seconds:.1f}" for name, seconds in cost.stages.items())
        details = "; ".join(filter(None, (cost.note, stages)))
        print(
            f"{cost.name:44}{cost.size:28}{cost.seconds:9.3f} s{memory:>9}  {details}", flush=True
        )
    return 0

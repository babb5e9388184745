"""Run the parts of the benchmark."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from shared_ops.bundling.shipped import ABDOMEN
from shared_ops.io.checks import read_scan
from shared_ops.runtime.device import choose_device, get_fastest_dtype
from shared_ops.utils.errors import UsageError, unwrap_user_errors
from shared_ops.workflows.benchmarks.abdomen import benchmark_headline, benchmark_scale
from shared_ops.workflows.benchmarks.bundles import benchmark_bundles
from shared_ops.workflows.benchmarks.commands import benchmark_commands
from shared_ops.workflows.benchmarks.context import BenchmarkContext
from shared_ops.workflows.benchmarks.inputs import BenchmarkInputs
from shared_ops.workflows.benchmarks.interfaces import benchmark_interfaces
from shared_ops.workflows.benchmarks.peers import benchmark_peers
from shared_ops.workflows.benchmarks.timing import Cost

_MAX_VOXEL_COUNT = 50_000_000
PARTS: dict[str, Callable[[BenchmarkContext], Iterator[Cost]]] = {
    part.__name__.removeprefix("benchmark_"): part
    for part in (
        benchmark_headline,
        benchmark_scale,
        benchmark_interfaces,
        benchmark_commands,
        benchmark_bundles,
        benchmark_peers,
    )
}


def describe_hardware(device: str = "auto") -> str:
    """Return the device's name and the precision that inference uses on it."""
    torch_device = choose_device(device)
    cpu = f"CPU, {torch.get_num_threads()} threads"
    name = torch.cuda.get_device_name(torch_device) if torch_device.type == "cuda" else cpu
    return f"{name}, {str(get_fastest_dtype(torch_device)).removeprefix('torch.')}"


def benchmark(
    scan: str | Path,
    parts: Sequence[str] = ("headline",),
    head: str | Path | None = None,
    bundle: str | Path = ABDOMEN,
    device: str = "auto",
    repeats: int = 3,
    peers_python: str | Path | None = None,
    label_python: str | Path | None = None,
) -> Iterator[tuple[str, Cost]]:
    """Yield (part, cost) for each measurement. The inputs are generated from the CT `scan`.

    Args:
        parts: keys of `PARTS`.
        head: a T1 scan; without one, the hippocampus benchmarks are skipped.
        repeats: the number of runs whose median is reported, for the headline and for one scan per
            interface.
        peers_python: an interpreter with nnU-Net and elastix; without one, they are skipped.
        label_python: an interpreter with MONAI Label; without one, it is skipped.

    Raises:
        UsageError: an argument is invalid, or a timed process fails.
    """
    if repeats < 1 or not set(parts) <= PARTS.keys():
        raise UsageError(
            f"repeats ({repeats}) must be at least 1, and the parts among {', '.join(PARTS)}"
        )
    # Not resolved: Python locates its virtual environment from the symlink's path.
    pythons = [Path(path).absolute() if path else None for path in (peers_python, label_python)]
    for python in pythons:
        if python and not python.is_file():
            raise UsageError(f"{python}: no such program")
    ct_scan = read_scan(scan, "CT")
    head_scan = read_scan(head, "MR") if head else None
    if ct_scan.array.size > _MAX_VOXEL_COUNT and {"scale", "commands"} & set(parts):
        raise UsageError(
            f"{scan}: has over {_MAX_VOXEL_COUNT:,} voxels, the limit for --scale and "
            "--commands, which enlarge it tenfold; use a smaller scan"
        )
    with unwrap_user_errors(), tempfile.TemporaryDirectory() as directory:
        inputs = BenchmarkInputs(ct_scan, head_scan, Path(directory), choose_device(device))
        context = BenchmarkContext(inputs, Path(bundle).resolve(), repeats, pythons[0], pythons[1])
        for name in parts:
            yield from ((name, cost) for cost in PARTS[name](context))

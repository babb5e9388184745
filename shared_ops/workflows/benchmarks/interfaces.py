"""Time the same scans through the command, `python -m monai.bundle`, Python and MONAI Label."""

import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from shared_ops.bundling import Bundle
from shared_ops.bundling.shipped import HIPPOCAMPUS
from shared_ops.io.files import get_stem
from shared_ops.io.volume import Volume
from shared_ops.utils.errors import UsageError
from shared_ops.workflows.benchmarks.context import BenchmarkContext
from shared_ops.workflows.benchmarks.inputs import SCALE_FACTOR
from shared_ops.workflows.benchmarks.timing import PYTHON, Cost, run_timed, select_median_cost

InterfaceTimer = Callable[[BenchmarkContext, str, Path], Cost]
# `os._exit` skips the modules' teardown, which is excluded like their import time.
_SCRIPT = """
import os, sys
from shared_ops.workflows.segment import segment
segment(*sys.argv[1:])
os._exit(0)
"""
_SERVER_START_TIMEOUT_SECONDS = 120
_open_url = build_opener(ProxyHandler({})).open


def benchmark_interfaces(context: BenchmarkContext) -> Iterator[Cost]:
    yield from _compare_interfaces(
        BenchmarkContext.time_abdomen, context, "CT", context.inputs.scan
    )
    if head := context.inputs.head:
        yield from _compare_interfaces(
            _time_command, replace(context, bundle=HIPPOCAMPUS), "T1", head
        )


def _compare_interfaces(
    command_timer: InterfaceTimer, context: BenchmarkContext, modality: str, scan: Volume
) -> Iterator[Cost]:
    timers = [command_timer, _time_config, _time_python_api]
    if context.label_python:
        timers.append(_time_monai_label)
    for count, repeats in ((1, context.repeats), (SCALE_FACTOR, 1)):
        size = f"{count} {modality}"
        scans = context.inputs.write_cohort(count, scan)
        # Interleaved, so that a change in machine load affects all interfaces equally.
        rounds = [[timer(context, size, scans) for timer in timers] for _ in range(repeats)]
        command_cost, *other_costs = map(select_median_cost, zip(*rounds, strict=True))
        yield command_cost
        for cost in other_costs:
            ratio = cost.seconds_without_imports / command_cost.seconds_without_imports
            yield replace(cost, note=f"{ratio:.2f} of the command, without imports")


def _time_command(context: BenchmarkContext, size: str, scans: Path) -> Cost:
    return context.time_command("segment", size, scans, "--bundle", context.bundle)


def _time_config(context: BenchmarkContext, size: str, scans: Path) -> Cost:
    root = Bundle(context.bundle).root
    return context.time_config(
        "python -m monai.bundle run", size, root, ["inference"], dataset_dir=scans
    )[0]


def _time_python_api(context: BenchmarkContext, size: str, scans: Path) -> Cost:
    output_directory = context.create_empty_directory()
    arguments = [scans, output_directory, context.bundle, context.inputs.device]
    command = [*PYTHON, "-c", _SCRIPT, *arguments]
    return run_timed("segment() in Python", size, command, output_directory)[0]


def _time_monai_label(context: BenchmarkContext, size: str, scans: Path) -> Cost:
    """Time one request per scan, sequentially, to a newly started server."""
    names = [get_stem(path) for path in scans.iterdir()]
    model = Bundle(context.bundle).inherited_metadata["name"]
    with _start_server(context, scans) as url:
        start_time = time.perf_counter()
        for name in names:
            _open_url(f"{url}/infer/{model}?image={name}&output=image", b"").read()
        return Cost("MONAI Label", size, time.perf_counter() - start_time)


@contextmanager
def _start_server(context: BenchmarkContext, scans: Path) -> Iterator[str]:
    # The server writes into its scan directory.
    studies = context.create_empty_directory()
    for path in scans.iterdir():
        (studies / path.name).hardlink_to(path)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [context.label_python, "-m", "shared_ops.ecosystem.label_server", studies]
    command += [f"--home={context.create_empty_directory()}", f"--bundle={context.bundle}"]
    command += [f"--port={port}", f"--device={context.inputs.device}"]
    start_silently = partial(subprocess.Popen, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    with start_silently(list(map(str, command))) as server:
        try:
            yield _wait_for_server(f"http://127.0.0.1:{port}", server)
        finally:
            server.kill()


def _wait_for_server(url: str, server: subprocess.Popen) -> str:
    deadline = time.monotonic() + _SERVER_START_TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), _open_url(f"{url}/info/"):
            return url
        time.sleep(0.5)
    raise UsageError(f"MONAI Label did not start at {url}; run `make label` to see the error")

"""Measure the wall time and peak memory of a process."""

import os
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from shared_ops.io import layout
from shared_ops.utils.errors import UsageError

# A process inherits its parent's peak memory, so a small launcher process starts the command.
_LAUNCHER = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
if status := subprocess.call(sys.argv[1:]):
    sys.exit(status)
print(time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
_IMPORT_TIME_LINE = re.compile(r"^import time: +(\d*).*\n", re.M)
PYTHON = (sys.executable, "-X", "importtime")
IMPORTS = "imports"


@dataclass(frozen=True)
class Cost:
    """The measurement of the task `name` on an input of `size`; `stages` (seconds) may overlap."""

    name: str
    size: str
    seconds: float
    peak_gb: float | None = None
    stages: Mapping[str, float] = field(default_factory=dict)
    note: str = ""

    @property
    def seconds_without_imports(self) -> float:
        return self.seconds - self.stages.get(IMPORTS, 0)


def select_median_cost(costs: Iterable[Cost]) -> Cost:
    ordered = sorted(costs, key=lambda cost: cost.seconds)
    return ordered[len(ordered) // 2]


def run_timed(
    name: str,
    size: str,
    command: Sequence[object],
    output_directory: Path | None = None,
    environment: Mapping[str, str] | None = None,
) -> tuple[Cost, list[str]]:
    """Run `command`; return its cost and its stdout, split at whitespace.

    Args:
        output_directory: the stage times of the reports in it are summed.
        environment: additional environment variables.

    Raises:
        UsageError: the exit status is not 0.
    """
    launcher_command = [sys.executable, "-c", _LAUNCHER, *map(str, command)]
    process = subprocess.run(
        launcher_command, capture_output=True, text=True, env={**os.environ, **(environment or {})}
    )
    if process.returncode:
        cause = _IMPORT_TIME_LINE.sub("", process.stderr).strip().splitlines()[-1:]
        raise UsageError(f"{name} failed with exit status {process.returncode}: {''.join(cause)}")
    *output_words, seconds, max_rss = process.stdout.split()
    stages = _sum_reported_seconds(output_directory) if output_directory else {}
    if microseconds := sum(int(value or 0) for value in _IMPORT_TIME_LINE.findall(process.stderr)):
        stages = {IMPORTS: microseconds / 1e6} | stages
    peak_gb = int(max_rss) * (1 if sys.platform == "darwin" else 1024) / 1e9
    return Cost(name, size, float(seconds), peak_gb, stages), output_words


def _sum_reported_seconds(directory: Path) -> dict[str, float]:
    total = Counter[str]()
    for path in directory.rglob(layout.REPORT_FILE):
        total.update((layout.read_report(path.parent, "seconds") or {}).get("seconds", {}))
    return dict(total)

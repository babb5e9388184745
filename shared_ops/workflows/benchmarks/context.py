"""The settings that all benchmarks share, and timed runs of shiftseg."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from shared_ops.workflows.benchmarks.inputs import BenchmarkInputs
from shared_ops.workflows.benchmarks.timing import PYTHON, Cost, run_timed


@dataclass(frozen=True)
class BenchmarkContext:
    """The benchmark's inputs and options; see `benchmark` for their meaning."""

    inputs: BenchmarkInputs
    bundle: Path
    repeats: int
    peers_python: Path | None
    label_python: Path | None

    def create_empty_directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.inputs.directory))

    def time_command(
        self,
        name: str,
        size: str,
        *arguments: object,
        output_directory: Path | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> Cost:
        """Time `shiftseg name`; `output_directory` defaults to a new directory."""
        output_directory = output_directory or self.create_empty_directory() / "out"
        command = [*PYTHON, "-m", "shared_ops.cli", *name.split(), *arguments]
        command += [output_directory] if name == "measure" else ["-o", output_directory]
        if name not in ("measure", "score", "pack"):
            command += ["--device", self.inputs.device]
        report_directory = None if name == "measure" else output_directory
        return run_timed(f"shiftseg {name}", size, command, report_directory, environment)[0]

    def time_abdomen(
        self, size: str, scans: Path, environment: Mapping[str, str] | None = None
    ) -> Cost:
        return self.time_command(
            "abdomen", size, scans, "--bundle", self.bundle, environment=environment
        )

    def time_config(
        self, name: str, size: str, bundle: Path, configs: list[str], **overrides: object
    ) -> tuple[Cost, Path]:
        """Time `python -m monai.bundle run`; return the cost and the output directory."""
        directory = self.create_empty_directory()
        files = [str(bundle / "configs" / f"{config}.json") for config in configs]
        overrides |= {"config_file": files, "output_dir": directory, "device": self.inputs.device}
        options = (f"--{config_id}={value}" for config_id, value in overrides.items())
        command = [*PYTHON, "-m", "monai.bundle", "run", *options]
        return run_timed(name, size, command, directory)[0], directory

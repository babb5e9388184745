"""The layout of an output directory: `OUT/<name>/` per scan, and the cohort's files in `OUT/`."""

import json
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from shared_ops.utils.errors import UsageError

# Format 2 adds the statuses `review` and `outside scan`, and pseudonyms in `source` and `identity`.
REPORT_FORMAT = 2
REPORT_FILE = "report.json"
PREVIEW_FILE = "preview.png"
MASK_SUFFIX = "_seg"
VOLUMES_FILE = "volumes.csv"
SIDES_FILE = "sides.csv"
FAILURES_FILE = "failures.csv"
INDEX_FILE = "index.html"
SELECTION_FILE = "scans.csv"
MANIFEST_FILE = "cohort.json"
CACHE_DIRECTORY = ".cache"
SCRATCH_PREFIX = ".writing-"
WORK_DIRECTORY = "work"
FAILURE_COLUMNS = ("source", "cause")
SERIES_COLUMNS = ("series", "description", "modality", "slices", "step_mm", "kernel")
SELECTION_COLUMNS = ("use", "path", "reason", *SERIES_COLUMNS)
Report = dict[str, Any]


def get_mask_filename(name: str) -> str:
    return f"{name}{MASK_SUFFIX}.nii.gz"


def read_report(directory: Path, version_field: str = "report_format") -> Report | None:
    """Return the report in `directory`; None if it is missing, invalid or lacks `version_field`."""
    try:
        report = json.loads((directory / REPORT_FILE).read_bytes())
    except (OSError, ValueError):
        return None
    return report if isinstance(report, dict) and version_field in report else None


def write_report(directory: Path, report: Mapping[str, Any]) -> None:
    (directory / REPORT_FILE).write_text(json.dumps(report, indent=2) + "\n")


def get_report_files(report: Report) -> dict[str, str]:
    """Return the SHA-256 hash of each file that was written with a scan's `report`, by name."""
    return report.get("files", {})


def is_result(path: Path) -> bool:
    """Return whether the scan report in the directory of `path` lists that file."""
    report = read_report(path.parent)
    return report is not None and path.name in get_report_files(report)


def check_writable(directory: Path) -> None:
    """Raise UsageError unless `directory` is writable or can be created."""
    existing = next(path for path in (directory, *directory.parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UsageError(f"{existing}: not a writable directory; choose another output directory")


def claim_work_directory(output_directory: Path, command: str, output_names: Iterable[str]) -> Path:
    """Create and return the directory for the intermediate results of `command`.

    Raises:
        UsageError: `output_directory` is not writable, or has one of `output_names`, a report or a
            work directory that no earlier run of `command` marked.
    """
    check_writable(output_directory)
    marker = output_directory / WORK_DIRECTORY / "README.txt"
    # Existing output directories are recognized by this exact text.
    marker_text = (
        f"shiftseg {command} keeps its stages here. They hold patient data; delete the folder "
        "when done.\n"
    )
    if not (marker.is_file() and marker.read_text() == marker_text):
        # This also protects the outputs of an earlier run whose work directory was deleted.
        for name in (*output_names, WORK_DIRECTORY, REPORT_FILE):
            if (path := output_directory / name).exists():
                raise UsageError(f"{path}: would be replaced; choose another directory")
        marker.parent.mkdir(parents=True)
        marker.write_text(marker_text)
    return marker.parent


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory`, and block other runs that lock it until the context exits."""
    directory.mkdir(parents=True, exist_ok=True)
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(directory, os.O_RDONLY)
    try:
        # Some network file systems cannot lock a directory.
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def atomic_directory(directory: Path, scratch_parent: Path) -> Iterator[Path]:
    """Yield an empty staging directory, whose files move to `directory` if the context succeeds.

    Args:
        scratch_parent: where the staging directory is created; on the file system of `directory`.

    Raises:
        OSError: a file cannot be written or moved.
    """
    scratch_parent.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=scratch_parent, prefix=SCRATCH_PREFIX) as scratch:
            staging_directory = Path(scratch, "staging")
            staging_directory.mkdir()
            yield staging_directory
            if directory.exists():
                # Move the report first: after an interruption, it identifies the missing files.
                files = staging_directory.iterdir()
                for file in sorted(files, key=lambda file: file.name != REPORT_FILE):
                    file.replace(directory / file.name)
            else:
                staging_directory.rename(directory)
    except OSError as error:
        raise OSError(f"{directory}: cannot be written: {error.strerror or error}") from error

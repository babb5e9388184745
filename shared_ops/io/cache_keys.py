"""Derive cache paths from the input files, settings and code of a computation."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from shared_ops import __version__
from shared_ops.io.code_hash import hash_all_code, hash_bundle_code
from shared_ops.io.reader import Source, get_source_signature

CACHE_FORMAT = 1
_COMPLETION_MARKER = "completed_code_sha256.txt"


def _build_key(files: Iterable[Source], settings: Any) -> str:
    signatures = [(str(Path(file)), get_source_signature(file)) for file in files]
    text = json.dumps([CACHE_FORMAT, __version__, settings, signatures])
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def get_cache_path(directory: Path, files: Iterable[Source], settings: Any, suffix: str) -> Path:
    """Return the path for a result of `files` and `settings`; it changes with them and the code.

    A result that depends on a workflow's code needs `hash_all_code()` among its `settings`.
    """
    return directory / f"{_build_key(files, [settings, hash_bundle_code()])}{suffix}"


def choose_training_directory(parent: Path, files: Iterable[Source], settings: Any) -> Path:
    """Return the directory under `parent` for the training on `files` with `settings`.

    An interrupted training keeps its directory when the code changes, so its checkpoints resume.
    One that other code completed (see `mark_training_completed`) is repeated in a new directory.
    """
    directory = parent / _build_key(files, settings)
    while (marker := directory / _COMPLETION_MARKER).exists():
        if marker.read_text() == hash_all_code():
            break
        directory = parent / _build_key([], directory.name)
    return directory


def mark_training_completed(directory: Path) -> None:
    """Record the code that completed the training in `directory`."""
    (directory / _COMPLETION_MARKER).write_text(hash_all_code())

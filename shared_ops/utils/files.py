"""Read a JSON file, and hash a file."""

import hashlib
import json
from pathlib import Path
from typing import Any

from shared_ops.utils.errors import UsageError


def read_json(path: Path) -> Any:
    """Parse the JSON file `path`; raise UsageError if it is unreadable or invalid."""
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from error
    except ValueError as error:
        raise UsageError(f"{path}: not valid JSON ({error})") from error


def compute_file_hash(path: str | Path) -> str:
    """Return the hexadecimal SHA-256 digest of the file `path`."""
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

"""The scanner and protocol of a scan, from its DICOM header or its BIDS sidecar."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from shared_ops.io.files import get_stem

# The DICOM keyword of each column. Sidecars use the same keys, except for `_SIDECAR_KEYS`.
_KEYWORDS = {
    "manufacturer": "Manufacturer",
    "model": "ManufacturerModelName",
    "kernel": "ConvolutionKernel",
    "kvp": "KVP",
    "slice_thickness_mm": "SliceThickness",
    "field_tesla": "MagneticFieldStrength",
    "repetition_ms": "RepetitionTime",
    "echo_ms": "EchoTime",
}
_SIDECAR_KEYS = {"ManufacturerModelName": "ManufacturersModelName"}
_ENTITIES = {"subject": "sub", "session": "ses", "run": "run"}
PROTOCOL_COLUMNS = tuple(_KEYWORDS)
BIDS_COLUMNS = tuple(_ENTITIES)


def read_dicom_protocol(get_attribute: Callable[[str], Any]) -> tuple[str, ...]:
    """Return the values of `PROTOCOL_COLUMNS`; `get_attribute` looks up a DICOM keyword."""
    return tuple(_format_value(get_attribute(keyword)) for keyword in _KEYWORDS.values())


def _format_value(value: Any) -> str:
    is_multivalued = isinstance(value, Sequence) and not isinstance(value, str)
    return " ".join(map(str, value)) if is_multivalued else "" if value is None else str(value)


def find_bids_root(directory: Path) -> Path | None:
    """Return the BIDS root of `directory`, which is the root or is within a subject; else None."""
    subject = next(
        (parent for parent in (directory, *directory.parents[:2]) if _is_subject_directory(parent)),
        None,
    )
    root = subject.parent if subject else directory
    return root if (root / "dataset_description.json").is_file() else None


def _is_subject_directory(directory: Path) -> bool:
    return directory.name.startswith("sub-")


def _find_sidecars(path: Path) -> list[Path]:
    """Return the sidecars of `path`, the most specific last, by the BIDS inheritance principle."""
    name_parts = set(get_stem(path).split("_"))
    root = find_bids_root(path.parent)
    directories = [
        parent for parent in reversed(path.parents) if root and parent.is_relative_to(root)
    ]
    inherited = (file for directory in directories for file in sorted(directory.glob("*.json")))
    applicable = [file for file in inherited if set(file.stem.split("_")) <= name_parts]
    return [*applicable, path.parent / f"{get_stem(path)}.json"]


def read_file_metadata(path: Path) -> dict[str, str]:
    """Return the columns from the BIDS name of `path` and its BIDS or dcm2niix JSON sidecars."""
    entities = dict(re.findall(r"(?:^|_)([a-z]+)-([a-zA-Z0-9]+)", get_stem(path)))
    metadata = {
        column: entities.get(key, "") for column, key in _ENTITIES.items() if "sub" in entities
    }
    fields: dict[str, Any] = {}
    for sidecar in _find_sidecars(path):
        with suppress(OSError, ValueError, TypeError):
            fields |= json.loads(sidecar.read_bytes())
    for column, keyword in _KEYWORDS.items() if fields else ():
        value = fields.get(_SIDECAR_KEYS.get(keyword, keyword))
        # BIDS stores times in seconds.
        is_time = column.endswith("_ms") and isinstance(value, int | float)
        metadata[column] = f"{1000 * value:g}" if is_time and value else _format_value(value)
    return metadata

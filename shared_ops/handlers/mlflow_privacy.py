"""Redaction for an MLflow store outside the run's directory."""

import os
import re
from collections.abc import Mapping
from typing import Any

from shared_ops.bundling.path_overrides import is_path_id

PATIENT_DATA_SWITCH = "SHIFTSEG_MLFLOW_PATIENT_DATA"
REDACTED = "<path>"
# Text with a path separator; in an expression, where `/` also divides, only after a quote.
_PATH_TEXT = re.compile(r"""(?s)^(?!\$).*[/\\]|['"].*[/\\]""")


def is_patient_data_allowed() -> bool:
    """Return whether the user allows images of scans and paths in any MLflow store."""
    return os.environ.get(PATIENT_DATA_SWITCH) == "1"


def redact_paths(value: Any, config_id: str = "") -> Any:
    """Return the config `value` with each path replaced, since a path can name a patient."""
    if isinstance(value, os.PathLike):
        return REDACTED
    if isinstance(value, str):
        is_path = is_path_id(config_id) and not value.startswith("@")
        return REDACTED if is_path or _PATH_TEXT.search(value) else value
    if value and is_path_id(config_id):
        return REDACTED
    if isinstance(value, Mapping):
        return {key: redact_paths(entry, str(key)) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [redact_paths(entry) for entry in value]
    return value

"""Find and validate the user's overrides of a config."""

import difflib
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from monai.bundle import ReferenceResolver
from monai.utils import str2bool

from shared_ops.bundling.migrations import migrate_config
from shared_ops.utils.errors import UsageError
from shared_ops.utils.files import read_json

# Set by MONAI and its tools, whether or not a config reads them.
_STANDARD_IDS = {"_meta_", "imports", "bundle_root", "output_dir", "save_execute_config"}
SECTIONS = ("train", "student", "validate")


def parse_bool(value: bool | int | str) -> bool:
    """Parse a boolean override, which Fire leaves as a string. Raises UsageError if invalid."""
    try:
        return str2bool(str(value))
    except ValueError as error:
        raise UsageError(f"expected true or false, not {value!r}") from error


def _flatten_settings(config: Mapping[str, Any]) -> dict[str, str]:
    """Return the JSON text of each top-level and section id. MONAI has rewritten # as ::."""
    flat = {key: value for key, value in config.items() if key not in SECTIONS}
    for section in SECTIONS:
        flat |= {f"{section}#{key}": value for key, value in config.get(section, {}).items()}
    return {key: json.dumps(value, default=str).replace("::", "#") for key, value in flat.items()}


def get_used_settings(config: Mapping[str, Any], entry_id: str) -> dict[str, str]:
    """Return the JSON text of each id that `entry_id` references, directly or indirectly."""
    settings = _flatten_settings(config)
    used_ids = _find_reachable_ids(settings, [entry_id]) - _STANDARD_IDS
    return {key: text for key, text in settings.items() if key in used_ids}


def get_changed_settings(
    config: Mapping[str, Any], default_config: Mapping[str, Any], entry_id: str
) -> dict[str, str]:
    """Return the settings of `get_used_settings` that differ from `default_config`."""
    defaults = _flatten_settings(default_config)
    settings = get_used_settings(config, entry_id)
    return {key: text for key, text in settings.items() if text != defaults.get(key)}


def check_overrides(
    config: Mapping[str, Any], config_directory: Path, entry_ids: Collection[str]
) -> None:
    """Raise UsageError for an override that MONAI would ignore, or that has the wrong type.

    Deeper ids need no check, since a component rejects an unknown argument.

    Args:
        config_directory: values in its files are defaults, not overrides.
        entry_ids: the ids that are run.
    """
    settings = _flatten_settings(config)
    default_files = [
        _flatten_settings(migrate_config(read_json(path)))
        for path in sorted(config_directory.glob("*.json"))
    ]
    used_ids = _find_reachable_ids(settings, entry_ids)
    for config_id, text in settings.items():
        defaults = [file[config_id] for file in default_files if config_id in file]
        if text in defaults or config_id in _STANDARD_IDS:
            continue
        if config_id not in used_ids:
            similar = difflib.get_close_matches(config_id, used_ids, 1, cutoff=0.7)
            hint = f"; did you mean --{similar[0]}?" if similar else ""
            raise UsageError(f"--{config_id} is not a setting of this config{hint}")
        if defaults and not _is_same_type(json.loads(text), json.loads(defaults[0])):
            raise UsageError(f"--{config_id} is {text}, but takes a value like {defaults[0]}")


def _find_reachable_ids(settings: Mapping[str, str], entry_ids: Collection[str]) -> set[str]:
    reachable: set[str] = set()
    pending = {entry_id.replace("::", "#") for entry_id in entry_ids}
    while pending := (pending & settings.keys()) - reachable:
        reachable |= pending
        values = [json.loads(settings[config_id]) for config_id in pending]
        references = ReferenceResolver.find_refs_in_config(values, "")
        pending = {"#".join(name.split("::")[:depth]) for name in references for depth in (1, 2)}
    return reachable


def _is_same_type(value: Any, default: Any) -> bool:
    """Numbers stay numbers and lists stay lists, unless an expression computes them."""
    if isinstance(value, str) and value.startswith(("$", "@", "%")):
        return True
    if type(default) in (int, float):
        return type(value) in (int, float)
    return isinstance(value, list) or not isinstance(default, list)

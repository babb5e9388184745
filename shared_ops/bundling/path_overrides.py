"""Undo the changes that Fire and MONAI make to a path in an override.

Fire evaluates an argument as a Python literal, so `site#2` becomes `site` and `2024_01_15` a
number. MONAI then rewrites `#` as `::` in each string. Neither changes a `Path`.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from shared_ops.utils.errors import UsageError

_PATH_ID = re.compile(r"\w*(_dir|_root|bundle|weights)|datalist|coarse|refiner")
_LIST_IDS = ("dataset_dir", "datalist")
_EXPRESSION_PREFIXES = ("$", "@", "%")


def is_path_id(config_id: str) -> bool:
    """Return whether the config id, which may be nested, takes a path."""
    return bool(_PATH_ID.fullmatch(re.split("#|::", config_id)[-1]))


def restore_path_overrides(parser: ConfigParser, arguments: Sequence[str]) -> None:
    """Give each path-valued id of `parser` the path that the user named.

    Args:
        arguments: those of `python -m monai.bundle`; empty for a call from Python.

    Raises:
        UsageError: Fire has changed a path inside a list.
    """
    raw_values = _parse_flags(arguments)
    for config_id in filter(is_path_id, dict.fromkeys([*parser.get(), *raw_values])):
        value = parser.get(config_id)
        raw_value = raw_values.get(config_id)
        if raw_value and raw_value != value and _is_literal_path(config_id, raw_value):
            parser[config_id] = Path(raw_value)
        elif (restored := _restore_number_signs(value)) != value:
            parser[config_id] = restored


def _parse_flags(arguments: Sequence[str]) -> dict[str, str]:
    """Return the text of each `--id value` and `--id=value`."""
    flags = {}
    for argument, next_argument in zip(arguments, [*arguments[1:], ""], strict=False):
        if argument.startswith("--"):
            config_id, separator, value = argument[2:].partition("=")
            if separator or not next_argument.startswith("--"):
                flags[config_id.replace("-", "_")] = value if separator else next_argument
    return flags


def _is_literal_path(config_id: str, text: str) -> bool:
    """False for an expression, `None`, a quoted string, and a list where `config_id` takes one."""
    from fire.parser import DefaultParseValue

    if os.path.exists(text):  # noqa: PTH110 (Path.exists raises for a long list)
        return True
    if text.startswith((*_EXPRESSION_PREFIXES, "'", '"', "{")) or text == "None":
        return False
    parsed = DefaultParseValue(text)
    if config_id not in _LIST_IDS or not isinstance(parsed, list | tuple):
        return True
    if str(parsed).count("#") != text.count("#") or not all(
        isinstance(entry, str | dict) for entry in parsed
    ):
        raise UsageError(
            f"--{config_id} {text} is read as {parsed}; quote each path: \"['a','b']\""
        )
    return False


def _restore_number_signs(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_restore_number_signs, value))
    if isinstance(value, dict):
        return {key: _restore_number_signs(entry) for key, entry in value.items()}
    if not isinstance(value, str) or "::" not in value or value.startswith(_EXPRESSION_PREFIXES):
        return value
    return Path(value if Path(value).exists() else value.replace("::", "#"))

"""Type aliases and keys of the dictionaries that packages exchange."""

from typing import Any

DataDict = dict[str, Any]
Case = dict[str, Any]
PHASES = ("noncontrast", "contrast")

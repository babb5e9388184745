"""Label colours, and colour tables for 3D Slicer and ITK-SNAP."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import ImageColor

SLICER_TABLE = "slicer_colours.ctbl"
SNAP_TABLE = "itksnap_labels.txt"
_COLOURS = np.array(
    [
        ImageColor.getrgb(f"#{code}")
        for code in (
            *("b05cf0", "35c759", "19d3c5", "c6e82e", "ff9ecb", "e08a3c", "ff4fa3", "ff3b30"),
            *("3d7bff", "7fdcff", "ffd60a", "f5f5dc", "a6ffb0", "8d8df0", "a8703f", "00996b"),
        )
    ]
)


def get_colour(labels: ArrayLike) -> np.ndarray:
    """Return the RGB colour (0..255) of each label id, along a new last axis."""
    return _COLOURS[(np.asarray(labels, int) - 1) % len(_COLOURS)]


def sanitize_name(name: str) -> str:
    """Make `name` safe for a file name or a space-separated table."""
    return re.sub(r"[^\w-]", "_", name)


def write_colour_tables(names: Mapping[int, str], directory: Path) -> None:
    """Write `SLICER_TABLE` and `SNAP_TABLE` for the structure `names`, by label id."""
    slicer_lines = ["# Color table file", "0 background 0 0 0 0"]
    snap_lines = ["# ITK-SNAP label descriptions", '0 0 0 0 0 0 0 "Clear Label"']
    for label, name in names.items():
        rgb = " ".join(map(str, get_colour(label)))
        slicer_lines.append(f"{label} {sanitize_name(name)} {rgb} 255")
        snap_lines.append(f'{label} {rgb} 1 1 1 "{sanitize_name(name)}"')
    for file_name, lines in ((SLICER_TABLE, slicer_lines), (SNAP_TABLE, snap_lines)):
        (directory / file_name).write_text("\n".join(lines) + "\n", encoding="utf-8")

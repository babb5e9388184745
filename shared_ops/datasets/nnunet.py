"""nnU-Net's layout: directories instead of a datalist, and a channel suffix in image names."""

import re
from pathlib import Path
from typing import Any

from shared_ops.io.files import FIRST_CHANNEL, find_image_files, get_stem
from shared_ops.utils.errors import UsageError


def find_nnunet_cases(directory: Path) -> list[dict[str, str]]:
    """Pair the files in `imagesTr` and `labelsTr`, if both directories exist."""
    if not all((directory / name).is_dir() for name in ("imagesTr", "labelsTr")):
        return []
    labels = {get_stem(path): path for path in find_image_files(directory / "labelsTr")}
    cases = []
    for image in find_image_files(directory / "imagesTr"):
        if not (label := labels.get(get_stem(image).removesuffix(FIRST_CHANNEL))):
            raise UsageError(f"{image}: has no label file, or is a second channel of its case")
        cases.append({"image": str(image.absolute()), "label": str(label.absolute())})
    return cases


def resolve_image_path(path: Path) -> Path:
    """Add the channel suffix that nnU-Net v1 omits in its lists, if only that file exists."""
    name = get_stem(path)
    channel_path = path.parent / path.name.replace(name, name + FIRST_CHANNEL, 1)
    return channel_path if not path.exists() and channel_path.exists() else path


def parse_label_pairs(labels: dict[str, Any]) -> list[tuple[str, str]]:
    """Return (id, normalised name) pairs. The Decathlon maps ids to names, nnU-Net the reverse."""
    pairs = ((key, value) if key.isdecimal() else (value, key) for key, value in labels.items())
    # Normalising also prevents a config from evaluating a name as an expression.
    return [
        (str(label_id), re.sub(r"\W+", "_", str(name).lower()).strip("_"))
        for label_id, name in pairs
    ]

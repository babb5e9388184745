"""Identify the subject of a scan from its path."""

import re
from pathlib import Path

from shared_ops.io.files import get_stem

_SIDE_OR_REPEAT = re.compile(
    r"(?<![a-z])(left|right|lh|rh|l|r|(run|ses|session|visit|mpr)[-_]?\d+|mr\d)(?![a-z0-9])"
    # These words can also number subjects, so they denote a repeat only after an id.
    r"|(?<=\d)[-_ ]((study|exam|timepoint|tp)[-_]?\d|baseline|follow[-_]?up\d?)(?![a-z0-9])"
)


def parse_subject_id(path: Path) -> str:
    """Return the subject id of a scan, from its `path` relative to its cohort.

    That is a BIDS `sub-<label>`, or else the path without words for a side or a repeat. The
    Decathlon's `hippocampus_<2k-1>` and `hippocampus_<2k>` are one subject.
    """
    name = path.with_name(get_stem(path) or path.name).as_posix().lower()
    if bids := re.search(r"(?<![a-z0-9])sub-[^_/]+", name):
        return bids[0]
    if decathlon := re.search(r"(?:^|/)hippocampus_(\d{3})(?:_0000)?$", name):
        return f"hippocampus {(int(decathlon[1]) + 1) // 2}"
    return re.sub(r"[\W_]+", " ", _SIDE_OR_REPEAT.sub("", name)).strip()

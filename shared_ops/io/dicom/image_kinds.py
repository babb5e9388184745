"""Classify an MR image by its complex component, Dixon reconstruction and MP2RAGE output."""

import re
from collections.abc import Sequence

# Values of ImageType, FrameType and ComplexImageComponent, standard and vendor-specific.
_TYPE_PATTERNS = {
    "magnitude": r"M|MAGNITUDE|M_[A-Z]+",
    "phase": r"P|PHASE|PHASE[ _]MAP|P_[A-Z]+",
    "real": r"R|REAL|R_[A-Z]+",
    "imaginary": r"I|IMAGINARY|I_[A-Z]+",
    "water": r"W|WATER",
    "fat": r"F|FAT",
    "in_phase": r"IP|IN_PHASE",
    "opposed_phase": r"OP|OPP_PHASE|OUT_(OF_)?PHASE",
    "uni": r"UNI",
    "t1_map": r"T1[ _]MAP",
}
# Siemens marks the two inversions of an MP2RAGE only in SeriesDescription.
_DESCRIPTION_PATTERNS = {"inv1": r"INV[-_ ]?1", "inv2": r"INV[-_ ]?2", "uni": r"UNI"}
GE_COMPONENTS = {0: "MAGNITUDE", 1: "PHASE", 2: "REAL", 3: "IMAGINARY"}


def classify_image(type_values: Sequence[str], description: str) -> frozenset[str]:
    """Return the keys of `_TYPE_PATTERNS` and `_DESCRIPTION_PATTERNS` that apply to an MR image.

    Args:
        type_values: the values of FrameType or ImageType, and ComplexImageComponent.
        description: the complete SeriesDescription.
    """
    kinds = {
        kind
        for kind, pattern in _TYPE_PATTERNS.items()
        if any(re.fullmatch(pattern, value.strip(), re.I) for value in type_values)
    }
    kinds |= {
        kind
        for kind, pattern in _DESCRIPTION_PATTERNS.items()
        if re.search(rf"(?<![a-z]){pattern}(?![a-z\d])", description, re.I)
    }
    # Some writers keep M in ImageType and state another component elsewhere.
    if kinds & {"phase", "real", "imaginary"}:
        kinds.discard("magnitude")
    return frozenset(kinds)

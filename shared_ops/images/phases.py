"""Classify the contrast phase of a CT by the median HU in its aorta."""

import math

# Unenhanced blood has 30 to 55 HU. "portal" includes the delayed phases.
AORTA_HU = {
    "noncontrast": (-math.inf, 65),
    "portal": (65, 250),
    "arterial": (250, math.inf),
    "contrast": (65, math.inf),
}


def classify_phase(aorta_hu: float) -> str:
    """Return "noncontrast", "portal" or "arterial" for a finite `aorta_hu`."""
    return next(name for name, (low, high) in AORTA_HU.items() if low <= aorta_hu < high)

"""The brain template: ICBM152 2009a, symmetric, at 3 mm. `ICBM152.md` has its notice.

`python -m shared_ops.registration.brain_template FILE` computes it from the skull-stripped 1 mm T1.
"""

import sys
from functools import cache
from pathlib import Path

import numpy as np
import torch
from nibabel.affines import from_matvec
from torch import Tensor

from shared_ops.images.geometry import Grid
from shared_ops.images.resample import resample_volume
from shared_ops.io.reader import read_volume

TEMPLATE_FILE = Path(__file__).with_name("brain_template.npz")
# In MNI coordinates, and symmetric about the midline.
TEMPLATE_GRID = Grid((55, 67, 57), from_matvec(3 * np.eye(3), (-81, -117, -78)))
# The centre of the left hippocampus's bounding box, as the shipped model segments ICBM152.
LEFT_HIPPOCAMPUS = np.array([-25.5, -24.0, -12.0])


@cache
def load_brain_template() -> Tensor:
    """Return intensities in 0..1 on `TEMPLATE_GRID`; 0 outside the brain."""
    with np.load(TEMPLATE_FILE) as archive:
        return torch.from_numpy(archive["brain"]) / 255


def compute_template(icbm152_path: str | Path) -> np.ndarray:
    """Return the T1 image at `icbm152_path` on `TEMPLATE_GRID`, symmetrised, as uint8."""
    scan = read_volume(icbm152_path)
    brain = resample_volume(torch.from_numpy(scan.array), scan.grid, TEMPLATE_GRID)
    brain = brain + brain.flip(0)
    return (brain * (255 / brain.max())).round().to(torch.uint8).numpy()


if __name__ == "__main__":
    np.savez_compressed(TEMPLATE_FILE, brain=compute_template(sys.argv[1]))

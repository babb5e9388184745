"""Render a non-contrast CT from the shape model."""

import json
from collections.abc import Sequence
from pathlib import Path

import nibabel as nib
import numpy as np
import torch

from shared_ops.images.filters import apply_gaussian_blur
from shared_ops.images.geometry import make_ras_grid, make_working_grid
from shared_ops.images.resample import resample_volume

MODEL_FILE = Path(__file__).with_name("shape_model.npz")
SPACING_MM = 2.5
DESCRIPTION = b"shiftseg phantom"
_NOISE_HU = 12
_UNLABELLED_TISSUE_COUNT = 3


def read_tissue_hu() -> dict[str, int]:
    """Return unenhanced HU by tissue: air, the organs in label order, then unlabelled tissues."""
    return json.loads(MODEL_FILE.with_name("tissues.json").read_bytes())


def read_organ_hu() -> list[int]:
    """Return the unenhanced HU of the organs, in label order."""
    return list(read_tissue_hu().values())[1:-_UNLABELLED_TISSUE_COUNT]


def paint_phantom(
    spacing: Sequence[float] = (1.5, 1.5, 2.5), seed: int = 0
) -> tuple[nib.Nifti1Image, nib.Nifti1Image]:
    """Return a scan in HU, with noise from `seed`, and its labels, in RAS at `spacing` (mm)."""
    tissues = torch.from_numpy(np.load(MODEL_FILE)["tissues"])
    values = torch.tensor(list(read_tissue_hu().values()), dtype=torch.float32)
    source = make_ras_grid(tissues.shape, [SPACING_MM] * 3)
    grid = make_working_grid(source, spacing)
    image = resample_volume(apply_gaussian_blur(values[tissues.long()], [0.5] * 3), source, grid)
    image += _NOISE_HU * torch.randn(grid.shape, generator=torch.Generator().manual_seed(seed))
    organs = tissues * (tissues < len(values) - _UNLABELLED_TISSUE_COUNT)
    labels = resample_volume(organs, source, grid, nearest=True)
    scan = nib.Nifti1Image(image.round().short().numpy(), grid.affine)
    scan.header["descrip"] = DESCRIPTION
    return scan, nib.Nifti1Image(labels.numpy(), grid.affine)

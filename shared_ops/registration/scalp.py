"""Measure a head's size at its scalp, which atrophy does not move."""

from functools import cache

import numpy as np
import torch
from nibabel.affines import apply_affine
from scipy import ndimage

from shared_ops.images.geometry import Grid
from shared_ops.registration.brain_template import TEMPLATE_GRID, load_brain_template

# All lengths are in template space, so they scale with the head.
_MIN_VAULT_HEIGHT_MM = 25
_RAY_OFFSETS_MM = np.arange(7, 30, 0.5)
# From the brain's surface to the scalp's brightest layer; the mean of three adults.
_TYPICAL_SCALP_OFFSET_MM = 15


@cache
def _get_vault_rays() -> tuple[np.ndarray, float]:
    """Return points (rays, offsets, 3) outside the cranial vault, and the vault's mean radius."""
    is_brain = ndimage.binary_fill_holes(load_brain_template().numpy() > 0.2)
    is_surface = is_brain & ~ndimage.binary_erosion(is_brain)
    centre = apply_affine(TEMPLATE_GRID.affine, ndimage.center_of_mass(is_brain))
    surface = apply_affine(TEMPLATE_GRID.affine, np.argwhere(is_surface))
    vault = surface[surface[:, 2] > _MIN_VAULT_HEIGHT_MM][::4]
    radii = np.linalg.norm(vault - centre, axis=1, keepdims=True)
    directions = (vault - centre) / radii
    return vault[:, None] + _RAY_OFFSETS_MM[:, None] * directions[:, None], float(radii.mean())


def compute_scalp_volume_ratio(affine: np.ndarray, voxels: torch.Tensor, grid: Grid) -> float:
    """Return the factor from a head volume that is inferred from the brain to that from the scalp.

    It is about 1 without atrophy, and rises as the brain shrinks within the skull.

    Args:
        affine: the fit of the template's brain, from MNI to world coordinates.
        voxels: a T1-weighted head with its scalp, on `grid`.
    """
    points, radius_mm = _get_vault_rays()
    indices = apply_affine(np.linalg.inv(grid.affine) @ affine, points)
    rays = ndimage.map_coordinates(voxels.cpu().numpy(), np.moveaxis(indices, 2, 0), order=1)
    profile = np.median(rays, 0)
    weights = (profile - 0.85 * profile.max()).clip(min=1e-12)
    offset_mm = np.average(_RAY_OFFSETS_MM, weights=weights)
    return float((radius_mm + offset_mm) / (radius_mm + _TYPICAL_SCALP_OFFSET_MM)) ** 3

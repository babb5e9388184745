"""Estimate a head's intracranial volume from the template's fit and the scalp's position."""

from functools import cache

import numpy as np
import torch
from nibabel.affines import apply_affine
from scipy import ndimage

from shared_ops.images.geometry import Grid
from shared_ops.images.resample import sample_at_indices, to_device_tensor
from shared_ops.registration.brain_affine import BrainFit, refit_brain
from shared_ops.registration.brain_template import TEMPLATE_GRID, load_brain_template
from shared_ops.registration.head import prepare_head_image
from shared_ops.registration.scalp import compute_scalp_volume_ratio

_MIN_COVERAGE = 0.95
# Distance from the template's brain. Loose skull stripping keeps only nearer tissue.
_SCALP_MM = (9, 18)
_MIN_SCALP_FRACTION = 0.1


@cache
def _get_template_regions() -> tuple[float, np.ndarray, np.ndarray]:
    """The template's volume in ml, and points in its brain and where its upper scalp would be."""
    image = np.pad(load_brain_template().numpy(), 8)
    grid = TEMPLATE_GRID.crop(tuple(slice(-8, size + 8) for size in TEMPLATE_GRID.shape))
    inside = ndimage.binary_fill_holes(image > 0.2)
    distance = ndimage.distance_transform_edt(~inside, grid.spacing)
    shell = (distance >= _SCALP_MM[0]) & (distance <= _SCALP_MM[1])
    brain, scalp = (apply_affine(grid.affine, np.argwhere(m)[::7]) for m in (inside, shell))
    return float(inside.sum() * grid.voxel_ml), brain, scalp[scalp[:, 2] > 0]


def estimate_intracranial_volume(
    fit: BrainFit, voxels: torch.Tensor, grid: Grid
) -> dict[str, float | str]:
    """Return `intracranial_ml`, or else an `intracranial_note` that says why there is none."""
    template_ml, *regions = _get_template_regions()
    to_voxels = np.linalg.inv(grid.affine) @ fit.affine
    brain, scalp = (
        sample_at_indices(
            voxels, to_device_tensor(apply_affine(to_voxels, points), voxels.device)[None, None]
        )
        for points in regions
    )
    if fit.coverage < _MIN_COVERAGE:
        return {"intracranial_note": "the scan does not show the whole head"}
    if (scalp > 0.4 * brain.median()).float().mean() < _MIN_SCALP_FRACTION:
        return {"intracranial_note": "the skull has been stripped"}
    # The fit's filters are in mm, which biases it by head size, so refit at the template's size.
    zoom = np.diag([abs(np.linalg.det(fit.affine)) ** (-1 / 3)] * 3 + [1])
    image, image_grid = prepare_head_image(voxels, Grid(grid.shape, zoom @ grid.affine))
    affine = np.linalg.inv(zoom) @ refit_brain(image, image_grid, zoom @ fit.affine).affine
    volume_ratio = abs(float(np.linalg.det(affine))) * compute_scalp_volume_ratio(
        affine, voxels, grid
    )
    return {"intracranial_ml": round(template_ml * volume_ratio)}

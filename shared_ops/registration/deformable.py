"""One level of the deformable stage."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shared_ops.images.resample import compute_voxel_positions, to_device_tensor
from shared_ops.registration.deformation import Deformation
from shared_ops.registration.levels import Comparison
from shared_ops.registration.tree import build_spanning_forest, regularise_shifts

_CONSISTENCY_ITERATIONS = 10
_STIFFNESS = 0.1


def compute_deformable_update(comparison: Comparison, deformation: Deformation) -> Deformation:
    """Return `deformation` composed with one inverse-consistent update."""
    cell_size = comparison.level.cell_size
    cells = comparison.cells
    costs = torch.cat(
        [comparison.compute_costs(backwards).flatten(0, 2) for backwards in (False, True)]
    )
    shifts = regularise_shifts(
        costs, build_spanning_forest(torch.stack(comparison.images), cell_size), _STIFFNESS
    )
    update, _ = enforce_inverse_consistency(
        *(shifts / cell_size).view(2, *cells.shape, 3).movedim(-1, 1)
    )
    update_mm = torch.tensordot(to_device_tensor(cells.affine[:3, :3], update.device), update, 1)
    # Composed, not added: a composition of invertible updates does not fold.
    field = update_mm + _sample_displaced_field(deformation.resample_field(cells), update)
    return Deformation(deformation.affine, field, cells)


def enforce_inverse_consistency(forwards: Tensor, backwards: Tensor) -> tuple[Tensor, Tensor]:
    """Return both fields (3, X, Y, Z), in voxels, each moved towards the inverse of the other."""
    for _ in range(_CONSISTENCY_ITERATIONS):
        forwards, backwards = (
            (forwards - _sample_displaced_field(backwards, forwards)) / 2,
            (backwards - _sample_displaced_field(forwards, backwards)) / 2,
        )
    return forwards, backwards


def _sample_displaced_field(field: Tensor, displacements: Tensor) -> Tensor:
    """Sample `field` at each voxel's position plus `displacements`, in voxels."""
    shape = field.shape[1:]
    indices = compute_voxel_positions(shape, np.eye(4), field.device) + displacements.movedim(0, -1)
    positions = ((2 * indices + 1) / to_device_tensor(shape, field.device) - 1).flip(-1)
    sampled = F.grid_sample(
        field[None], positions[None], padding_mode="border", align_corners=False
    )
    return sampled[0]

"""A map from the world coordinates of a fixed scan to those of a moving scan."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from shared_ops.images.geometry import Grid
from shared_ops.images.resample import (
    compute_voxel_positions,
    resample_volume,
    sample_at_indices,
    split_into_slabs,
    to_device_tensor,
)


@dataclass(frozen=True, eq=False)
class Deformation:
    """Maps the fixed scan's point `x` to the moving scan's point `affine @ (x + field(x))`.

    `field` is (3, X, Y, Z) in RAS+ millimetres on `grid`; beyond it, edge values are repeated. Each
    method's `target` is a grid with the axes of `grid`, in any order and spacing.
    """

    affine: np.ndarray
    field: Tensor
    grid: Grid

    @staticmethod
    def from_affine(affine: np.ndarray, grid: Grid, device: torch.device) -> "Deformation":
        single_voxel_grid = Grid((1, 1, 1), grid.affine)
        return Deformation(affine, torch.zeros(3, 1, 1, 1, device=device), single_voxel_grid)

    def to(self, device: str | torch.device) -> "Deformation":
        return replace(self, field=self.field.to(device))

    def resample_field(self, target: Grid) -> Tensor:
        """Return `field` on `target`, as (3, X, Y, Z) in mm."""
        return torch.stack(
            [resample_volume(component, self.grid, target) for component in self.field]
        )

    def _transform_vectors(self, matrix: np.ndarray) -> Tensor:
        """Multiply the field's vectors with the linear part of `matrix`."""
        return torch.tensordot(to_device_tensor(matrix[:3, :3], self.field.device), self.field, 1)

    def iterate_displacements(self, target: Grid) -> Iterator[tuple[int, Tensor]]:
        """Yield (axis, slab) of the total displacement in mm of the voxels of `target`.

        The order is that of a NIfTI file: by axis, in slabs (z, y, x) from the first slice.
        """
        for axis, component in enumerate(self._transform_vectors(self.affine)):
            # Resampling preserves the memory layout, so the slabs need no transposition.
            column_major = component.permute(2, 1, 0).contiguous().permute(2, 1, 0)
            for slab in split_into_slabs(target, 2):
                *steps, start = ((self.affine - np.eye(4)) @ slab.affine)[axis]
                x, y, z = (
                    to_device_tensor(step * np.arange(size), component.device)
                    for step, size in zip(steps, slab.shape, strict=True)
                )
                field_values = resample_volume(column_major, self.grid, slab).permute(2, 1, 0)
                yield axis, ((z + start)[:, None, None] + y[:, None] + x).add_(field_values)

    def _iterate_source_indices(self, target: Grid, source: Grid) -> Iterator[Tensor]:
        """Yield, by slab, the indices (x, y, z, 3) in `source` of the voxels of `target`."""
        matrix = np.linalg.inv(source.affine) @ self.affine
        voxel_field = self._transform_vectors(matrix)
        for slab in split_into_slabs(target):
            indices = compute_voxel_positions(slab.shape, matrix @ slab.affine, voxel_field.device)
            for axis, component in enumerate(voxel_field):
                indices[..., axis] += resample_volume(component, self.grid, slab)
            yield indices

    def warp_volume(
        self, volume: Tensor, source: Grid, target: Grid, nearest: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return the moving `volume`, warped from `source` to `target`, and its field-of-view mask.

        Outside that mask, edge values are repeated. `nearest` preserves the values and the dtype.
        """
        max_indices = to_device_tensor(source.shape, volume.device) - 1
        values = volume.float()
        warped = []
        inside = []
        for indices in self._iterate_source_indices(target, source):
            clamped = indices.clamp(torch.zeros_like(max_indices), max_indices)
            x, y, z = indices.sub_(clamped).abs_().le(0.5).unbind(-1)
            inside.append(x & y & z)
            warped.append(sample_at_indices(values, clamped, nearest))
        return torch.cat(warped).to(volume.dtype if nearest else values.dtype), torch.cat(inside)

    def find_folded_voxels(self, target: Grid) -> Tensor:
        """Return the mask on `target` where the Jacobian determinant is not positive."""
        to_voxels = to_device_tensor(np.linalg.inv(target.affine)[:3, :3], self.field.device)
        field = torch.tensordot(to_voxels, self.resample_field(target), 1)
        x, y, z = torch.gradient(field, dim=(1, 2, 3))
        for axis, column in enumerate((x, y, z)):
            column[axis] += 1
        determinant = (x * torch.linalg.cross(y, z, dim=0)).sum(0)
        return determinant * np.linalg.det(self.affine) <= 0

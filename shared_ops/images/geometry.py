"""Voxel grids in world space. World coordinates are RAS+ millimetres."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from nibabel.affines import apply_affine, from_matvec, voxel_sizes
from nibabel.orientations import inv_ornt_aff, io_orientation
from numpy.typing import ArrayLike

Box = tuple[slice, ...]
# DICOM and ITK use LPS+ coordinates: x increases to the left, and y posteriorly.
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])

# Training augments with larger rotations, so a smaller tilt needs no oblique resampling.
MAX_TILT_DEGREES = 10.0


@dataclass(frozen=True, eq=False)
class Grid:
    """A shape, and the 4x4 affine from its voxel indices to world coordinates."""

    shape: tuple[int, ...]
    affine: np.ndarray

    @property
    def spacing(self) -> np.ndarray:
        return voxel_sizes(self.affine)

    @property
    def voxel_ml(self) -> float:
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1000

    @property
    def is_sheared(self) -> bool:
        axes = self.affine[:3, :3] / self.spacing
        return bool(np.abs(axes.T @ axes - np.eye(3)).max() > 1e-3)

    @cached_property
    def directions(self) -> np.ndarray:
        """Unit vectors of the axes as columns, reordered and flipped to be closest to RAS."""
        ras = reorient_to_ras(self)
        return ras.affine[:3, :3] / ras.spacing

    @cached_property
    def corners(self) -> np.ndarray:
        """World positions of the eight outer corners, (8, 3)."""
        return apply_affine(self.affine, list(product(*[(-0.5, n - 0.5) for n in self.shape])))

    def matches(self, other: "Grid") -> bool:
        """Return whether both grids have the same shape and corners, within 0.05 voxels."""
        drift = np.abs(self.corners - other.corners).max()
        return self.shape == other.shape and bool(drift < 0.05 * self.spacing.min())

    def crop(self, box: Box) -> "Grid":
        """Return the grid of the voxels in `box`, whose slices have non-negative bounds."""
        shift = from_matvec(np.eye(3), [side.start for side in box])
        return Grid(tuple(side.stop - side.start for side in box), self.affine @ shift)

    def flip_first_axis(self) -> "Grid":
        """Return a grid of the same voxels, with the first axis reversed."""
        flip = from_matvec(np.diag([-1.0, 1, 1]), [self.shape[0] - 1, 0, 0])
        return Grid(self.shape, self.affine @ flip)

    def subdivide_voxels(self, factor: int) -> "Grid":
        """Return a grid of the same extent with `factor` times the voxels along each axis."""
        to_original = from_matvec(np.eye(3) / factor, [(1 / factor - 1) / 2] * 3)
        return Grid(tuple(size * factor for size in self.shape), self.affine @ to_original)

    def compute_bounding_box(self, points: np.ndarray) -> Box:
        """Return the box of voxels that covers world `points` (n, 3), clipped to this grid.

        The box is empty only if the points lie outside the grid.
        """
        indices = apply_affine(np.linalg.inv(self.affine), points)
        # The tolerance keeps a rounding error at a voxel boundary from adding a voxel.
        first = np.floor(indices.min(0) + 0.501)
        last = np.floor(indices.max(0) + 0.499)
        # Points within the tolerance of one boundary belong to an adjacent voxel of the grid.
        is_on_boundary = first > last
        first = np.where(is_on_boundary, np.maximum(last, np.minimum(first, 0)), first)
        last = np.where(is_on_boundary, first, last)
        start = np.clip(first, 0, self.shape)
        stop = np.clip(last + 1, start, self.shape)
        return tuple(slice(int(low), int(high)) for low, high in zip(start, stop, strict=True))


def make_ras_grid(shape: Sequence[int], spacing: Sequence[float]) -> Grid:
    """Return an axis-aligned RAS grid with `spacing` in mm and its first voxel at the origin."""
    return Grid(tuple(shape), from_matvec(np.diag(np.asarray(spacing, float))))


def reorient_to_ras(grid: Grid) -> Grid:
    """Return a grid of the same voxels, with its axes reordered and flipped closest to RAS."""
    orientation = io_orientation(grid.affine)
    shape = tuple(grid.shape[axis] for axis in np.argsort(orientation[:, 0]))
    return Grid(shape, grid.affine @ inv_ornt_aff(orientation, grid.shape))


def make_working_grid(grid: Grid, spacing: Sequence[float]) -> Grid:
    """Return an RAS grid with `spacing` in mm that covers `grid` and has the same centre.

    It keeps a tilt of up to `MAX_TILT_DEGREES`, and does not depend on the stored axis order.
    """
    is_aligned = np.diag(grid.directions).min() >= np.cos(np.radians(MAX_TILT_DEGREES))
    return rescale_grid(
        grid, spacing, along=grid if is_aligned else make_ras_grid((1, 1, 1), (1, 1, 1))
    )


def remove_shear(grid: Grid) -> Grid:
    """Return an orthogonal grid that covers `grid`, with each slice shifted within its plane."""
    first, second, third = grid.affine[:3, :3].T
    normal = np.cross(first, second) / np.linalg.norm(np.cross(first, second))
    axes = np.stack([first, second, normal * (normal @ third)], 1)
    drift = np.linalg.solve(axes, third)[:2] * (grid.shape[2] - 1)
    origin = grid.affine[:3, 3] + axes[:, :2] @ np.floor(drift.clip(max=0))
    sizes = np.add(grid.shape[:2], np.ceil(np.abs(drift))).astype(int)
    return Grid((*sizes.tolist(), grid.shape[2]), from_matvec(axes, origin))


def rescale_grid(grid: Grid, spacing: ArrayLike, along: Grid | None = None) -> Grid:
    """Return a grid with `spacing` in mm that covers `grid` and has the same centre.

    Args:
        along: the grid whose `directions` the result has; `grid` by default.
    """
    axes = (along or grid).directions * np.asarray(spacing, float)
    extent = np.ptp(grid.corners @ np.linalg.inv(axes).T, axis=0)
    shape = np.maximum(np.ceil(extent - 0.01), 1).astype(int)
    origin = grid.corners.mean(0) - axes @ ((shape - 1) / 2)
    return Grid(tuple(shape.tolist()), from_matvec(axes, origin))

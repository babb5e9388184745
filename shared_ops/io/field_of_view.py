"""The field of view: the part of a scan's array that holds image data, and not padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from nibabel.orientations import apply_orientation, io_orientation

from shared_ops.images.geometry import Box, Grid, reorient_to_ras
from shared_ops.images.padding import find_border_runs
from shared_ops.io.volume import Volume

SAMPLE_SPACING_MM = 3.5
# No tissue and no air is at or below this value.
_MAX_PADDING_HU = -1500
# A minimum above this value is the lower limit of an intensity window, or the zero of an MRI.
_MAX_AIR_HU = -900
_CORNER_SIZE = 3


def find_longitudinal_axis(grid: Grid) -> int:
    """Return the index of the array axis that is closest to the inferior-superior direction."""
    return int(np.abs(grid.affine[2, :3] / grid.spacing).argmax())


def find_field_of_view(scan: Volume, threshold: float) -> Box:
    """Return the box of `scan` without the end slices that have no value above `threshold`."""
    axis = find_longitudinal_axis(scan.grid)
    box = [slice(0, size) for size in scan.grid.shape]
    slices = np.moveaxis(scan.array, axis, 0)
    blank_counts = [
        next((count for count, values in enumerate(ordered) if (values > threshold).any()), 0)
        for ordered in (slices, slices[::-1])
    ]
    box[axis] = slice(blank_counts[0], len(slices) - blank_counts[1])
    return tuple(box)


@dataclass(frozen=True, eq=False)
class FieldOfView:
    """A strided sample of a scan and its labels, which makes checks of the whole scan cheap.

    Attributes:
        values, labels, is_padding: arrays on `grid`, whose axes are nearest to RAS.
        padding_values: the values of the padding that differ from those of clipped tissue.
    """

    grid: Grid
    values: np.ndarray
    labels: np.ndarray
    is_padding: np.ndarray
    padding_values: tuple[float, ...]

    @cached_property
    def label_indices(self) -> dict[int, np.ndarray]:
        """The indices (3, n) of the samples of each nonzero label id."""
        flat_labels = self.labels.ravel("F")
        positions = np.flatnonzero(flat_labels > 0)
        ids = flat_labels[positions]
        return {
            label: np.array(np.unravel_index(positions[ids == label], self.grid.shape, "F"))
            for label in np.flatnonzero(np.bincount(ids)).tolist()
        }

    def contains_points(self, points: np.ndarray) -> np.ndarray:
        """Return whether each of the world `points` (n, 3), in mm, lies in image data."""
        indices = np.rint(apply_affine(np.linalg.inv(self.grid.affine), points)).astype(int)
        clipped = indices.clip(0, np.subtract(self.grid.shape, 1))
        return (indices == clipped).all(1) & ~self.is_padding[tuple(clipped.T)]

    def find_labels_near_edge(self, gap_mm: float, axes: Sequence[int] = (0, 1, 2)) -> set[int]:
        """Return the ids with at most `gap_mm` to padding or a face, along one of `axes`."""
        near_ids = set[int]()
        for axis in axes:
            step_count = int(gap_mm / self.grid.spacing[axis]) + 1
            is_near = np.moveaxis(self.is_padding, axis, 0).copy("K")
            for _ in range(step_count):
                previous = is_near.copy("K")
                is_near[1:] |= previous[:-1]
                is_near[:-1] |= previous[1:]
                is_near[[0, -1]] = True
            is_near = np.moveaxis(is_near, 0, axis) & (self.labels > 0)
            near_ids.update(np.unique(self.labels.T[is_near.T]).tolist())
        return near_ids


def sample_field_of_view(scan: Volume, labels: np.ndarray, box: Box) -> FieldOfView:
    """Sample the box `box` of `scan` and `labels` at about `SAMPLE_SPACING_MM`.

    The sample does not depend on the stored axis order. Coarser voxels are all kept.
    """
    scan = scan.crop(box)
    ras_grid = reorient_to_ras(scan.grid)
    strides = np.maximum(np.rint(SAMPLE_SPACING_MM / ras_grid.spacing), 1).astype(int)
    starts = (np.subtract(ras_grid.shape, 1) % strides) // 2
    selection = tuple(slice(start, None, step) for start, step in zip(starts, strides, strict=True))
    orientation = io_orientation(scan.grid.affine)
    values = np.asfortranarray(apply_orientation(scan.array, orientation)[selection])
    sampled_labels = np.asfortranarray(apply_orientation(labels[box], orientation)[selection])
    grid = Grid(values.shape, ras_grid.affine @ from_matvec(np.diag(strides), starts))
    return FieldOfView(grid, values, sampled_labels, *_find_padding(values))


def _find_padding(values: np.ndarray) -> tuple[np.ndarray, tuple[float, ...]]:
    """Return the mask and the values of constant regions that extend inwards from a face."""
    is_padding = ~(values > _MAX_PADDING_HU)
    minimum = np.fmin.reduce(values, axis=None)
    padding_values = []
    for value in _find_corner_values(values):
        is_equal = values == value
        if value == minimum and value > _MAX_AIR_HU:
            # Clipped fat and lung have this value too, but not in a whole column or slice.
            is_padding |= find_border_runs(is_equal.all(2, keepdims=True).T).T
            is_padding |= is_equal.all((0, 1), keepdims=True)
            continue
        padding_values.append(value)
        if value > _MAX_PADDING_HU:
            is_padding |= find_border_runs(is_equal.T).T
    return is_padding, tuple(padding_values)


def _find_corner_values(values: np.ndarray) -> set[float]:
    """Return each value that fills a corner of an axial slice; noise never does."""
    corner_values = set[float]()
    for rows, columns in product((slice(_CORNER_SIZE), slice(-_CORNER_SIZE, None)), repeat=2):
        corner = values[rows, columns]
        corner_values.update(corner[0, 0, (corner == corner[0, 0]).all((0, 1))].tolist())
    return corner_values

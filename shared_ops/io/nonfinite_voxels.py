"""Impute isolated NaN and infinite voxels."""

import numpy as np

# A larger number of non-finite voxels is treated as padding.
_MAX_NONFINITE_VOXELS = 1_000_000
_MIN_NEIGHBOURS = 3
_NEIGHBOUR_OFFSETS = np.vstack([np.eye(3, dtype=int), -np.eye(3, dtype=int)])


def impute_nonfinite_voxels(array: np.ndarray) -> None:
    """Replace each isolated NaN or infinity by the mean of its finite neighbours, in place."""
    if array.dtype.kind != "f" or np.isfinite(array.sum()):
        return
    is_nonfinite = ~np.isfinite(array)
    if np.count_nonzero(is_nonfinite) > _MAX_NONFINITE_VOXELS:
        return
    indices = np.argwhere(is_nonfinite)
    neighbour_indices = (indices + _NEIGHBOUR_OFFSETS[:, None]).clip(0, np.subtract(array.shape, 1))
    neighbours = array[tuple(neighbour_indices.T)]
    is_finite = np.isfinite(neighbours)
    is_isolated = is_finite.sum(1) >= _MIN_NEIGHBOURS
    means = neighbours[is_isolated].mean(1, where=is_finite[is_isolated])
    array[tuple(indices[is_isolated].T)] = means

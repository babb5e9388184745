"""Detect metal and streak artefacts in a CT, slice by slice."""

from collections.abc import Iterable

import numpy as np
from scipy import ndimage

from shared_ops.images.regions import expand_box
from shared_ops.io.field_of_view import FieldOfView

# Cortical bone and contrast agent stay below the first value; surgical clips below the second.
METAL_HU = 2500
MIN_METAL_ML = 0.5
# A slice is corrupted if under this fraction of its soft-tissue sample pairs differ by less than
# `SMOOTH_DIFFERENCE_HU`. White noise reaches the limit at a standard deviation of 53 HU.
MIN_SMOOTH_FRACTION = 0.27
SMOOTH_DIFFERENCE_HU = 26
# A mask can end before the corrupted slices that hide the rest of its structure.
AFFECTED_DISTANCE_MM = 15
METAL_REASON = f"artefact: metal of {METAL_HU} HU or more in the structure's slices"
STREAK_REASON = "artefact: streaks or severe noise in the structure's slices"
# In samples of the field of view.
_PAIR_OFFSET = 2
_BLOCK_SIZE = 6
_SOFT_TISSUE_HU = (-150, 250)
_MIN_BLOCK_COUNT = 15
_MIN_SLICE_COUNT = 2


def find_artefact_reasons(field: FieldOfView, label_ids: Iterable[int]) -> dict[int, list[str]]:
    """Return the review reasons of each of `label_ids` that is in or near corrupted slices.

    An empty mask gets every reason, because an artefact can hide a whole structure. Slices far
    above and below all structures, such as those of a hip prosthesis, are ignored.
    """
    reasons: dict[int, list[str]] = {label: [] for label in label_ids}
    if not field.label_indices:
        return reasons
    indices = np.concatenate(list(field.label_indices.values()), axis=1)
    margin = round(AFFECTED_DISTANCE_MM / field.grid.spacing[2])
    box = tuple(slice(axis.min(), axis.max() + 1) for axis in indices)
    box = expand_box(box, (0, 0, margin), field.grid.shape)
    is_metal = (field.values[..., box[2]] >= METAL_HU) & ~field.is_padding[..., box[2]]
    has_metal = np.count_nonzero(is_metal) * field.grid.voxel_ml >= MIN_METAL_ML
    has_streaks = _find_streak_slices(field.values[box])
    corrupted_slices = {
        METAL_REASON: is_metal.any((0, 1)) & has_metal,
        STREAK_REASON: has_streaks & (has_streaks.sum() >= _MIN_SLICE_COUNT),
    }
    for reason, is_corrupted in corrupted_slices.items():
        if not is_corrupted.any():
            continue
        is_affected = ndimage.binary_dilation(is_corrupted, np.ones(2 * margin + 1))
        for label in reasons:
            label_indices = field.label_indices.get(label)
            if label_indices is None or is_affected[label_indices[2] - box[2].start].any():
                reasons[label].append(reason)
    return reasons


def _find_streak_slices(values: np.ndarray) -> np.ndarray:
    """Return per slice of `values` (X, Y, Z) whether its soft tissue has lost its smooth areas.

    Blocks are selected by their mean, because a selection by voxel would discard the streaks.
    """
    slice_count = values.shape[2]
    columns, rows = np.array(values.shape[:2]) // _BLOCK_SIZE
    slices = values[: columns * _BLOCK_SIZE, : rows * _BLOCK_SIZE].T
    blocks = slices.reshape(slice_count, rows, _BLOCK_SIZE, columns, _BLOCK_SIZE)
    # Pixel-major, so that every operation below runs over all blocks at once.
    blocks = blocks.transpose(2, 4, 0, 1, 3).astype(np.float32, order="C")
    with np.errstate(invalid="ignore"):
        means = blocks.mean((0, 1))
        smooth_fractions = [
            (np.abs(view[_PAIR_OFFSET:] - view[:-_PAIR_OFFSET]) < SMOOTH_DIFFERENCE_HU).mean(
                (0, 1), dtype=np.float32
            )
            for view in (blocks, blocks.swapaxes(0, 1))
        ]
    is_tissue = (means > _SOFT_TISSUE_HU[0]) & (means < _SOFT_TISSUE_HU[1])
    block_counts = is_tissue.sum((1, 2))
    smooth_counts = (np.mean(smooth_fractions, axis=0) * is_tissue).sum((1, 2))
    return (block_counts >= _MIN_BLOCK_COUNT) & (smooth_counts < MIN_SMOOTH_FRACTION * block_counts)

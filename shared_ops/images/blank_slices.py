"""Find slices inside a scan whose content was replaced by a constant."""

import numpy as np
from scipy import ndimage

from shared_ops.images.padding import AIR_HU, find_edge_values

_SAMPLES_PER_AXIS = 16
_MAX_SAMPLE_COUNT = 50_000
# As a fraction of the scan's intensity range.
_FOREGROUND_LEVEL = 0.1
# As a fraction of the largest cross-section. Anatomy tapers towards a real gap of air.
_MIN_NEIGHBOUR_AREA = 0.2
# Slices on each side of a gap. The table's shell has a large area, but fewer slices.
_NEIGHBOUR_COUNT = 4
_MAX_LISTED_RUNS = 6


def describe_blank_slices(array: np.ndarray, sample: np.ndarray) -> list[str]:
    """Return a review reason for each axis of `array` along which there are blank slices.

    Background slices at either end of an axis are padding, and do not count.

    Args:
        sample: finite values of `array`.
    """
    sample = sample[:: 1 + len(sample) // _MAX_SAMPLE_COUNT]
    sample = sample[sample > AIR_HU]
    if not sample.size:
        return []
    low, high = np.percentile(sample, (1, 99))
    # A standardized MRI has a constant background that is brighter than its darkest tissue.
    background_values = find_edge_values(array)
    threshold = low + _FOREGROUND_LEVEL * (high - low)
    reasons = []
    for axis in range(3):
        runs = _find_blank_runs(np.moveaxis(array, axis, 0), threshold, background_values)
        names = [
            f"{run.start} to {run.stop - 1}" if run.stop - run.start > 1 else str(run.start)
            for run in runs[:_MAX_LISTED_RUNS]
        ]
        if len(runs) > _MAX_LISTED_RUNS:
            names.append(f"and {len(runs) - _MAX_LISTED_RUNS} more ranges")
        if names:
            reasons.append(
                f"artefact: blank slices {', '.join(names)} (indices from 0 along array axis "
                f"{axis}) are filled with a constant"
            )
    return reasons


def _find_blank_runs(
    slices: np.ndarray, threshold: float, background_values: list[float]
) -> list[slice]:
    row_step, column_step = (max(1, size // _SAMPLES_PER_AXIS) for size in slices.shape[1:])
    samples = slices[:, row_step // 2 :: row_step, column_step // 2 :: column_step]
    samples = samples.reshape(len(slices), -1)
    is_blank = _is_constant(samples)
    if is_blank.all() or not is_blank.any():
        return []
    areas = ((samples > threshold) & ~np.isin(samples, background_values)).mean(1)
    min_area = _MIN_NEIGHBOUR_AREA * areas[~is_blank].max()
    blank_runs = []
    for (run,) in ndimage.find_objects(ndimage.label(is_blank)[0]):
        before = areas[: run.start][~is_blank[: run.start]][-_NEIGHBOUR_COUNT:]
        after = areas[run.stop :][~is_blank[run.stop :]][:_NEIGHBOUR_COUNT]
        interrupts_anatomy = all(side.size and side.min() > min_area for side in (before, after))
        resembles_tissue = areas[run].max() > min_area
        middle = slices[(run.start + run.stop) // 2]
        if (interrupts_anatomy or resembles_tissue) and _is_constant(middle.reshape(1, -1)).all():
            blank_runs.append(run)
    return blank_runs


def _is_constant(rows: np.ndarray) -> np.ndarray:
    """Return whether each row has at most one value other than NaN and CT padding."""
    rows = np.nan_to_num(rows, nan=AIR_HU)
    is_padding = (rows <= AIR_HU) & (rows == rows.min(1, keepdims=True))
    return (is_padding | (rows == rows.max(1, keepdims=True))).all(1)

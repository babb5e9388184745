"""Validate and resample slice locations: sorted positions along the slice normal, in mm."""

import numpy as np

SAME_POSITION_MM = 0.01
# As a fraction of the slice step. Some scanners round positions to 0.1 mm.
STEP_TOLERANCE = 0.25
# This many consecutive equal steps are a deliberate slice step, not missing slices.
_MIN_SECTION_STEP_COUNT = 4
# A missing slice doubles the step; the transition between two acquisitions stays below this.
_MAX_STEP_RATIO = 1.6
_MAX_IRREGULAR_FRACTION = 0.25


def get_median_step(locations: np.ndarray) -> float:
    """Return the lower median of the steps between `locations`; 0 for a single slice."""
    steps = np.sort(np.diff(locations))
    return float(steps[(len(steps) - 1) // 2]) if len(steps) else 0.0


def is_evenly_spaced(locations: np.ndarray, min_tolerance_mm: float = 0) -> bool:
    """Return whether `locations` are equidistant within `STEP_TOLERANCE`.

    Args:
        min_tolerance_mm: the cumulative drift that is accepted even for thin slices.
    """
    step = get_median_step(locations)
    drift = np.abs(locations - np.linspace(locations[0], locations[-1], len(locations))).max()
    has_equal_steps = (np.abs(np.diff(locations) - step) <= STEP_TOLERANCE * step).all()
    return bool(has_equal_steps and drift <= max(STEP_TOLERANCE * step, min_tolerance_mm))


def _get_section_steps(locations: np.ndarray) -> np.ndarray:
    """Return for each step the mean step of its evenly spaced section; NaN outside a section."""
    steps = np.diff(locations)
    section_steps = np.full(len(steps), np.nan)
    start = 0
    for stop in range(1, len(steps) + 1):
        if stop == len(steps) or abs(steps[stop] - steps[start]) > STEP_TOLERANCE * steps[start]:
            if stop - start >= _MIN_SECTION_STEP_COUNT:
                section_steps[start:stop] = steps[start:stop].mean()
            start = stop
    return section_steps


def find_irregular_steps(locations: np.ndarray) -> np.ndarray:
    """Return the indices of the steps, such as gaps, that no change of the slice step explains."""
    steps = np.diff(locations)
    section_steps = _get_section_steps(locations)
    regular = np.flatnonzero(np.isfinite(section_steps))
    if len(regular) < (1 - _MAX_IRREGULAR_FRACTION) * len(steps):
        median = get_median_step(locations)
        return np.flatnonzero(np.abs(steps - median) > STEP_TOLERANCE * median)
    following = np.searchsorted(regular, np.arange(len(steps)))
    adjacent = regular[np.clip([following - 1, following], 0, len(regular) - 1)]
    return np.flatnonzero(steps > _MAX_STEP_RATIO * section_steps[adjacent].max(0))


def count_resampled_slices(locations: np.ndarray) -> int:
    """Return the number of slices that cover `locations` at the smallest step of any section."""
    section_steps = _get_section_steps(locations)
    step = np.nanmin(section_steps, initial=get_median_step(locations))
    return round(float(np.ptp(locations) / step)) + 1


def resample_slices(slices: np.ndarray, locations: np.ndarray, slice_count: int) -> np.ndarray:
    """Interpolate `slices` (Z, Y, X) at `locations` linearly to `slice_count` equidistant ones."""
    targets = np.linspace(locations[0], locations[-1], slice_count)
    resampled = np.empty((slice_count, *slices.shape[1:]), slices.dtype)
    for index, position in enumerate(np.interp(targets, locations, np.arange(len(locations)))):
        lower = min(int(position), len(slices) - 2)
        below, above = slices[lower : lower + 2].astype(np.float32)
        values = below + np.float32(position - lower) * (above - below)
        resampled[index] = np.rint(values) if slices.dtype.kind == "i" else values
    return resampled

"""Replace the padding around a scan's field of view by a value outside the range of tissue."""

import itertools

import numpy as np

AIR_HU = -1000
PADDING_HU = -2048
_MAX_FAT_HU = -50
_MIN_FAT_AND_AIR_FRACTION = 0.05
# The constant air of a clipped CT is within this distance of the darkest other voxels.
_MIN_CONTRAST_HU = 20
# Relative to the brightest tissue. Saturated tissue stays below it.
_MIN_BRIGHTNESS_RATIO = 1.25
_MIN_EDGE_FRACTION = 0.5
_MIN_PADDING_FRACTION = 0.002
_MAX_SAMPLE_COUNT = 50_000


def find_border_runs(mask: np.ndarray) -> np.ndarray:
    """Return the runs of True that start at either end of the last axis of `mask`.

    A field of view is convex, so these runs cover all of its padding, and no voxel inside it that
    has the padding value by chance.
    """
    length = mask.shape[-1]
    start = mask.argmin(-1)[..., None]
    stop = length - mask[..., ::-1].argmin(-1)[..., None]
    indices = np.arange(length)
    return mask & ((indices < start) | (indices >= stop) | mask.all(-1, keepdims=True))


def find_edge_values(array: np.ndarray) -> list[float]:
    """Return the values above air that fill half or more of an edge of a 3D `array`."""
    edge_values = set()
    for axis, first, second in itertools.product(range(3), (0, -1), (0, -1)):
        edge = np.moveaxis(array, axis, 2)[first, second]
        values, counts = np.unique(edge[edge > AIR_HU], return_counts=True)
        edge_values.update(values[(counts >= _MIN_EDGE_FRACTION * len(edge)) & np.isfinite(values)])
    return sorted(map(float, edge_values))


def choose_replacement(value: float, sample: np.ndarray, modality: str) -> float | None:
    """Return the replacement for an edge `value`; None if that is air or background already.

    Args:
        sample: finite values of the whole scan.
    """
    values = sample[sample != value]
    if not values.size:
        return None
    darkest, brightest = np.percentile(values[:: 1 + len(values) // _MAX_SAMPLE_COUNT], (0.5, 99.9))
    if modality.upper() == "CT" and np.mean(values < _MAX_FAT_HU) >= _MIN_FAT_AND_AIR_FRACTION:
        is_air = values.min() - _MIN_CONTRAST_HU <= value <= darkest + _MIN_CONTRAST_HU
        return None if is_air else PADDING_HU
    return float(values.min()) if value > _MIN_BRIGHTNESS_RATIO * abs(brightest) else None


def replace_padding(array: np.ndarray, value: float, replacement: float) -> float:
    """Set the border runs of `value` to `replacement` in place; return their fraction of `array`.

    Runs that are too few to be padding are left unchanged, and 0 is returned.
    """
    planes = array.T if array.flags.f_contiguous else array
    padding = np.stack([find_border_runs(plane == value) for plane in planes])
    fraction = np.count_nonzero(padding) / array.size
    if fraction < _MIN_PADDING_FRACTION:
        return 0
    planes[padding] = replacement
    return float(fraction)

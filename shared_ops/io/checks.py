"""Validate scans and label maps whose defects would otherwise give a wrong result silently."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from shared_ops.images.blank_slices import describe_blank_slices
from shared_ops.images.padding import choose_replacement, find_edge_values, replace_padding
from shared_ops.io.nonfinite_voxels import impute_nonfinite_voxels
from shared_ops.io.reader import Source, read_volume
from shared_ops.io.volume import Volume
from shared_ops.utils.image_errors import ImageError

_SAMPLES_PER_AXIS = 64
_MIN_GREY_LEVELS = 16
MIN_SLICES = 5


def _get_sample_strides(scan: Volume) -> list[int]:
    return [max(1, size // _SAMPLES_PER_AXIS) for size in scan.grid.shape]


def _get_sample_array(scan: Volume) -> np.ndarray:
    return scan.array[tuple(slice(None, None, stride) for stride in _get_sample_strides(scan))]


def sample_finite_values(scan: Volume) -> np.ndarray:
    """Return the finite values of a strided sample of `scan`, as a flat array."""
    sample = _get_sample_array(scan).flatten("K")
    return sample[np.isfinite(sample)] if sample.dtype.kind == "f" else sample


def normalize_padding(scan: Volume, modality: str) -> Volume:
    """Replace padding in the intensity range of tissue in place, and add a warning about it.

    Afterwards the padding of a CT is at most -1000 HU, and that of an MRI is its minimum value.
    """
    for value in find_edge_values(scan.array):
        replacement = choose_replacement(value, sample_finite_values(scan), modality)
        if replacement is None:
            continue
        if fraction := replace_padding(scan.array, value, replacement):
            warning = f"padding of value {value:g} ({fraction:.1%} of the voxels) is ignored"
            scan = replace(scan, warnings=(*scan.warnings, warning))
    return scan


def check_intensities(scan: Volume, modality: str) -> None:
    """Raise ImageError if `scan` is constant, or if `modality` is "CT" and it is not in HU."""
    values = sample_finite_values(scan)
    if not values.size or values.min() == values.max():
        raise ImageError(scan.path, "blank: all voxels are equal or not finite")
    if modality.upper() == "CT" and not (is_hounsfield(values) or _is_head_ct(scan)):
        if -1100 < np.percentile(values, 75) < -900 and np.percentile(values, 99) < -850:
            raise ImageError(scan.path, "shows only air")
        lacks_intercept = scan.series and np.isnan(scan.series.frames["intercept"]).all()
        raise ImageError(
            scan.path,
            f"not in Hounsfield units: values range from {values.min():g} to {values.max():g}, "
            "but a CT of a body has fat and air below -50 and much tissue from 0 to 100"
            + ("; its DICOM files have no RescaleIntercept" if lacks_intercept else ""),
        )


def get_slice_count_error(shape: Sequence[int]) -> str | None:
    """Return an error message if an axis of `shape` is shorter than `MIN_SLICES`, else None."""
    if min(shape) >= MIN_SLICES:
        return None
    return f"too few slices: its shape is {tuple(shape)}, and {MIN_SLICES} or more are needed"


def read_scan(source: Source, modality: str, orientation: str | None = None) -> Volume:
    """Read and validate a scan of `modality`, and correct its padding and isolated NaN voxels.

    Args:
        orientation: see `read_volume`.

    Raises:
        ImageError: as `read_volume` and `check_intensities`, or there are too few slices.
    """
    scan = read_volume(source, orientation)
    if cause := get_slice_count_error(scan.grid.shape):
        raise ImageError(scan.path, cause)
    scan = normalize_padding(scan, modality)
    check_intensities(scan, modality)
    impute_nonfinite_voxels(scan.array)
    blank_slices = describe_blank_slices(scan.array, sample_finite_values(scan))
    return replace(scan, review_reasons=(*scan.review_reasons, *blank_slices))


def is_hounsfield(values: np.ndarray) -> bool:
    """Return whether the histogram of `values` is that of a CT in Hounsfield units."""

    def get_fraction(low: float, high: float) -> float:
        return float(np.mean((values > low) & (values <= high)))

    tissue_fraction = get_fraction(-20, 300)
    # Each condition alone accepts some rescaled scans, especially with negative padding.
    is_trunk = (
        get_fraction(-np.inf, -50) > 0.01
        and get_fraction(-124, -20) > 0.002 * tissue_fraction
        and get_fraction(300, np.inf) < 0.5 * tissue_fraction
    )
    # A head has too much bone for `is_trunk`. Air, unlike padding, has noise and partial volumes.
    has_air = (
        get_fraction(-1024, -950) > 0.05
        and get_fraction(-900, -200) > 0.003
        and get_fraction(-1200, -1060) < 0.01
    )
    return tissue_fraction > 0.002 and (is_trunk or has_air)


def _is_head_ct(scan: Volume) -> bool:
    """Return whether bone encloses soft tissue in `scan`, with air or padding around it.

    A head may lack fat and noisy air. Its histogram then resembles that of a padded CT with an
    offset of 1024, but there the values of bone (the body) lie inside those of brain (the air).
    """
    sample = _get_sample_array(scan)
    brain = (sample > 5) & (sample <= 80)
    bone = sample > 200
    if brain.mean() < 0.01 or bone.mean() < 0.002 or np.mean(sample < -50) < 0.01:
        return False
    axial_plane = scan.grid.affine[:2, :3] * _get_sample_strides(scan)
    brain_mm, bone_mm = (np.argwhere(mask) @ axial_plane.T for mask in (brain, bone))
    centre = np.median(bone_mm, axis=0)
    radii = [np.median(np.linalg.norm(points - centre, axis=1)) for points in (brain_mm, bone_mm)]
    return bool(radii[0] < radii[1] and bone.mean() < 2 * brain.mean())


def check_t1(scan: Volume) -> None:
    """Raise ImageError if `scan` is a CT or a label map instead of an MRI."""
    values = sample_finite_values(scan)
    if is_hounsfield(values) or _is_head_ct(scan):
        raise ImageError(scan.path, "in Hounsfield units, as a CT is, but a T1 MRI is needed")
    if (level_count := len(np.unique(values))) < _MIN_GREY_LEVELS:
        raise ImageError(scan.path, f"has only {level_count} grey levels: a mask, not a T1 MRI")


def check_same_grid(labels: Volume, scan: Volume) -> None:
    """Raise ImageError unless the grids of `labels` and `scan` match."""
    if not labels.grid.matches(scan.grid):
        raise ImageError(labels.path, f"not on the grid of its image {scan.path}")


def check_labels(labels: Volume, scan: Volume, label_ids: Collection[int]) -> None:
    """Raise ImageError unless `labels` is on the grid of `scan` and has only `label_ids` and 0."""
    check_same_grid(labels, scan)
    unknown_ids = sorted(find_present_ids(labels.array) - set(label_ids))
    if unknown_ids:
        raise ImageError(labels.path, f"holds label ids {unknown_ids} that are not in `labels`")


def find_present_ids(labels: np.ndarray) -> set[int]:
    """Return the nonzero ids in the uint8 label map `labels`."""
    flat = labels.ravel("K")
    return set(np.flatnonzero(np.bincount(flat[flat > 0])).tolist())


def find_border_ids(labels: np.ndarray) -> set[int]:
    """Return the nonzero ids that touch a face of the uint8 label map `labels`."""
    faces = [np.moveaxis(labels, axis, 0)[end] for axis in range(3) for end in (0, -1)]
    return set().union(*map(find_present_ids, faces))

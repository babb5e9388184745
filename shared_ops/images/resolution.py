"""Estimate from the voxels how thick the slices were before an image was resampled.

An axis with n voxels that were interpolated from m slices has a covariance matrix of rank m,
whatever the interpolation. The sorted eigenvalues are the power spectrum along the axis, without
the aliased harmonics that hide thick slices in a Fourier spectrum.
"""

from collections.abc import Iterable

import numpy as np

_THICKNESSES_MM = np.array([8, 6, 5, 4, 3, 2.5])
# The axes of sharp 1 mm T1 scans differ by a factor of up to 2.3 at these slices' frequencies.
_MIN_POWER_RATIO = 0.2
# In cycles per mm. Thick slices keep this frequency, so axes differ there by anatomy alone.
_REFERENCE_FREQUENCY = 0.04
# For an image that is blurred along all axes: no anatomy's power falls faster with frequency.
_MAX_SPECTRAL_SLOPE = 4.5
_MAX_LINE_COUNT = 4000
_MIN_SLICE_COUNT = 8


def estimate_slice_thickness(voxels: np.ndarray, spacing: Iterable[float]) -> np.ndarray:
    """Return the effective slice thickness along each axis, in mm.

    It is the largest of 2.5 to 8 mm at whose Nyquist frequency the axis lacks detail, and
    otherwise the axis's `spacing`.

    Args:
        voxels: a finite 3D array of anatomy that spans about 30 mm or more along each axis.
        spacing: the voxel size along each axis, in mm.
    """
    voxel_sizes = np.fromiter(spacing, float)
    voxels = _drop_constant_slices(voxels)
    if min(voxels.shape) < _MIN_SLICE_COUNT:
        return voxel_sizes
    frequencies = np.append(_REFERENCE_FREQUENCY, 0.5 / _THICKNESSES_MM)
    power = np.array(
        [_compute_spectrum(voxels, axis, voxel_sizes[axis], frequencies) for axis in range(3)]
    )
    steepest_decay = power[:, 0].max() * (frequencies[0] / frequencies) ** _MAX_SPECTRAL_SLOPE
    anisotropy = power[:, :1] / power[:, 0].max()
    expected_power = anisotropy * np.maximum(power.max(0), steepest_decay)
    lacks_detail = (power < _MIN_POWER_RATIO * expected_power)[:, 1:]
    return np.maximum(voxel_sizes, (lacks_detail * _THICKNESSES_MM).max(1))


def _drop_constant_slices(voxels: np.ndarray) -> np.ndarray:
    """Padding would lower the rank as thick slices do."""
    varies = [np.ptp(voxels, axis=other_axes) > 0 for other_axes in ((1, 2), (0, 2), (0, 1))]
    return voxels[np.ix_(*varies)]


def _compute_spectrum(
    voxels: np.ndarray, axis: int, voxel_mm: float, frequencies: np.ndarray
) -> np.ndarray:
    """Return the power spectral density along `axis` at `frequencies`, in cycles per mm."""
    lines = np.moveaxis(voxels, axis, 0)
    stride = int(np.ceil(np.sqrt(lines[0].size / _MAX_LINE_COUNT)))
    covariance = np.cov(lines[:, ::stride, ::stride].reshape(len(lines), -1))
    eigenvalues = np.linalg.eigvalsh(covariance)[::-1].clip(np.finfo(float).tiny)
    eigenvalue_frequencies = np.arange(len(lines)) / (2 * len(lines) * voxel_mm)
    return np.exp(np.interp(frequencies, eigenvalue_frequencies, np.log(eigenvalues * voxel_mm)))

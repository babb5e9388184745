"""Simulate a repeated MRI acquisition of the same head."""

from dataclasses import replace

import numpy as np
from nibabel.affines import from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from shared_ops.images.geometry import rescale_grid
from shared_ops.io.volume import Volume, make_nifti_header

_VOXEL_MM = (0.8, 1.2)
_SHIFT_MM = 1.5
# The standard deviations of the log bias over 100 mm, and of the noise relative to bright tissue.
_BIAS = 0.1
_NOISE = 0.02


def simulate_rescan(scan: Volume, seed: int, degrees: float = 8) -> Volume:
    """Return `scan` rotated by up to `degrees`, with new voxel sizes, a bias field and noise."""
    rng = np.random.default_rng(seed)
    grid = rescale_grid(scan.grid, rng.uniform(*_VOXEL_MM, 3))
    rotation = Rotation.from_euler("xyz", rng.uniform(-degrees, degrees, 3), True).as_matrix()
    centre = grid.corners.mean(0)
    pose = from_matvec(rotation, centre - rotation @ centre + rng.uniform(-_SHIFT_MM, _SHIFT_MM, 3))
    to_scan = np.linalg.inv(scan.grid.affine) @ pose @ grid.affine
    image = ndimage.affine_transform(
        scan.array, to_scan, 0, grid.shape, np.float32, order=2, mode="nearest"
    )
    slopes = rng.normal(0, _BIAS / 100, 3) * grid.spacing
    for slope, indices in zip(slopes, np.indices(grid.shape, sparse=True), strict=True):
        image *= np.exp(slope * (indices - indices.mean())).astype(np.float32)
    noise_sd = _NOISE * np.percentile(image[::2, ::2, ::2], 95)
    noise = noise_sd * rng.standard_normal((2, *grid.shape), np.float32)
    noisy = np.hypot(image + noise[0], noise[1]).astype(np.float32)
    return replace(scan, array=noisy, grid=grid, header=make_nifti_header(grid))

"""Simulate pathologies and acquisition protocols that the training scans lack, on a labelled CT."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from scipy import ndimage

from shared_ops.images.filters import apply_gaussian_blur
from shared_ops.images.geometry import Grid, reorient_to_ras, rescale_grid
from shared_ops.images.resample import compute_voxel_positions, resample_volume, sample_at_indices
from shared_ops.io.volume import Volume, make_nifti_header
from shared_ops.measurements.diameter import measure_largest_diameter

RIGHT_KIDNEY = 2
LIVER = 6
AORTA = 8
_ANEURYSM_DIAMETER_MM = 50
_ANEURYSM_HALF_LENGTH_MM = 35


def simulate_conditions(
    scan: Volume, labels: np.ndarray
) -> Iterator[tuple[str, Volume, np.ndarray]]:
    """Yield each condition's name, modified `scan` and ground truth; `labels` has BTCV's ids."""
    grid = reorient_to_ras(scan.grid)
    image, labels = (
        _resample_array(grid, array, scan.grid) for array in (scan.array.astype("f"), labels)
    )
    rng = np.random.default_rng(0)

    def make_case(
        name: str, image: np.ndarray, labels: np.ndarray = labels, grid: Grid = grid
    ) -> tuple[str, Volume, np.ndarray]:
        return name, replace(scan, array=image, grid=grid, header=make_nifti_header(grid)), labels

    yield make_case("unchanged", image)
    noise = ndimage.gaussian_filter(rng.normal(size=grid.shape), (0.6, 0.6, 0))
    yield make_case("noise of 40 HU", image + (40 * noise / noise.std()).astype("f"))
    for slice_mm in (1, 5):
        resliced_grid = rescale_grid(grid, [*grid.spacing[:2], slice_mm])
        yield make_case(
            f"slices of {slice_mm} mm",
            _resample_array(resliced_grid, image, grid),
            _resample_array(resliced_grid, labels, grid),
            resliced_grid,
        )
    prone_grid = Grid(grid.shape, grid.affine @ np.diag([-1, -1, 1, 1]))
    yield make_case("stored prone", image[::-1, ::-1].copy(), labels[::-1, ::-1].copy(), prone_grid)
    liver = apply_gaussian_blur(torch.from_numpy(labels == LIVER).float(), [0.5] * 3).numpy()
    yield make_case("liver at 0 HU", image - liver * np.median(image[labels == LIVER]))
    yield make_case(
        "stone and stent", np.where(_make_metal_mask(labels, grid), np.float32(1200), image)
    )
    yield make_case("aorta of 5 cm", *_add_aneurysm(image, labels, grid))


def _resample_array(target: Grid, array: np.ndarray, source: Grid) -> np.ndarray:
    is_labels = array.dtype == np.uint8
    return resample_volume(torch.from_numpy(array), source, target, is_labels).contiguous().numpy()


def _compute_infrarenal_offsets(labels: np.ndarray, grid: Grid) -> np.ndarray:
    """Return each voxel's offset in mm (X, Y, Z, 3) from the centre of the infrarenal aorta."""
    aorta = np.argwhere(labels == AORTA)
    height = np.argwhere(labels == RIGHT_KIDNEY)[:, 2].mean() - 20 / grid.spacing[2]
    height = max(height, aorta[:, 2].min() + _ANEURYSM_HALF_LENGTH_MM / grid.spacing[2])
    centre = aorta[np.abs(aorta[:, 2] - height) <= 1].mean(0)
    return ((np.indices(grid.shape).T - centre).T.transpose(1, 2, 3, 0) * grid.spacing).astype("f")


def _make_metal_mask(labels: np.ndarray, grid: Grid) -> np.ndarray:
    kidney = np.argwhere(labels == RIGHT_KIDNEY)
    is_outside_seed = np.ones(grid.shape, bool)
    is_outside_seed[tuple(kidney[np.linalg.norm(kidney - kidney.mean(0), axis=1).argmin()])] = False
    wall = (labels == AORTA) & ~ndimage.binary_erosion(labels == AORTA, np.ones((3, 3, 1)))
    stent = wall & (np.abs(_compute_infrarenal_offsets(labels, grid)[..., 2]) < 40)
    return stent | (ndimage.distance_transform_edt(is_outside_seed, grid.spacing) <= 5)


def _add_aneurysm(
    image: np.ndarray, labels: np.ndarray, grid: Grid
) -> tuple[np.ndarray, np.ndarray]:
    """Dilate the aorta anteriorly, with an area-preserving displacement of the adjacent tissue."""
    offsets = _compute_infrarenal_offsets(labels, grid)
    segment_mask = (labels == AORTA) & (np.abs(offsets[..., 2]) < 30)
    diameter = measure_largest_diameter(segment_mask, grid)
    assert diameter is not None
    original_radius = diameter.mm / 2
    new_radius = original_radius + (_ANEURYSM_DIAMETER_MM / 2 - original_radius) * np.exp(
        -((offsets[..., 2] / _ANEURYSM_HALF_LENGTH_MM) ** 2)
    )
    recentred = offsets[..., :2].copy()
    recentred[..., 1] -= new_radius - original_radius
    radius = np.linalg.norm(recentred, axis=-1) + 1e-6
    source_radius = np.where(
        radius < new_radius,
        radius * original_radius / new_radius,
        np.sqrt(np.abs(radius**2 - new_radius**2) + original_radius**2),
    )
    fade = np.exp(-((np.maximum(radius - new_radius, 0) / 30) ** 2))
    shift = (recentred * (source_radius / radius)[..., None] - offsets[..., :2]) * fade[..., None]
    indices = compute_voxel_positions(grid.shape, np.eye(4), torch.device("cpu"))
    indices[..., :2] += torch.from_numpy(shift / grid.spacing[:2])
    warped = sample_at_indices(torch.from_numpy(labels).float(), indices, nearest=True).byte()
    return sample_at_indices(torch.from_numpy(image), indices).numpy(), warped.numpy()

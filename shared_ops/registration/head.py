"""Find both hippocampi in a T1 head."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from nibabel.affines import apply_affine, from_matvec
from scipy.linalg import polar

from shared_ops.images.geometry import Grid, rescale_grid
from shared_ops.images.resample import resample_volume
from shared_ops.io.volume import Volume
from shared_ops.registration.brain_affine import FINE_MM, BrainFit, fit_brain
from shared_ops.registration.brain_template import LEFT_HIPPOCAMPUS, TEMPLATE_GRID
from shared_ops.utils.image_errors import ImageError

SIDES = ("left", "right")
MAX_HEAD_MM = 600
MIN_SIMILARITY = 0.3
MIN_COVERAGE = 0.2
# T1 heads give 0.5 to 0.6, and FLAIR heads up to 0.35.
CERTAIN_SIMILARITY = 0.4
_SCALE_LIMITS = (0.55, 1.35)
_RETRY_SCALE_FACTORS = (1.4, 1 / 1.4)
# Relative to the template. The mean scales are intracranial volumes of 900 and 2200 ml.
_TYPICAL_SCALE = 0.9
_ADULT_MEAN_SCALES = (0.78, 1.05)
_ADULT_AXIS_SCALES = (0.7, 1.13)
_SIDE_SIGNS = ([1, 1, 1], [-1, 1, 1])
# In MNI coordinates, from tail to head: the mean of the shipped model's masks of 14 hippocampi.
_LEFT_CENTRELINE = np.array(
    [
        [-27.4, -35, -5.6],
        [-29.7, -30, -10.9],
        [-30.5, -25, -14.9],
        [-29.7, -20, -18.8],
        [-27.3, -15, -21.5],
        [-24.7, -11, -24.0],
    ]
)
# The network is trained on larger rotations, so a smaller one is not worth an interpolation.
_MAX_TILT_DEGREES = 15


@dataclass(frozen=True)
class Head:
    """The template's `fit` to a head, and the expected hippocampus of each of `SIDES`.

    Attributes:
        centrelines: world points (N, 3) along each hippocampus.
        coverages: the fraction of those points that lie within the scan.
    """

    fit: BrainFit
    centrelines: list[np.ndarray]
    coverages: list[float]


def fit_head(voxels: torch.Tensor, grid: Grid) -> BrainFit:
    """Register the template to `voxels` on `grid`, whose minimum must be 0."""
    return fit_brain(*prepare_head_image(voxels, grid))


def prepare_head_image(voxels: torch.Tensor, grid: Grid) -> tuple[torch.Tensor, Grid]:
    """Return the image and grid that `fit_brain` requires: RAS, `FINE_MM`, scaled to about 0..1."""
    downsampled_grid = rescale_grid(grid, [FINE_MM] * 3)
    ras_grid = rescale_grid(grid, [FINE_MM] * 3, along=TEMPLATE_GRID)
    image = (
        resample_volume(resample_volume(voxels, grid, downsampled_grid), downsampled_grid, ras_grid)
        .cpu()
        .contiguous()
    )
    bright_intensity = float(np.percentile(image[image >= image.mean()], 90))
    return image.div_(bright_intensity).nan_to_num_(0).clamp_(0, 1.2), ras_grid


def find_brain(scan: Volume, voxels: torch.Tensor) -> BrainFit:
    """Return the template's fit to `voxels`, the values of `scan` shifted to a minimum of 0.

    Raises:
        ImageError: the scan is too large for a head, or no brain fits it.
    """
    if (extent := (scan.grid.spacing * scan.grid.shape).max()) > MAX_HEAD_MM:
        raise ImageError(
            scan.path, f"spans {extent:.0f} mm, over the limit of {MAX_HEAD_MM} mm for a head"
        )
    fit = fit_head(voxels, scan.grid)
    is_brain = _is_brain(fit, MIN_SIMILARITY)
    if is_brain and fit.similarity >= CERTAIN_SIMILARITY:
        return fit
    # The search covers human sizes only. A rescaled retry must reach a higher similarity.
    for factor in _RETRY_SCALE_FACTORS:
        zoom = np.diag([factor, factor, factor, 1])
        retry = fit_head(voxels, Grid(scan.grid.shape, zoom @ scan.grid.affine))
        if _is_brain(retry, CERTAIN_SIMILARITY):
            return replace(retry, affine=np.linalg.inv(zoom) @ retry.affine)
    if not is_brain:
        raise ImageError(
            scan.path,
            "found no hippocampi: too large for a crop, and registration to the brain template "
            f"failed (similarity {fit.similarity:.2f}, minimum {MIN_SIMILARITY}; coverage "
            f"{fit.coverage:.0%}, minimum {MIN_COVERAGE:.0%}); check that it is a T1 scan of most "
            "of a head, and check the orientation in its header",
        )
    return fit


def _get_axis_scales(fit: BrainFit) -> np.ndarray:
    return np.linalg.svd(fit.affine[:3, :3], compute_uv=False)


def _get_mean_scale(fit: BrainFit) -> float:
    return float(np.cbrt(_get_axis_scales(fit).prod()))


def _is_brain(fit: BrainFit, min_similarity: float) -> bool:
    scales = _get_axis_scales(fit)
    is_similar = fit.similarity >= min_similarity and fit.coverage >= MIN_COVERAGE
    return bool(is_similar and _SCALE_LIMITS[0] < scales.min() and scales.max() < _SCALE_LIMITS[1])


def check_head_size(fit: BrainFit) -> list[str]:
    """Return the review reason, if any, for a brain that is too large or small for an adult's."""
    scales = _get_axis_scales(fit)
    is_plausible = (
        _ADULT_MEAN_SCALES[0] <= _get_mean_scale(fit) <= _ADULT_MEAN_SCALES[1]
        and _ADULT_AXIS_SCALES[0] <= scales.min()
        and scales.max() <= _ADULT_AXIS_SCALES[1]
    )
    if is_plausible:
        return []
    low, high = np.sort(scales)[[0, -1]] / _TYPICAL_SCALE
    return [
        f"implausible size: the brain's axes are {low:.2f} to {high:.2f} times as long as a "
        "typical adult's, so check the voxel sizes in the header"
    ]


def locate_hippocampi(fit: BrainFit, grid: Grid) -> Head:
    """Return where `fit` expects the hippocampi, and how much of each the scan's `grid` covers."""
    centrelines = [apply_affine(fit.affine, _LEFT_CENTRELINE * signs) for signs in _SIDE_SIGNS]
    coverages = [
        float(
            np.mean(
                [all(grid.crop(grid.compute_bounding_box(point[None])).shape) for point in points]
            )
        )
        for points in centrelines
    ]
    return Head(fit, centrelines, coverages)


def make_hippocampus_grids(
    scan: Volume, fit: BrainFit, size_mm: Sequence[float], spacing: Sequence[float]
) -> list[Grid]:
    """Return a grid around each of `SIDES`. The right one has a reversed x axis, which mirrors it.

    A grid may lie outside the scan. For a head of implausible size, `size_mm` and `spacing` are
    scaled with it, so that the network sees a hippocampus of the usual size.
    """
    rotation = polar(fit.affine[:3, :3])[0]
    scan_directions = scan.grid.directions
    scan_affine = scan.grid.affine
    is_upright = (scan_directions * rotation).sum(0).min() >= np.cos(np.radians(_MAX_TILT_DEGREES))
    shape = np.round(np.divide(size_mm, spacing)).astype(int)
    zoom = _get_mean_scale(fit) / _TYPICAL_SCALE if check_head_size(fit) else 1
    grids = []
    for signs in _SIDE_SIGNS:
        centre = apply_affine(fit.affine, LEFT_HIPPOCAMPUS * signs)
        axes = (scan_directions if is_upright else rotation) * spacing * signs * zoom
        corner = centre - axes @ (shape - 1) / 2
        if is_upright:
            corner = apply_affine(
                scan_affine, apply_affine(np.linalg.inv(scan_affine), corner).round()
            )
        grids.append(Grid(tuple(shape.tolist()), from_matvec(axes, corner)))
    return grids

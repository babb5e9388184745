"""The stages of a registration, and its checks."""

from dataclasses import dataclass

import numpy as np
import torch
from nibabel.affines import apply_affine
from torch import Tensor

from shared_ops.images.filters import scale_window
from shared_ops.images.geometry import Grid, reorient_to_ras
from shared_ops.io.checks import check_intensities, is_hounsfield, sample_finite_values
from shared_ops.io.volume import Volume
from shared_ops.registration.affine import compute_affine_update, find_best_translation
from shared_ops.registration.deformable import compute_deformable_update
from shared_ops.registration.deformation import Deformation
from shared_ops.registration.descriptors import CT_WINDOW, compute_block_mean
from shared_ops.registration.levels import Comparison, Image, Level
from shared_ops.utils.errors import UsageError
from shared_ops.utils.image_errors import ImageError

STAGES = ("none", "affine", "deformable")
MIN_EXTENT_MM = 24
# Two patients score about 0.6, and different parts of the body 0.3 to 0.4.
MIN_SIMILARITY = 0.5
_MARGIN_MM = 24
_AFFINE_LEVELS = (Level(12, 2, 4, 2), Level(8, 3, 2, 2), Level(4, 6, 1, 1))
_DEFORMABLE_LEVELS = (
    Level(12, 2, 4, 2),
    # Run twice, which recovers large motion better than one run with a larger radius.
    *[Level(8, 2, 3, 2)] * 2,
    *[Level(6, 2, 2, 2)] * 2,
    Level(4, 3, 2, 1),
    Level(3, 3, 1, 1),
)
_EVALUATION_LEVEL = Level(8, 1, 0, 2)


@dataclass(frozen=True, eq=False)
class Registration:
    """The result of `register_volumes`.

    Attributes:
        deformations, similarity: by stage. The other attributes describe the last stage.
        folded: the fraction of the overlap whose Jacobian determinant is not positive.
        confidence: 0..1 on `region`; below 1 only after a deformable registration of CT.
    """

    deformations: dict[str, Deformation]
    similarity: dict[str, float]
    folded: float
    confidence: Tensor
    region: Grid

    @property
    def deformation(self) -> Deformation:
        return [*self.deformations.values()][-1]


@torch.no_grad()
def register_volumes(
    fixed: Volume, moving: Volume, device: torch.device, last_stage: str = "deformable"
) -> Registration:
    """Find where each point of `fixed` lies in `moving`.

    Args:
        last_stage: one of `STAGES`. "none" uses only the geometry in the headers.

    Raises:
        UsageError: `last_stage` is unknown.
        ImageError: a scan is blank, holds NaN or is too thin, or the two show no common anatomy.
    """
    if last_stage not in STAGES:
        raise UsageError(f"registration is one of {', '.join(STAGES)}, not {last_stage!r}")
    pair = _ImagePair(fixed, moving, device)
    deformations = {"none": pair.make_linear_deformation(np.eye(4))}
    if last_stage != "none":
        deformations["affine"] = pair.register_affine()
    region = pair.find_shared_region([*deformations.values()][-1].affine)
    if last_stage == "deformable":
        deformations["deformable"] = pair.register_deformable(deformations["affine"], region)
    comparisons = {
        name: pair.compare_images(region, deformation, _EVALUATION_LEVEL)
        for name, deformation in deformations.items()
    }
    final = comparisons[last_stage]
    if last_stage == "deformable" and final.similarity < MIN_SIMILARITY:
        raise pair.make_no_overlap_error(
            f"similarity {final.similarity:.2f} is below the minimum of {MIN_SIMILARITY}"
        )
    has_confidence = last_stage == "deformable" and pair.fixed.is_ct
    fine_grid = final.steps.subdivide_voxels(4)
    folded = compute_block_mean(deformations[last_stage].find_folded_voxels(fine_grid).float(), 4)
    return Registration(
        deformations,
        {name: comparison.similarity for name, comparison in comparisons.items()},
        float((folded * final.overlap).sum() / final.overlap.sum()),
        final.confidence if has_confidence else torch.ones(final.voxels.shape),
        final.voxels,
    )


def compute_intensity_windows(*scans: Volume) -> list[tuple[float, float]]:
    """Return a window per scan: `CT_WINDOW` if all are CT, else its range without outliers."""
    samples = [sample_finite_values(scan) for scan in scans]
    if all(map(is_hounsfield, samples)):
        return [CT_WINDOW] * len(scans)
    return [
        (float(values.min()), float(np.percentile(values[values > values.min()], 99.5)))
        for values in samples
    ]


class _ImagePair:
    def __init__(self, fixed: Volume, moving: Volume, device: torch.device) -> None:
        self.scans = (fixed, moving)
        self.device = device
        for scan in self.scans:
            _validate_scan(scan)
        spacings = [reorient_to_ras(scan.grid).spacing for scan in self.scans]
        spacing = np.max([*spacings, np.full(3, _DEFORMABLE_LEVELS[-1].step_mm / 2)], axis=0)
        self.fixed, self.moving = (
            self._prepare_image(scan, window).downsample_to(spacing).crop_to_body()
            for scan, window in zip(self.scans, compute_intensity_windows(*self.scans), strict=True)
        )

    def _prepare_image(self, scan: Volume, window: tuple[float, float]) -> Image:
        voxels = torch.from_numpy(scan.array).to(self.device).float()
        return Image(scale_window(voxels, window), scan.grid, is_ct=window == CT_WINDOW)

    def make_linear_deformation(self, affine: np.ndarray) -> Deformation:
        return Deformation.from_affine(affine, self.fixed.grid, self.device)

    def compare_images(self, region: Grid, deformation: Deformation, level: Level) -> Comparison:
        return Comparison(self.fixed, self.moving, region, deformation, level)

    def register_affine(self) -> Deformation:
        affine = find_best_translation(self.fixed, self.moving)
        for level in _AFFINE_LEVELS:
            comparison = self.compare_images(
                self.find_shared_region(affine), self.make_linear_deformation(affine), level
            )
            affine = affine @ compute_affine_update(comparison)
        return self.make_linear_deformation(affine)

    def register_deformable(self, deformation: Deformation, region: Grid) -> Deformation:
        for level in _DEFORMABLE_LEVELS:
            deformation = compute_deformable_update(
                self.compare_images(region, deformation, level), deformation
            )
        return deformation

    def find_shared_region(self, affine: np.ndarray) -> Grid:
        """Return the scans' overlap under `affine`, plus a search margin within either scan."""
        grid = self.fixed.grid
        corners = apply_affine(np.linalg.inv(affine @ grid.affine), self.moving.grid.corners) + 0.5
        starts = np.sort([corners.min(0), [0] * 3], 0)
        ends = np.sort([corners.max(0), grid.shape], 0)
        if min((ends[0] - starts[1]) * grid.spacing) < MIN_EXTENT_MM:
            raise self.make_no_overlap_error(f"they overlap by less than {MIN_EXTENT_MM} mm")
        margin = _MARGIN_MM / grid.spacing
        start = np.maximum(starts[0], starts[1] - margin)
        end = np.minimum(ends[1], ends[0] + margin)
        return grid.crop(
            tuple(
                slice(round(lower), round(upper)) for lower, upper in zip(start, end, strict=True)
            )
        )

    def make_no_overlap_error(self, cause: str) -> ImageError:
        fixed, moving = self.scans
        return ImageError(moving.path, f"no anatomy in common with {fixed.path} was found: {cause}")


def _validate_scan(scan: Volume) -> None:
    if scan.array.dtype.kind == "f" and not np.isfinite(scan.array).all():
        raise ImageError(scan.path, "holds NaN or infinite values, which cannot be registered")
    check_intensities(scan, modality="any")
    if (extent := min(scan.grid.spacing * scan.grid.shape)) < MIN_EXTENT_MM:
        raise ImageError(
            scan.path,
            f"is {extent:.0f} mm thick, but registration requires at least {MIN_EXTENT_MM} mm",
        )

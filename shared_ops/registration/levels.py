"""The image pair and its descriptors at one level of the displacement search."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from shared_ops.images.filters import apply_gaussian_blur
from shared_ops.images.geometry import Grid, reorient_to_ras, rescale_grid
from shared_ops.images.regions import find_body_box
from shared_ops.images.resample import resample_volume
from shared_ops.registration.deformation import Deformation
from shared_ops.registration.descriptors import (
    MIND_CHANNELS,
    compute_block_mean,
    compute_mind_ssc,
    compute_tissue_channel,
    compute_tissue_fraction,
)
from shared_ops.registration.search import compute_displacement_costs

_BODY_MARGIN_MM = 12
# After this blur, an edge offset of 1.5 mm gives `_MIN_MISMATCH`, and 5 mm `_MAX_MISMATCH`.
_CONFIDENCE_SIGMA_MM = 6.0
_MIN_MISMATCH = 0.1
_MAX_MISMATCH = 0.35


@dataclass(frozen=True)
class Level:
    """Cells of `cell_size`³ steps are searched over shifts of up to `radius` steps of `step_mm`.

    Descriptors are computed at `pool_size` voxels per step.
    """

    step_mm: float
    cell_size: int
    radius: int
    pool_size: int


@dataclass(frozen=True, eq=False)
class Image:
    """Intensities scaled to 0..1; from `CT_WINDOW` if `is_ct`."""

    values: Tensor
    grid: Grid
    is_ct: bool

    def downsample_to(self, spacing: np.ndarray) -> "Image":
        grid = rescale_grid(self.grid, spacing)
        return Image(resample_volume(self.values, self.grid, grid).contiguous(), grid, self.is_ct)

    def crop_to_body(self) -> "Image":
        box = find_body_box(
            self.values, np.ceil(_BODY_MARGIN_MM / self.grid.spacing).astype(int).tolist()
        )
        return Image(self.values[box], self.grid.crop(box), self.is_ct)


class Comparison:
    """`fixed`, and `moving` warped by `deformation`, within `region`.

    Attributes:
        cells, steps, voxels: the grids of `level`, from coarse to fine.
        images, descriptors: of both scans, on `steps`.
        overlap: the fraction of each step in which both scans have data.
    """

    def __init__(
        self, fixed: Image, moving: Image, region: Grid, deformation: Deformation, level: Level
    ) -> None:
        self.level = level
        self.cells = rescale_grid(region, [level.step_mm * level.cell_size] * 3)
        self.steps = self.cells.subdivide_voxels(level.cell_size)
        voxels = self.steps.subdivide_voxels(level.pool_size)
        # Descriptors are comparable only at equal resolution, so both use the coarser one.
        spacings = [reorient_to_ras(image.grid).spacing for image in (fixed, moving)]
        spacing = np.max([*spacings, voxels.spacing], axis=0)
        fixed = fixed.downsample_to(spacing)
        moving = moving.downsample_to(spacing)
        warped, is_in_moving = deformation.warp_volume(moving.values, moving.grid, voxels)
        is_in_fixed = torch.zeros_like(is_in_moving)
        is_in_fixed[voxels.compute_bounding_box(fixed.grid.corners)] = True
        images = (resample_volume(fixed.values, fixed.grid, voxels).contiguous(), warped)
        self.voxels = voxels
        self._fine_images = images
        self.overlap = compute_block_mean((is_in_moving & is_in_fixed).float(), level.pool_size)
        self.images = [compute_block_mean(image, level.pool_size) for image in images]
        extractors = (
            (compute_mind_ssc, compute_tissue_channel) if fixed.is_ct else (compute_mind_ssc,)
        )
        self.descriptors = [
            torch.cat([extract(image, level.pool_size) for extract in extractors])
            for image in images
        ]

    @property
    def similarity(self) -> float:
        """The correlation of the MIND descriptors in the overlap: 1 if equal, 0 if unrelated.

        Voxels are weighted by brightness, since the body outlines of any two scans are similar.
        """
        weight = self.overlap * apply_gaussian_blur(torch.maximum(*self.images), [1.0] * 3)
        fixed, moving = (descriptors[:MIND_CHANNELS] * weight for descriptors in self.descriptors)
        return float(torch.cosine_similarity(fixed.flatten(), moving.flatten(), dim=0))

    @property
    def confidence(self) -> Tensor:
        """Per voxel of `voxels` in CT: 1 where the edges of fat and air are aligned, down to 0.

        MIND would also penalise structures that only one phase shows, which training needs most.
        """
        fixed, moving = (compute_tissue_fraction(image) for image in self._fine_images)
        mismatch = apply_gaussian_blur(
            (fixed - moving).abs_(), _CONFIDENCE_SIGMA_MM / self.voxels.spacing
        )
        return ((_MAX_MISMATCH - mismatch) / (_MAX_MISMATCH - _MIN_MISMATCH)).clamp_(0, 1)

    def compute_costs(self, backwards: bool) -> Tensor:
        """Return the displacement costs from fixed to moving, or if `backwards` the reverse."""
        source, target = self.descriptors[:: -1 if backwards else 1]
        return compute_displacement_costs(
            source, target, self.overlap, self.level.cell_size, self.level.radius
        )

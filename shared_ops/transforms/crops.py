"""From a T1 scan to its hippocampus crops, and from their probabilities back to the scan."""

from collections.abc import Sequence

import numpy as np
import torch
from monai.transforms import Transform
from torch import Tensor

from shared_ops.images.geometry import Box, Grid, make_working_grid, reorient_to_ras
from shared_ops.images.label_ids import probabilities_to_labels
from shared_ops.images.regions import find_padded_box
from shared_ops.images.resample import is_parallel, resample_volume
from shared_ops.io.checks import check_t1, find_border_ids
from shared_ops.io.volume import Volume
from shared_ops.metrics.quality import compute_soft_dice
from shared_ops.registration.head import (
    SIDES,
    check_head_size,
    find_brain,
    locate_hippocampi,
    make_hippocampus_grids,
)
from shared_ops.registration.intracranial import estimate_intracranial_volume
from shared_ops.transforms.hippocampus_assessment import assess_scan
from shared_ops.transforms.hippocampus_checks import Candidate
from shared_ops.transforms.metadata import attach_geometry, strip_metadata
from shared_ops.transforms.scan import to_finite_tensor
from shared_ops.utils.image_errors import ImageError
from shared_ops.utils.types import DataDict

# Along the R, A and S axes. A wider scan may contain both hippocampi.
MAX_CROP_MM = (72, 96, 96)
MIN_CROP_MM = 16
# Axial slices of 3 mm lose 5% of the volume, of 4 mm 16%, and of 5 mm 32%.
MAX_VOXEL_MM = 3
_CONFIDENCE_SMOOTHING_VOXELS = 50


def is_crop(grid: Grid) -> bool:
    """Return whether the extent of `grid` is within `MAX_CROP_MM`."""
    return bool(np.all(_compute_extent(grid) <= np.add(MAX_CROP_MM, 0.5)))


def _compute_extent(grid: Grid) -> np.ndarray:
    ras = reorient_to_ras(grid)
    return ras.spacing * ras.shape


def _check_size(scan: Volume) -> None:
    if (extent_mm := _compute_extent(scan.grid).min()) < MIN_CROP_MM:
        raise ImageError(
            scan.path,
            f"only {extent_mm:.0f} mm across: too thin for a hippocampus, which needs "
            f"{MIN_CROP_MM} mm or more",
        )
    if (slice_mm := scan.grid.spacing.max().round(1)) > MAX_VOXEL_MM:
        raise ImageError(
            scan.path,
            f"has slices of {slice_mm:g} mm, but hippocampal volumetry needs {MAX_VOXEL_MM} mm "
            "or less",
        )


class ToCropsd(Transform):
    """Resample `scan` to crops `image` (K, X, Y, Z), in its units, on `grids` of `spacing` (mm).

    A crop gives K = 1. A head gives two crops of size `head_crop_mm`: the left, then the
    mirrored right. `is_covered` is true for each crop with half of its hippocampus in the scan.

    Args:
        head_crop_mm: None for a model of other anatomy than the hippocampus. It accepts only
            crops, and `is_hippocampus` is false.
        require_both_sides: refuse a head if one side is not covered, and not only if both are.

    Raises:
        ImageError: the scan is not a T1 head or crop, or its size or slice thickness is invalid.
    """

    def __init__(
        self,
        spacing: Sequence[float],
        head_crop_mm: Sequence[float] | None,
        device: str | torch.device,
        require_both_sides: bool = True,
    ) -> None:
        self.spacing = spacing
        self.head_crop_mm = head_crop_mm
        self.device = device
        self.require_both_sides = require_both_sides

    def __call__(self, data: DataDict) -> DataDict:
        scan = data["scan"]
        check_t1(scan)
        _check_size(scan)
        voxels = to_finite_tensor(scan, self.device)
        min_intensity = voxels.min().item()
        voxels -= min_intensity
        # Blank slices are padding, so the scan ends where they begin.
        signal_box = find_padded_box(voxels > 0, (0, 0, 0))
        if is_crop(scan.grid):
            fields: DataDict = {
                "grids": [make_working_grid(scan.grid, self.spacing)],
                "is_covered": [True],
                "intracranial": {"intracranial_note": "the scan is a crop"},
            }
        elif self.head_crop_mm is None:
            raise ImageError(
                scan.path,
                "is larger than the crops that this model was trained on, which span at most "
                f"{MAX_CROP_MM} mm; crop it to the structure",
            )
        else:
            fields = self._locate_sides(scan, voxels, signal_box, self.head_crop_mm)
        fields["is_hippocampus"] = self.head_crop_mm is not None
        crops = torch.stack([_extract_crop(voxels, scan.grid, grid) for grid in fields["grids"]])
        fields |= {"min_intensity": min_intensity, "signal_box": signal_box}
        return data | fields | {"image": crops.add_(min_intensity)}

    def _locate_sides(
        self, scan: Volume, voxels: Tensor, signal_box: Box, size_mm: Sequence[float]
    ) -> DataDict:
        fit = find_brain(scan, voxels)
        head = locate_hippocampi(fit, scan.grid.crop(signal_box))
        covered = [coverage >= 0.5 for coverage in head.coverages]
        if not (all(covered) if self.require_both_sides else any(covered)):
            side = SIDES[covered.index(False)]
            raise ImageError(scan.path, f"the {side} hippocampus lies outside the scan")
        if check_head_size(fit):
            intracranial: DataDict = {"intracranial_note": "the head's size is implausible"}
        else:
            intracranial = estimate_intracranial_volume(fit, voxels, scan.grid)
        return {
            "grids": make_hippocampus_grids(scan, fit, size_mm, self.spacing),
            "is_covered": covered,
            "intracranial": intracranial,
            "head": head,
        }


def _extract_crop(voxels: Tensor, source: Grid, grid: Grid) -> Tensor:
    box = source.compute_bounding_box(grid.corners)
    if not voxels[box].numel():
        return voxels.new_zeros(grid.shape)
    if is_parallel(source, grid):
        return resample_volume(voxels[box], source.crop(box), grid)
    # An oblique resampling does not average, so a finer scan is first sampled at its resolution.
    fine = grid.subdivide_voxels(max(1, round(grid.spacing.min() / source.spacing.min())))
    return resample_volume(resample_volume(voxels[box], source.crop(box), fine), fine, grid)


def compute_confidence(parts: Tensor) -> float:
    """Return the mean probability within the mask of the foreground `parts` (C, X, Y, Z).

    The voxel count is smoothed, so that a tiny confident mask scores below a hippocampus.
    """
    foreground = parts.sum(0)
    mask = foreground > 0.5
    return float((foreground * mask).sum() / (mask.sum() + _CONFIDENCE_SMOOTHING_VOXELS))


class CropsToScand(Transform):
    """Turn the probabilities `pred` on `grids` into uint8 labels (1, X, Y, Z) on the scan's grid.

    A head's right side gets the ids after those of its left side, and `labels` names them all.
    The new `pred` is a `MetaTensor` with the scan's affine. By id, `cut_off`, `outside_scan` and
    `review_reasons` determine the status.

    Args:
        min_ml, min_probability: a mask that is smaller, or has a lower mean probability, is not
            detected as a hippocampus.

    Raises:
        ImageError: the scan shows no hippocampus.
    """

    def __init__(
        self, labels: Sequence[str], min_ml: float = 0, min_probability: float = 0
    ) -> None:
        self.labels = labels
        self.min_ml = min_ml
        self.min_probability = min_probability

    def __call__(self, data: DataDict) -> DataDict:
        scan = data["scan"]
        grids = data["grids"]
        head = data.get("head")
        crops = strip_metadata(data["pred"]).unflatten(0, (len(grids), -1))[:, 1:]
        images = (strip_metadata(data["image"]) - data["min_intensity"]).cpu().numpy()
        centrelines = head.centrelines if head else [None]
        candidates = [
            Candidate(
                image, (parts.sum(0) > 0.5).cpu().numpy(), grid, compute_confidence(parts), points
            )
            for image, parts, grid, points in zip(images, crops, grids, centrelines, strict=True)
        ]
        assessments = assess_scan(
            scan, candidates, head, self.min_ml, self.min_probability, data["is_hippocampus"]
        )
        restored = crops.new_zeros(scan.grid.shape[::-1], dtype=torch.uint8).permute(2, 1, 0)
        fields: DataDict = {
            "cut_off": set(),
            "outside_scan": set(),
            "review_reasons": {},
            "maps": {},
            "has_both_sides": head is not None,
        }
        for index, (grid, assessment) in enumerate(zip(grids, assessments, strict=True)):
            parts = crops[index] * assessment.keeps_mask
            offset = index * len(parts)
            for label, part in enumerate(parts, offset + 1):
                fields["maps"][label] = (grid, part)
                fields["review_reasons"][label] = assessment.review_reasons
            if head:
                border_ids = find_border_ids(
                    probabilities_to_labels(parts.movedim(0, 3)).cpu().numpy()
                )
                fields["cut_off"] |= {offset + label for label in border_ids}
            if head and head.coverages[index] < 1:
                ids = set(range(offset + 1, offset + len(parts) + 1))
                fields["outside_scan"] |= ids
                fields["cut_off"] |= ids
            _paste_labels(parts, grid, offset, restored, scan.grid)
        fields["cut_off"] |= find_border_ids(restored[data["signal_box"]].cpu().numpy())
        sides = SIDES if head else ("",)
        names = [f"{side}_{label}".removeprefix("_") for side in sides for label in self.labels]
        quality = {
            label: compute_soft_dice(part > 0.5, part)
            for label, (_, part) in fields["maps"].items()
        }
        pred = attach_geometry(restored[None], scan.grid, scan)
        return data | fields | {"labels": names, "quality": quality, "pred": pred}


def _paste_labels(parts: Tensor, grid: Grid, id_offset: int, labels: Tensor, target: Grid) -> None:
    """Write the ids of the probabilities `parts` on `grid` into `labels` on `target`."""
    region = target.compute_bounding_box(grid.corners)
    if labels[region].numel():
        probabilities = torch.stack(
            [resample_volume(part, grid, target.crop(region)) for part in parts], 3
        )
        ids = probabilities_to_labels(probabilities)
        labels[region] = torch.where(ids > 0, ids + id_offset, labels[region])


class TranslationToScand(Transform):
    """Resample the translated crops `pred` to the scan's grid, as (1, X, Y, Z); 0 outside them."""

    def __call__(self, data: DataDict) -> DataDict:
        target = data["scan"].grid
        crops = strip_metadata(data["pred"])
        image = crops.new_zeros(target.shape)
        for crop, grid in zip(crops, data["grids"], strict=True):
            region = target.compute_bounding_box(grid.corners)
            image[region] = image[region].maximum(resample_volume(crop, grid, target.crop(region)))
        return data | {"pred": attach_geometry(image[None], target, data["scan"])}

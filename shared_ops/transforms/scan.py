"""From a file to the working grid of a bundle, and back."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import count

import numpy as np
import torch
from monai.transforms import Transform
from torch import Tensor

from shared_ops.images.geometry import Grid, make_working_grid
from shared_ops.images.label_ids import remap_labels
from shared_ops.images.regions import expand_box, find_label_boxes
from shared_ops.images.resample import is_parallel, resample_volume, split_into_slabs
from shared_ops.io.checks import check_labels, read_scan, sample_finite_values
from shared_ops.io.field_of_view import find_field_of_view
from shared_ops.io.reader import read_labels_like
from shared_ops.io.volume import Volume, is_orientation
from shared_ops.transforms.metadata import attach_geometry, strip_metadata
from shared_ops.utils.errors import UsageError
from shared_ops.utils.types import DataDict

_SLAB_VOXELS = 2_500_000


def clip_to_window(scan: Volume, window: Sequence[float], device: str | torch.device) -> Tensor:
    """Return `scan` as float32 on `device`, clipped to `window`; NaN becomes `window[0]`."""
    voxels = torch.from_numpy(scan.array).to(device).to(torch.float32, copy=True)
    return voxels.nan_to_num_(window[0]).clamp_(window[0], window[1])


def to_finite_tensor(scan: Volume, device: str | torch.device) -> Tensor:
    """Return `scan` as float32 on `device`; non-finite voxels become the finite minimum."""
    voxels = torch.from_numpy(scan.array).to(device).to(torch.float32, copy=True)
    if scan.array.dtype.kind != "f":
        return voxels
    minimum = voxels.nan_to_num(torch.inf, torch.inf, torch.inf).min().nan_to_num(posinf=0).item()
    return voxels.nan_to_num_(minimum, minimum, minimum)


def normalize_by_percentiles(scan: Volume) -> Volume:
    """Return `scan` with its percentiles 0.1 and 99.5 mapped to 0 and 100, for MRI."""
    low, high = np.percentile(sample_finite_values(scan), (0.1, 99.5)).astype(np.float32)
    return replace(scan, array=(scan.array - low) * (100 / (high - low or 1)))


def get_file_label_ids(labels: Sequence[str], label_ids: Sequence[int] | None) -> list[int]:
    """Return the id in files of each of `labels`; raise UsageError for invalid `label_ids`."""
    ids = list(label_ids or range(1, len(labels) + 1))
    if len(set(ids) & set(range(1, 256))) != len(labels) or len(ids) != len(labels):
        raise UsageError(
            f"label_ids needs one id from 1 to 255 for each of {list(labels)}, not {ids}"
        )
    return ids


def resample_scan(
    scan: Volume, grid: Grid, window: Sequence[float], device: str | torch.device
) -> Tensor:
    """Return `scan` on `grid`. It is clipped first, so air and bone do not bias soft tissue."""
    # On a CPU, allocating whole volumes costs more than the arithmetic.
    use_slabs = torch.device(device).type == "cpu" and is_parallel(scan.grid, grid)
    slab_voxels = _SLAB_VOXELS / scan.array.size * math.prod(grid.shape)
    slabs = []
    for slab in split_into_slabs(grid, 2, slab_voxels) if use_slabs else [grid]:
        region = scan.crop(
            expand_box(scan.grid.compute_bounding_box(slab.corners), (1, 1, 1), scan.grid.shape)
        )
        shifted = clip_to_window(region, window, device).sub_(window[0])
        slabs.append(resample_volume(shifted, region.grid, slab).permute(2, 1, 0))
    return torch.cat(slabs).permute(2, 1, 0).contiguous().add_(window[0])


class ReadScand(Transform):
    """Read and check the file at `image` into `scan`, and the one at `label` into `truth`.

    Args:
        labels: names of the ids in a label file, from 1.
        ignored_ids: further ids that a label file may contain; they become background.
        binary: every id becomes 1.
        orientation: of a scan whose header has none; see `read_volume`.
        label_ids: the id in a label file of each of `labels`; by default 1, 2, ...

    Raises:
        UsageError: `orientation` or `label_ids` is invalid.
        ImageError: a file is unreadable or fails a check.
    """

    def __init__(
        self,
        modality: str,
        labels: Sequence[str],
        ignored_ids: Sequence[int] = (),
        binary: bool = False,
        orientation: str | None = None,
        label_ids: Sequence[int] | None = None,
    ) -> None:
        if orientation is not None and not is_orientation(str(orientation)):
            raise UsageError(
                f"the orientation {orientation} must have one each of R or L, A or P, and S or I"
            )
        self.labels = labels
        self.orientation = orientation
        self.modality = modality
        self.ignored_ids = ignored_ids
        self.binary = binary
        self.label_ids = get_file_label_ids(labels, label_ids)

    def __call__(self, data: DataDict) -> DataDict:
        scan = read_scan(data["image"], self.modality, self.orientation)
        if "label" not in data:
            return data | {"scan": scan, "labels": self.labels}
        ground_truth = read_labels_like(data["label"], scan)
        for label in self.ignored_ids:
            ground_truth.array[ground_truth.array == label] = 0
        if self.binary:
            ground_truth.array.clip(max=1, out=ground_truth.array)
        check_labels(ground_truth, scan, self.label_ids)
        ground_truth = replace(
            ground_truth,
            array=remap_labels(ground_truth.array, dict(zip(self.label_ids, count(1)))),
        )
        return data | {"scan": scan, "truth": ground_truth}


class ToWorkingGridd(Transform):
    """Resample `scan` to `image` (1, X, Y, Z), clipped to `window`, on an RAS `grid` of `spacing`.

    Blank slices at its ends mislead the networks, so it is first cropped to the box `scanned`.

    Args:
        relative: `window` applies to the result of `normalize_by_percentiles`.
    """

    def __init__(
        self,
        window: Sequence[float],
        spacing: Sequence[float],
        device: str | torch.device,
        relative: bool = False,
    ) -> None:
        self.window = window
        self.spacing = spacing
        self.device = device
        self.relative = relative

    def __call__(self, data: DataDict) -> DataDict:
        scan = normalize_by_percentiles(data["scan"]) if self.relative else data["scan"]
        scanned_box = find_field_of_view(scan, self.window[0])
        scan = scan.crop(scanned_box)
        grid = make_working_grid(scan.grid, self.spacing)
        image = resample_scan(scan, grid, self.window, self.device)
        return data | {"image": image[None], "grid": grid, "scanned": scanned_box}


class ToScanGridd(Transform):
    """Turn an inferer's `pred` on `grid` into uint8 labels (1, X, Y, Z) on the grid of `scan`.

    Each label's certainty, negative outside it, is interpolated within the label's bounding box.
    This gives sub-voxel boundaries without a full-size array per class.
    The new `pred` is a `MetaTensor` with the scan's affine.

    Args:
        label_ids: the id to write for each class, from class 1. Ignored for an item with
            `keep_class_indices`, whose writer or validator applies the ids itself.
    """

    def __init__(self, label_ids: Sequence[int] | None = None) -> None:
        self.label_ids = label_ids

    def __call__(self, data: DataDict) -> DataDict:
        classes, certainty = strip_metadata(data["pred"])
        labels = classes.to(torch.uint8)
        label_ids = None if data.get("keep_class_indices") else self.label_ids
        source = data["grid"]
        target = data["scan"].grid
        # Column-major like a NIfTI file, so that writing it needs no transposition.
        restored = labels.new_zeros(target.shape[::-1]).permute(2, 1, 0)
        for label, box in find_label_boxes(labels).items():
            box = expand_box(box, (2, 2, 2), source.shape)
            signed = torch.where(labels[box] == label, certainty[box], -certainty[box])
            region = target.compute_bounding_box(source.crop(box).corners)
            if restored[region].numel():
                inside = resample_volume(signed, source.crop(box), target.crop(region)) > 0
                restored[region].masked_fill_(inside, label_ids[label - 1] if label_ids else label)
        return data | {"pred": attach_geometry(restored[None], target, data["scan"])}

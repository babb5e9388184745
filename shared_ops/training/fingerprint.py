"""Derive a model's settings from its training data. See docs/own-data.md."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from tqdm import tqdm

from shared_ops.datasets.labelled_dataset import LabelledDataset
from shared_ops.images.geometry import make_working_grid, reorient_to_ras
from shared_ops.images.resample import resample_volume
from shared_ops.inferers.components import keep_largest_components
from shared_ops.io.checks import check_labels, find_present_ids, is_hounsfield, sample_finite_values
from shared_ops.io.reader import read_labels, read_volume
from shared_ops.transforms.crops import is_crop
from shared_ops.utils.errors import UsageError
from shared_ops.utils.types import Case

MAX_GAP_MM = 15
_MAX_CASES = 40
_VALUES_PER_CASE = 10_000
_MAX_LOST_COMPONENT_FRACTION = 0.02
_COMPONENT_ANALYSIS_VOXELS = 1_000_000


@dataclass(frozen=True)
class _CaseStatistics:
    """One case: RAS `spacing` and `extent`, `values` within its labels, and volumes by id."""

    spacing: np.ndarray
    extent: np.ndarray
    is_crop: bool
    is_hounsfield: bool
    values: np.ndarray
    volumes_ml: dict[int, float]
    has_distant_components: bool


@dataclass(frozen=True)
class DatasetFingerprint:
    """Statistics of a dataset. Lengths are medians in RAS order, in mm.

    `has_distant_components`: a label has distant components, such as both kidneys or tumours.
    `has_empty_masks`: a case has no labelled voxel.
    """

    names: dict[int, str]
    modality: str
    spacing: np.ndarray
    extent: np.ndarray
    are_crops: bool
    value_range: tuple[float, float]
    min_volume_ml: float
    has_empty_masks: bool
    has_distant_components: bool

    @property
    def window(self) -> list[int]:
        """For CT, the labels' values and a margin. Inferers treat the lowest tenth as air."""
        if self.modality != "CT":
            return [0, 100]
        low, high = self.value_range
        margin = max(high - low, 100) / 4
        return [round(max(min(low - margin, -high / 3), -1200)), round(high + margin / 2)]

    def compute_spacing(self, max_voxel_count: float) -> list[float]:
        return _compute_spacing(self.spacing, self.extent, max_voxel_count)

    def compute_patch_size(self, spacing: Sequence[float], max_size: Sequence[int]) -> list[int]:
        """Return the median scan size in multiples of 8 voxels, clipped to 16..`max_size`."""
        sizes = (self.extent / spacing // 8 * 8).clip(16, max_size)
        return sizes.astype(int).tolist()


def _compute_spacing(
    spacing: np.ndarray, extent: np.ndarray, max_voxel_count: float
) -> list[float]:
    """Coarsen the finest axes of `spacing` until `extent` has at most `max_voxel_count`."""
    finest = spacing.min()
    while math.prod(extent / np.maximum(spacing, finest)) > max_voxel_count:
        finest *= 1.02
    return np.maximum(spacing, finest).round(2).tolist()


def compute_fingerprint(
    dataset: LabelledDataset, known_names: Mapping[int, str]
) -> DatasetFingerprint:
    """Compute the fingerprint from up to 40 of the training cases.

    Args:
        known_names: used if `dataset` has no label names and they cover its ids.

    Raises:
        UsageError: no label file has a labelled voxel.
    """
    names = dataset.names
    if not names:
        ids = set().union(
            *(find_present_ids(read_labels(case["label"]).array) for case in dataset.training)
        )
        are_known = ids <= known_names.keys()
        names = {
            label_id: known_names[label_id] if are_known else f"label_{label_id}"
            for label_id in sorted(ids)
        }
    cases = dataset.training[:: math.ceil(len(dataset.training) / _MAX_CASES)]
    statistics = [
        _compute_case_statistics(case, names)
        for case in tqdm(cases, "Deriving", leave=False, disable=None)
    ]
    values = np.concatenate([case.values for case in statistics])
    if not values.size:
        raise UsageError(f"{cases[0]['label']} and the other label files mark nothing")
    volumes = [
        [case.volumes_ml[label_id] for case in statistics if label_id in case.volumes_ml]
        for label_id in names
    ]
    return DatasetFingerprint(
        names=names,
        modality=dataset.modality
        or ("CT" if all(case.is_hounsfield for case in statistics) else "MR"),
        spacing=np.median([case.spacing for case in statistics], 0),
        extent=np.median([case.extent for case in statistics], 0),
        are_crops=all(case.is_crop for case in statistics),
        value_range=tuple(np.percentile(values, (0.5, 99.5)).tolist()),
        min_volume_ml=float(min(np.percentile(ml, 10) for ml in volumes if ml)),
        has_empty_masks=not all(case.volumes_ml for case in statistics),
        has_distant_components=float(np.mean([case.has_distant_components for case in statistics]))
        > 0.2,
    )


def _compute_case_statistics(case: Case, names: Mapping[int, str]) -> _CaseStatistics:
    scan = read_volume(case["image"])
    ground_truth = read_labels(case["label"])
    check_labels(ground_truth, scan, names)
    ras = reorient_to_ras(scan.grid)
    foreground = ground_truth.array > 0
    values = scan.array[foreground]
    counts = np.bincount(ground_truth.array[foreground])
    values = values[:: len(values) // _VALUES_PER_CASE + 1]
    extent = ras.spacing * ras.shape
    coarse_grid = make_working_grid(
        scan.grid, _compute_spacing(ras.spacing, extent, _COMPONENT_ANALYSIS_VOXELS)
    )
    labels = resample_volume(
        torch.from_numpy(ground_truth.array), scan.grid, coarse_grid, nearest=True
    ).contiguous()
    largest_components = keep_largest_components(
        labels, (MAX_GAP_MM / coarse_grid.spacing).round().astype(int).tolist()
    )
    counts_before, counts_after = (
        mask.flatten().bincount(minlength=256)[1:] for mask in (labels, largest_components)
    )
    return _CaseStatistics(
        ras.spacing,
        extent,
        is_crop(scan.grid),
        is_hounsfield(sample_finite_values(scan)),
        values[np.isfinite(values)],
        {label_id: count * scan.grid.voxel_ml for label_id, count in enumerate(counts) if count},
        bool((counts_after < (1 - _MAX_LOST_COMPONENT_FRACTION) * counts_before).any()),
    )

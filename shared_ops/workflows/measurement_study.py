"""The error of the CT measurements on labelled scans, simulated conditions and real pairs.

python -m shared_ops.workflows.measurement_study DATASET_DIR PAIRS_DIR [BUNDLE]
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from shared_ops.bundling import Bundle
from shared_ops.bundling.shipped import ABDOMEN
from shared_ops.datasets.datalist import find_pairs, read_datalist
from shared_ops.images.geometry import Grid
from shared_ops.inferers.scans import segment_scan
from shared_ops.io.checks import find_border_ids
from shared_ops.io.reader import read_labels, read_volume
from shared_ops.io.volume import Volume
from shared_ops.measurements.diameter import measure_largest_diameter
from shared_ops.metrics.overlap import count_label_voxels
from shared_ops.phantom.conditions import AORTA, LIVER, simulate_conditions
from shared_ops.phantom.pairs import simulate_noncontrast
from shared_ops.utils.types import PHASES

COLUMN_NAMES = ("spleen %", "right kidney %", "left kidney %", "liver %", "aorta mm")
_ORGAN_INDICES = [0, 1, 2, 5]


def _measure_labels(labels: np.ndarray, grid: Grid) -> np.ndarray:
    diameter = measure_largest_diameter(labels == AORTA, grid)
    volumes_ml = count_label_voxels(labels, 13)[_ORGAN_INDICES] * grid.voxel_ml
    return np.r_[volumes_ml, diameter.mm if diameter else 0]


def _compute_error(predicted: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return np.r_[100 * (predicted[:-1] / expected[:-1] - 1), predicted[-1] - expected[-1]]


def compute_condition_errors(
    scan: Volume, labels: np.ndarray, model: Bundle
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each simulated condition with its signed errors, in the order of `COLUMN_NAMES`."""
    for name, simulated_scan, ground_truth in simulate_conditions(scan, labels):
        predicted = segment_scan(model, simulated_scan)
        # Above the liver, some ground truth masks include part of the aortic arch.
        above_liver = np.s_[..., np.nonzero(ground_truth == LIVER)[2].max() + 1 :]
        predicted = predicted.copy()
        ground_truth = ground_truth.copy()
        for mask in (predicted, ground_truth):
            mask[above_liver][mask[above_liver] == AORTA] = 0
        values = (_measure_labels(mask, simulated_scan.grid) for mask in (predicted, ground_truth))
        yield name, _compute_error(*values)


def main(dataset_dir: str, pairs_dir: str, bundle: str = str(ABDOMEN)) -> None:
    model = Bundle(bundle)
    errors_by_condition = defaultdict(list)
    for case in read_datalist(dataset_dir, None, "validation"):
        scan = read_volume(case["image"])
        labels = read_labels(case["label"])
        simulated = simulate_noncontrast(scan, labels, motion_mm=0.1, slice_mm=3)
        grid = Grid(simulated.image.shape, simulated.image.affine)
        noncontrast = replace(scan, array=np.asarray(simulated.image.dataobj), grid=grid)
        for name, error in compute_condition_errors(scan, labels.array, model):
            errors_by_condition[f"contrast, {name}"].append(error)
        noncontrast_labels = np.asarray(simulated.labels.dataobj)
        for name, error in compute_condition_errors(noncontrast, noncontrast_labels, model):
            errors_by_condition[f"unenhanced, {name}"].append(error)
    for pair in find_pairs(pairs_dir):
        scans = [read_volume(pair[phase]) for phase in PHASES]
        masks = [segment_scan(model, scan) for scan in scans]
        measurements = (
            _measure_labels(mask, scan.grid) for mask, scan in zip(masks, scans, strict=True)
        )
        # Omit truncated organs, and the aorta, whose covered length differs between the scans.
        is_truncated = np.isin(
            [*np.add(_ORGAN_INDICES, 1), AORTA],
            [AORTA, *find_border_ids(masks[0]), *find_border_ids(masks[1])],
        )
        error = np.where(is_truncated, np.nan, _compute_error(*measurements))
        errors_by_condition[f"{pair['name']}, without against with contrast"].append(error)
    print(f"{'Mean signed error (largest)':48}", *(f"{name:>14}" for name in COLUMN_NAMES))
    for name, rows in errors_by_condition.items():
        statistics = zip(np.mean(rows, 0), np.abs(rows).max(0), strict=True)
        print(f"{name:48}", *(f"{mean:+7.1f} ({largest:4.1f})" for mean, largest in statistics))


if __name__ == "__main__":
    main(*sys.argv[1:])

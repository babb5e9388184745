"""The rank correlation of the quality score with true Dice, on labelled CT and degraded copies.

python -m shared_ops.workflows.quality_study DATASET_DIR
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from scipy.stats import spearmanr

from shared_ops.bundling.shipped import ABDOMEN
from shared_ops.datasets.datalist import read_datalist
from shared_ops.images.filters import apply_gaussian_blur
from shared_ops.io import layout
from shared_ops.io.nifti import write_volume
from shared_ops.io.reader import read_labels, read_volume
from shared_ops.io.volume import Volume
from shared_ops.metrics.overlap import compute_dice
from shared_ops.metrics.quality import compute_scan_quality
from shared_ops.workflows.segment import segment

CLEAN = "clean"
# (condition, quality score, true Dice)
Points = list[tuple[str, float, float]]


def degrade_scan(scan: Volume) -> Iterator[tuple[str, np.ndarray]]:
    """Yield (condition, image): the clean scan, then degradations that keep its labels valid."""
    image = scan.array.astype(np.float32)
    rng = np.random.default_rng(0)
    yield CLEAN, image
    for sigma_hu in (60, 120):
        yield f"noise of {sigma_hu} HU", image + rng.normal(0, sigma_hu, image.shape)
    for sigma_mm in (3, 6):
        blurred = apply_gaussian_blur(torch.from_numpy(image), sigma_mm / scan.grid.spacing)
        yield f"blur of {sigma_mm} mm", blurred.numpy()
    yield "a third of the contrast", np.where((image > 0) & (image < 250), image / 3, image)
    in_plane_mm = np.indices(image.shape[:2]).T @ scan.grid.spacing[:2]
    yield "streaks of 40 HU", image + 40 * np.sin(in_plane_mm.T / 3)[..., None]


def run_quality_study(dataset_dir: str, bundle: Path = ABDOMEN) -> tuple[Points, Points]:
    """Return the points of all detected structures and of whole scans, on the validation cases."""
    structures = Points()
    scans = Points()
    for case in read_datalist(dataset_dir, None, "validation"):
        scan = read_volume(case["image"])
        ground_truth = read_labels(case["label"]).array
        with tempfile.TemporaryDirectory() as directory:
            for condition, image in degrade_scan(scan):
                write_volume(image.astype(np.float32), scan, Path(directory, f"{condition}.nii"))
            for result_directory in segment(directory, directory, bundle).results.values():
                condition = result_directory.name
                rows = (layout.read_report(result_directory) or {})["structures"]
                mask = read_labels(result_directory / layout.get_mask_filename(condition)).array
                dice = compute_dice(mask, ground_truth, len(rows))
                detected = (row for row in rows if row["quality"] is not None)
                structures += [
                    (condition, row["quality"], dice[row["label"] - 1]) for row in detected
                ]
                scans.append((condition, compute_scan_quality(rows), float(np.nanmean(dice))))
    return structures, scans


def _format_summary(name: str, points: Points) -> str:
    quality, scores = np.transpose([point[1:] for point in points])
    return (
        f"{name:26}{len(points):4} points  mean quality {quality.mean():.3f}  "
        f"mean Dice {scores.mean():.3f}  Spearman {spearmanr(quality, scores).statistic:.2f}"
    )


if __name__ == "__main__":
    points, scan_points = run_quality_study(sys.argv[1])
    for name in dict.fromkeys(point[0] for point in points):
        print(_format_summary(name, [point for point in points if point[0] == name]))
    print(_format_summary("all degraded", [point for point in points if point[0] != CLEAN]))
    print(_format_summary("whole scans", scan_points))

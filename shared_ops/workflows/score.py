"""Evaluate predicted masks against the ground truth."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from shared_ops.images.geometry import Grid
from shared_ops.images.regions import find_bounding_box
from shared_ops.images.resample import resample_volume
from shared_ops.inputs.mask_pairing import (
    drop_failed_scans,
    match_images_by_name,
    pair_files,
    read_predicted_label_names,
)
from shared_ops.io import layout
from shared_ops.io.reader import read_labels, read_labels_like, read_volume
from shared_ops.io.tables import check_replaceable, write_table
from shared_ops.io.volume import Volume
from shared_ops.metrics.bias import (
    BIAS_COLUMNS,
    ERROR_COLUMNS,
    compute_biases,
    compute_signed_errors,
    draw_bland_altman,
)
from shared_ops.metrics.label_mapping import (
    Structure,
    compute_confusion_matrix,
    match_identical_ids,
    parse_mapping,
)
from shared_ops.metrics.surface import METRICS, compare_masks
from shared_ops.outputs.result_ownership import read_reported_scan
from shared_ops.utils.errors import UsageError
from shared_ops.utils.image_errors import ImageError

CASE_COLUMNS = ("scan", "structure", *METRICS, *ERROR_COLUMNS)
# The header that version 0.1.0 wrote.
_LEGACY_SUMMARY_COLUMNS = ("structure", "scans", "one_sided", *METRICS)
SUMMARY_COLUMNS = (*_LEGACY_SUMMARY_COLUMNS, "failed")
Row = dict[str, Any]
_PLOT_FILE = "bland_altman.png"
_PLOT_METADATA = {"Software": "shiftseg"}


@dataclass(frozen=True)
class Scores:
    """The result of `score`.

    Attributes:
        cases: one row per scan and structure.
        summary: one row per structure, and one with their mean.
        unmatched: the ground truth masks without a prediction.
        bias: one row per structure and signed error.
        failures: by scan name, why it failed in the latest run; counted as `failed` in `summary`.
    """

    cases: list[Row]
    summary: list[Row]
    unmatched: list[Path]
    bias: list[Row]
    failures: dict[str, str] = field(default_factory=dict)


def score(
    predicted: str | Path,
    truth: str | Path,
    output_dir: str | Path | None = None,
    mapping: str | None = None,
    tolerance_mm: float = 2.0,
    images: str | Path | None = None,
) -> Scores:
    """Compute Dice, mean surface distance, HD95, surface Dice, and volume and HU errors.

    A structure absent from both masks is omitted. One absent from only one has Dice 0 and no
    distances, and counts as `one_sided`.

    Args:
        predicted, truth: two masks, or directories whose masks are paired by name.
        output_dir: where to write `scores.csv`, `summary.csv`, `bias.csv` and the plot.
        mapping: entries `[NAME:]PREDICTED=TRUE` such as `6=1,kidneys:2+3=2`; only these are
            scored. Without it, each id is compared with itself.
        tolerance_mm: the distance tolerance of the surface Dice.
        images: the scans, named like the masks; by default those that the masks' reports name.

    Raises:
        ImageError: a mask is unreadable, has no ground truth or has another grid; or every
            scan failed in the latest run.
        UsageError: the label sets do not match.
    """
    if not tolerance_mm >= 0:
        raise UsageError(f"the tolerance must be 0 mm or more, not {tolerance_mm}")
    pairs, unmatched = pair_files(Path(predicted), Path(truth))
    pairs, unmatched, failures = drop_failed_scans(Path(predicted), pairs, unmatched)
    for name, cause in failures.items():
        print(
            f"error: {name} is not scored, as it failed in the latest run: {cause}", file=sys.stderr
        )
    if not pairs:
        raise ImageError(
            Path(predicted), "has no mask to score: every scan failed in the latest run"
        )
    names = read_predicted_label_names([mask for mask, _ in pairs.values()])
    if mapping is not None:
        structures = parse_mapping(mapping, names)
    else:
        counts = sum(compute_confusion_matrix(*_read_pair(*pair)[:2]) for pair in pairs.values())
        structures = match_identical_ids(np.asarray(counts), names)
    scans = match_images_by_name(Path(images), pairs) if images else {}
    cases = [
        {"scan": name, **row}
        for name, pair in pairs.items()
        for row in _score_pair(*pair, scans.get(name), structures, tolerance_mm)
    ]
    if not cases:
        raise UsageError(f"nothing to score: {predicted} and {truth} contain none of the labels")
    summary = [row | {"failed": len(failures)} for row in _summarise_scores(cases, structures)]
    scores = Scores(cases, summary, unmatched, compute_biases(cases), failures)
    if output_dir is not None:
        _write_scores(scores, Path(output_dir))
    return scores


def _read_intensity_scan(predicted: Path, scan_path: Path | None) -> Volume | None:
    """Read `scan_path`, or else the CT that the report of the `predicted` mask names."""
    if scan_path:
        return read_volume(scan_path)
    report = layout.read_report(predicted.parent) if layout.is_result(predicted) else None
    if not report or report["settings"]["modality"] != "CT":
        return None
    try:
        return read_reported_scan(report)
    except ImageError as error:
        print(f"warning: no HU error for {predicted.name}: {error}", file=sys.stderr)
        return None


def _read_pair(predicted: Path, truth: Path) -> tuple[np.ndarray, np.ndarray, Grid]:
    """Return both masks in the ground truth's axis order, cropped to the labels, and the grid."""
    ground_truth = read_labels(truth)
    prediction = read_labels_like(predicted, ground_truth)
    box = (
        find_bounding_box(torch.from_numpy(prediction.array | ground_truth.array))
        or (slice(0, 1),) * 3
    )
    return prediction.array[box], ground_truth.array[box], ground_truth.grid.crop(box)


def _score_pair(
    predicted: Path,
    truth: Path,
    scan: Path | None,
    structures: Sequence[Structure],
    tolerance_mm: float,
) -> Iterator[Row]:
    prediction, ground_truth, grid = _read_pair(predicted, truth)
    image = None
    if volume := _read_intensity_scan(predicted, scan):
        read_labels_like(truth, volume)
        image = resample_volume(
            torch.from_numpy(volume.array), volume.grid, grid, nearest=True
        ).numpy()
    for structure in structures:
        masks = np.isin(prediction, structure.predicted), np.isin(ground_truth, structure.truth)
        if metrics := compare_masks(*masks, grid.spacing.tolist(), tolerance_mm):
            yield {
                "structure": structure.name,
                **metrics,
                **compute_signed_errors(masks, grid.voxel_ml, image),
            }


def _compute_means(rows: Sequence[Row]) -> Row:
    means: Row = {}
    for metric in METRICS:
        values = [row[metric] for row in rows if row[metric] is not None]
        means[metric] = float(np.mean(values)) if values else None
    return means


def _summarise_scores(cases: Sequence[Row], structures: Sequence[Structure]) -> list[Row]:
    """Return a row per structure, then the mean over scans of each scan's mean over structures."""

    def build_row(name: str, group: Sequence[Row], averaged_rows: Sequence[Row]) -> Row:
        one_sided_count = sum(case["msd_mm"] is None for case in group)
        counts = {"structure": name, "scans": len(averaged_rows), "one_sided": one_sided_count}
        return counts | _compute_means(averaged_rows)

    by_structure: dict[str, list[Row]] = {structure.name: [] for structure in structures}
    by_scan: dict[str, list[Row]] = {}
    for case in cases:
        by_structure[case["structure"]].append(case)
        by_scan.setdefault(case["scan"], []).append(case)
    rows = [build_row(name, group, group) for name, group in by_structure.items() if group]
    return [*rows, build_row("mean", cases, [_compute_means(group) for group in by_scan.values()])]


def _write_scores(scores: Scores, output_directory: Path) -> None:
    tables = {
        output_directory / "scores.csv": (CASE_COLUMNS, scores.cases),
        output_directory / "summary.csv": (SUMMARY_COLUMNS, scores.summary),
        output_directory / "bias.csv": (BIAS_COLUMNS, scores.bias),
    }
    for path, (columns, _) in tables.items():
        check_replaceable(path, columns, _LEGACY_SUMMARY_COLUMNS)
    plot = output_directory / _PLOT_FILE
    if plot.exists() and not Image.open(plot).info.items() >= _PLOT_METADATA.items():
        raise UsageError(
            f"{plot}: not written by shiftseg; move it or choose another output directory"
        )
    for path, (columns, rows) in tables.items():
        write_table(path, columns, rows)
    with layout.atomic_directory(output_directory, output_directory) as staging_directory:
        draw_bland_altman(scores.cases, staging_directory / _PLOT_FILE, _PLOT_METADATA)

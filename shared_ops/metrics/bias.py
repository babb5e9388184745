"""Signed errors of volume and intensity: their bias, limits of agreement and Bland-Altman plot."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

Row = dict[str, Any]
# The predicted and ground truth columns that each error compares.
_COMPARED_COLUMNS = {
    "volume_error_ml": ("predicted_ml", "true_ml"),
    "volume_error_percent": ("predicted_ml", "true_ml"),
    "hu_error": ("predicted_hu", "true_hu"),
}
ERROR_COLUMNS = ("predicted_ml", "true_ml", "predicted_hu", "true_hu", *_COMPARED_COLUMNS)
BIAS_COLUMNS = ("structure", "error", "scans", "bias", "sd", "lower_limit", "upper_limit")
_PLOTTED_UNITS = {"volume_error_ml": "ml", "hu_error": "HU"}


def compute_signed_errors(
    masks: Sequence[np.ndarray], voxel_ml: float, image: np.ndarray | None
) -> Row:
    """Return `ERROR_COLUMNS`, as prediction minus ground truth, for that pair of `masks`."""
    predicted_ml, true_ml = (np.count_nonzero(mask) * voxel_ml for mask in masks)
    row: Row = dict.fromkeys(ERROR_COLUMNS) | {"predicted_ml": predicted_ml, "true_ml": true_ml}
    row["volume_error_ml"] = predicted_ml - true_ml
    row["volume_error_percent"] = 100 * (predicted_ml / true_ml - 1) if true_ml else None
    if image is not None and predicted_ml and true_ml:
        predicted_hu, true_hu = (float(np.nanmean(image[mask], dtype=np.float64)) for mask in masks)
        row |= {
            "predicted_hu": predicted_hu,
            "true_hu": true_hu,
            "hu_error": predicted_hu - true_hu,
        }
    return row


def _group_errors(cases: Sequence[Row]) -> dict[tuple[str, str], list[Row]]:
    groups = defaultdict(list)
    for case in cases:
        for error in _COMPARED_COLUMNS:
            if case[error] is not None:
                groups[case["structure"], error].append(case)
    return groups


def compute_biases(cases: Sequence[Row]) -> list[Row]:
    """Return a row per structure and error. The limits, bias ± 1.96 SD, need two or more scans."""
    rows = []
    for (structure, error), group in _group_errors(cases).items():
        values = [case[error] for case in group]
        bias = float(np.mean(values))
        sd = float(np.std(values, ddof=1)) if len(values) > 1 else None
        limits = (None, None) if sd is None else (bias - 1.96 * sd, bias + 1.96 * sd)
        cells = (structure, error, len(group), bias, sd, *limits)
        rows.append(dict(zip(BIAS_COLUMNS, cells, strict=True)))
    return rows


def draw_bland_altman(cases: Sequence[Row], path: Path, metadata: Mapping[str, str]) -> None:
    """Save one Bland-Altman plot per structure and error to `path`, with PNG `metadata`."""
    from matplotlib.figure import Figure

    groups = _group_errors(cases)
    biases = [
        row for error in _PLOTTED_UNITS for row in compute_biases(cases) if row["error"] == error
    ]
    column_count = min(len(biases), 4)
    row_count = math.ceil(len(biases) / column_count)
    figure = Figure((3.6 * column_count, 2.8 * row_count), layout="constrained")
    for index, row in enumerate(biases, start=1):
        error = row["error"]
        axes = figure.add_subplot(row_count, column_count, index)
        pairs = np.array(
            [
                [case[key] for key in _COMPARED_COLUMNS[error]]
                for case in groups[row["structure"], error]
            ]
        )
        axes.axhline(0, color="0.8")
        axes.plot(pairs.mean(1), pairs[:, 0] - pairs[:, 1], ".")
        for key, style in (("bias", "-"), ("lower_limit", "--"), ("upper_limit", "--")):
            if row[key] is not None:
                axes.axhline(row[key], color="tab:red", linestyle=style)
        unit = _PLOTTED_UNITS[error]
        axes.set_title(
            f"{row['structure']}: bias {row['bias']:+.3g} {unit}", size=10, parse_math=False
        )
        axes.set(xlabel=f"mean of both, {unit}", ylabel=f"predicted - true, {unit}")
    figure.savefig(path, metadata=dict(metadata))

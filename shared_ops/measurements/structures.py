"""Volume and intensity of each structure."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from shared_ops.images.filters import erode_mask
from shared_ops.images.regions import expand_box, find_label_boxes
from shared_ops.io.checks import find_border_ids
from shared_ops.io.volume import Volume
from shared_ops.quality_control.status import ABSENT, CUT_OFF, OK

EROSION_MM = 5
_STATISTICS: dict[str, Any] = {"mean": np.mean, "median": np.median, "sd": np.std}


def measure_structures(
    scan: Volume,
    labels: np.ndarray,
    names: Mapping[int, str],
    cut_off: Iterable[int] = (),
    padding_values: Sequence[float] = (),
) -> list[dict[str, Any]]:
    """Return a row for each of `names`, measured on the unclipped voxels of `scan`.

    Its `status` is "absent", "cut off" where it touches the scan's border or is in `cut_off`,
    or "ok". The mask of a structure that is cut off can overlap padding, so its intensities
    exclude `padding_values`.
    """
    # Files are column-major, so the transposed arrays are contiguous.
    label_tensor = torch.from_numpy(labels.T)
    values = scan.array.T
    spacing = scan.grid.spacing[::-1]
    boxes = find_label_boxes(label_tensor)
    cut_off_labels = find_border_ids(labels) | set(cut_off)
    rows = []
    for label, name in names.items():
        box = expand_box(boxes.get(label, (slice(0, 1),) * 3), (1, 1, 1), label_tensor.shape)
        mask = label_tensor[box] == label
        voxels = values[box][mask.numpy()]
        eroded_voxels = values[box][erode_mask(mask, spacing, EROSION_MM).numpy()]
        status = CUT_OFF if label in cut_off_labels else OK
        row = {"label": label, "structure": name, "status": status if voxels.size else ABSENT}
        row["volume_ml"] = round(voxels.size * scan.grid.voxel_ml, 3)
        if status == CUT_OFF:
            for value in padding_values:
                voxels = voxels[voxels != value]
                eroded_voxels = eroded_voxels[eroded_voxels != value]
        rows.append(
            row
            | _compute_intensity_statistics(voxels, "")
            | _compute_intensity_statistics(eroded_voxels, "eroded_")
        )
    return rows


def _compute_intensity_statistics(values: np.ndarray, prefix: str) -> dict[str, float | None]:
    finite = values[np.isfinite(values)].astype(np.float64)
    return {
        f"{prefix}{name}_intensity": _round_intensity(float(function(finite)))
        if finite.size
        else None
        for name, function in _STATISTICS.items()
    }


def _round_intensity(intensity: float) -> float:
    """Round to one decimal, or below 10 to three significant digits: an MRI may span 0 to 1."""
    return round(intensity, 1) if abs(intensity) >= 10 else float(f"{intensity:.3g}")


def format_volume(ml: float | None) -> str:
    return "no volume" if ml is None else f"{ml:.{0 if ml >= 10 else 2}f} ml"


def format_sides(sides: Mapping[str, Any]) -> str:
    """Return a line of text for the `sides` of a report."""
    asymmetry = sides["asymmetry_percent"]
    suffix = sides["status"] if asymmetry is None else f"asymmetry {asymmetry:+.1f}%"
    left, right = (format_volume(sides[key]) for key in ("left_ml", "right_ml"))
    return f"left {left}, right {right}, {suffix}"

"""Dice and surface distances of one structure."""

from collections.abc import Sequence

import numpy as np
import torch
from monai.metrics.utils import get_edge_surface_distance

METRICS = ("dice", "msd_mm", "hd95_mm", "surface_dice")


def compare_masks(
    predicted: np.ndarray, truth: np.ndarray, spacing: Sequence[float], tolerance_mm: float
) -> dict[str, float | None] | None:
    """Return the `METRICS` of two boolean masks, or None when both are empty.

    When one is empty, both Dice scores are 0 and the distances, being undefined, are None.
    """
    sizes = np.count_nonzero(predicted), np.count_nonzero(truth)
    if not any(sizes):
        return None
    if not all(sizes):
        return {"dice": 0.0, "msd_mm": None, "hd95_mm": None, "surface_dice": 0.0}
    # MONAI's three metrics would each compute these distances again.
    _, distances, _ = get_edge_surface_distance(
        torch.from_numpy(predicted), torch.from_numpy(truth), spacing=list(spacing), symmetric=True
    )
    directed_distances = [np.asarray(values) for values in distances]
    return {
        "dice": 2 * int(np.count_nonzero(predicted & truth)) / int(sum(sizes)),
        "msd_mm": float(np.mean([values.mean() for values in directed_distances])),
        "hd95_mm": float(max(np.percentile(values, 95) for values in directed_distances)),
        "surface_dice": float(np.mean(np.concatenate(directed_distances) <= tolerance_mm)),
    }

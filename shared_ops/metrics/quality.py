"""Estimate segmentation quality without ground truth."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from torch import Tensor


def compute_soft_dice(mask: Tensor, probability: Tensor) -> float:
    """Return the soft Dice of `mask` and `probability`: the expected Dice if it is calibrated."""
    return float(2 * (probability * mask).sum() / (probability.sum() + mask.sum()).clamp(min=1))


def compute_scan_quality(structures: Sequence[Mapping[str, Any]]) -> float:
    """Return the mean `quality` of the detected structures, or 0 if there are none."""
    return fmean([row["quality"] for row in structures if row.get("quality") is not None] or [0])

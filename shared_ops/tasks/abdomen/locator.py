"""Locate the abdomen in a CT by body-part regression."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from shared_ops.bundling.weights import load_weights
from shared_ops.images.label_names import match_label_names
from shared_ops.inferers.coarse import PredictionCheck
from shared_ops.inferers.prediction import InputRejectedError
from shared_ops.networks.body_part import MM_PER_UNIT, BodyPartRegressor
from shared_ops.transforms.slices import SLICE_MM, extract_centred_slices

# At the top and at the bottom: scores decrease towards the head.
ABDOMEN_SCORES = (-4.0, 5.0)
# The outputs for a shorter range of slices can be collinear by chance.
MIN_CONFIDENT_EXTENT_MM = 90
# A trained coarse network's mean probability is higher in real organs, and lower in false ones.
MIN_ORGAN_CONFIDENCE = 0.9
_REQUIRED_LABELS = ("liver", "spleen", "right_kidney", "left_kidney")
_INLIER_TOLERANCE = 18 / MM_PER_UNIT
_RELATIVE_SLOPES = np.linspace(0.75, 1.3, 12)
_MIN_INLIER_FRACTION = 0.65


class NoAbdomenError(InputRejectedError):
    """The scan shows no abdomen."""

    def __init__(self, evidence: str) -> None:
        super().__init__(f"shows no abdomen: {evidence}")


@dataclass(frozen=True)
class HeightFit:
    """A line of the regressor's output against the slice index; `support` counts its inliers."""

    slope: float
    offset: float
    support: int

    def predict_height(self, index: ArrayLike) -> np.ndarray:
        return self.offset + self.slope * np.asarray(index)


@torch.no_grad()
def predict_raw_heights(
    image: Tensor, spacing: Sequence[float], window: Sequence[float], network: BodyPartRegressor
) -> np.ndarray:
    """Return the output of `network` for slices `SLICE_MM` apart, inferior to superior."""
    return network(extract_centred_slices(image, spacing, window)[None])[0].cpu().numpy()


def fit_line(heights: np.ndarray) -> HeightFit:
    """Return the line with the most inliers among those with an anatomically plausible slope.

    The network was not trained on the head and the legs; their outputs become outliers.
    """
    slopes = _RELATIVE_SLOPES * SLICE_MM / MM_PER_UNIT
    offsets = heights - slopes[:, None] * np.arange(len(heights))
    residuals = np.abs(offsets[:, :, None] - offsets[:, None]) / _INLIER_TOLERANCE
    votes = (1 - residuals**2).clip(min=0).sum(2)
    slope_index, slice_index = np.unravel_index(votes.argmax(), votes.shape)
    is_inlier = residuals[slope_index, slice_index] < 1
    offset = offsets[slope_index, is_inlier].mean()
    return HeightFit(float(slopes[slope_index]), offset, int(is_inlier.sum()))


@dataclass
class AbdomenLocator:
    """The `RegionLocator` of the abdomen; `window` is the HU range of the network's training."""

    network: BodyPartRegressor
    window: Sequence[float]
    checks: Sequence[PredictionCheck]

    def __call__(self, image: Tensor, spacing: Sequence[float]) -> slice | None:
        """Return the slices of `image` (X, Y, Z) within `ABDOMEN_SCORES`; None if the fit is poor.

        Raises:
            NoAbdomenError: the fit places the whole scan above or below the abdomen.
        """
        heights = predict_raw_heights(image, spacing, self.window, self.network.to(image.device))
        line = fit_line(heights)
        min_inlier_mm = np.clip(
            _MIN_INLIER_FRACTION * len(heights) * SLICE_MM,
            MIN_CONFIDENT_EXTENT_MM,
            2 * MIN_CONFIDENT_EXTENT_MM,
        )
        if line.support * SLICE_MM < min_inlier_mm:
            return None
        slope, offset = self.network.calibration.tolist()
        slice_count = image.shape[2]
        from_centre = (np.arange(slice_count) - (slice_count - 1) / 2) * spacing[2] / SLICE_MM
        scores = slope * line.predict_height(from_centre + (len(heights) - 1) / 2) + offset
        top, bottom = ABDOMEN_SCORES
        (indices,) = np.nonzero((scores >= top) & (scores <= bottom))
        if not indices.size:
            raise NoAbdomenError(
                f"the scan lies {'above' if scores[0] < top else 'below'} it, with body-part "
                f"scores of {scores[-1]:.1f} to {scores[0]:.1f} (abdomen: {top:g} to {bottom:g})"
            )
        return slice(int(indices[0]), int(indices[-1]) + 1)


@dataclass(frozen=True)
class WholeScanLocator:
    """A `RegionLocator` that only lists `checks`, for MRI, which has no body-part regressor."""

    checks: Sequence[PredictionCheck]

    def __call__(self, image: Tensor, spacing: Sequence[float]) -> None:
        return None


def build_abdomen_locator(
    network: BodyPartRegressor,
    weights: str | Path,
    trained_window: Sequence[float],
    modality: str,
    labels: Sequence[str],
    window: Sequence[float],
    checks: Sequence[PredictionCheck],
) -> AbdomenLocator | None:
    """Return the locator with `weights` loaded, or None for a model of another task.

    Args:
        trained_window: the HU range that `network` was trained with.
        modality, labels, window: those of the segmentation model. The locator requires CT, the
            labels of the liver, spleen and kidneys, and a `window` that contains `trained_window`.
        checks: run in order on the coarse prediction.
    """
    covers_window = window[0] <= trained_window[0] and window[1] >= trained_window[1]
    has_labels = all(match_label_names(_REQUIRED_LABELS, labels))
    if not (modality.upper() == "CT" and has_labels and covers_window):
        return None
    load_weights(network, weights)
    return AbdomenLocator(network.eval(), trained_window, checks)

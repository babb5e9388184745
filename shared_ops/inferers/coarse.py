"""The first stage of the cascade: all organs at once, at low resolution."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
import torch
from monai.inferers import sliding_window_inference
from torch import Tensor

from shared_ops.images.filters import apply_maximum_filter, scale_window
from shared_ops.images.geometry import Box
from shared_ops.images.regions import (
    expand_box,
    find_body_box,
    find_label_boxes,
    find_padded_box,
    to_absolute_box,
)
from shared_ops.inferers.components import keep_largest_components
from shared_ops.inferers.prediction import OrganMap, Prediction, Predictor, ScanInferer
from shared_ops.metrics.quality import compute_soft_dice

# Above 0, so that a voxel keeps its label where no class has a probability over 0.5.
MIN_CERTAINTY = 0.02
_CROP_MARGIN_MM = 45


@dataclass(frozen=True)
class OrganStatistics:
    """For each foreground class, its volume and the mean probability within its mask."""

    volumes_ml: np.ndarray
    confidences: np.ndarray


@dataclass(frozen=True)
class CheckInput:
    """The argument of a prediction check.

    Attributes:
        statistics: of the coarse prediction.
        located_mm: the length of the locator's slice range; 0 if it returned None.
        min_confidence: the inferer's `sure_probability`.
        image: the scaled input (X, Y, Z), cropped to the body but not to the locator's range.
        predict_statistics: runs the network on another view of `image`.
    """

    statistics: OrganStatistics
    located_mm: float
    min_confidence: float
    image: Tensor
    predict_statistics: Callable[[Tensor], OrganStatistics]


PredictionCheck = Callable[[CheckInput], None]


class RegionLocator(Protocol):
    """Finds a task's body region. It and its `checks` may raise `InputRejectedError`."""

    checks: Sequence[PredictionCheck]

    def __call__(self, image: Tensor, spacing: Sequence[float]) -> slice | None:
        """Return the region's slice range in `image` (X, Y, Z), or None if it is uncertain."""


@dataclass(frozen=True)
class CoarseResult:
    """Class `probabilities` (C, x, y, z) and cleaned `labels` within `box` of the input."""

    box: Box
    probabilities: Tensor
    labels: Tensor

    def iterate_organs(self) -> Iterator[tuple[int, Tensor, OrganMap]]:
        """Yield each label id, its mask, and its probability within one voxel of the mask."""
        for label, box in find_label_boxes(self.labels).items():
            box = expand_box(box, (1, 1, 1), self.labels.shape)
            mask = self.labels[box] == label
            probability = self.probabilities[label][box] * apply_maximum_filter(mask)
            yield label, mask, OrganMap(to_absolute_box(box, self.box), probability)

    def compute_organ_statistics(self, spacing: Sequence[float]) -> OrganStatistics:
        label_ids = self.labels.flatten().long()
        class_count = len(self.probabilities)
        voxel_counts = label_ids.bincount(minlength=class_count)[1:]
        sums = label_ids.bincount(self.probabilities.amax(0).flatten(), class_count)[1:]
        volumes_ml = voxel_counts * math.prod(spacing) / 1000
        confidences = sums / voxel_counts.clamp(min=1)
        return OrganStatistics(volumes_ml.cpu().numpy(), confidences.cpu().numpy())


def _expand_slice_range(slices: slice, below: int, above: int, limits: slice) -> slice:
    start, stop = np.clip([slices.start - below, slices.stop + above], limits.start, limits.stop)
    return slice(int(start), int(stop)) if start < stop else limits


class CoarseInferer(ScanInferer):
    """Runs a multi-class network over the bounding box of the body.

    `Prediction.values` is (2, X, Y, Z): each voxel's label id, and a certainty in 0..1 that falls
    to 0 at boundaries. `ToScanGridd` interpolates the certainty.

    Args:
        window, spacing: the intensity range and voxel size (mm) of the network's training.
        roi_size, overlap: of the sliding window.
        max_gap_mm: drop an organ's connected components that are farther than this from its
            largest one. None keeps all.
        exact_roi: pad smaller inputs to `roi_size`, for networks with a fixed input size.
        locator: restricts inference to a slice range, and lists the task's prediction checks.
        sure_probability: the confidence that the checks require of an organ. 0 disables the
            checks, for a network whose confidence is uninformative.
    """

    def __init__(
        self,
        window: Sequence[float],
        spacing: Sequence[float],
        roi_size: Sequence[int],
        overlap: float,
        max_gap_mm: float | None,
        exact_roi: bool = False,
        locator: RegionLocator | None = None,
        sure_probability: float = 0,
    ) -> None:
        self.window = window
        self.spacing = spacing
        self.roi_size = roi_size
        self.overlap = overlap
        self.exact_roi = exact_roi
        self.locator = locator
        self.min_confidence = sure_probability
        self.max_gap = None if max_gap_mm is None else [round(max_gap_mm / mm) for mm in spacing]

    def predict(self, image: Tensor, predictor: Predictor) -> Prediction:
        result = self.predict_classes(image[0], predictor)
        values = image.new_zeros(2, *image.shape[1:])
        labels, certainty = values
        labels[result.box] = result.labels
        certainty.fill_(1)
        certainty[result.box] = (2 * result.probabilities.amax(0) - 1).clamp_(min=MIN_CERTAINTY)
        organs = list(result.iterate_organs())
        quality = {label: compute_soft_dice(mask, organ.values) for label, mask, organ in organs}
        return Prediction(values, {label: organ for label, _, organ in organs}, quality)

    def predict_classes(self, image: Tensor, predictor: Predictor) -> CoarseResult:
        """Segment `image` (X, Y, Z), and raise `InputRejectedError` if a check fails."""
        scaled = scale_window(image, self.window)
        body = find_body_box(scaled, (5, 5, 5))
        region = self.locator(image, self.spacing) if self.locator else None
        margin = round(_CROP_MARGIN_MM / self.spacing[2])
        slices = _expand_slice_range(region, margin, margin, body[2]) if region else body[2]
        while True:
            result = self._predict_box(scaled, (*body[:2], slices), predictor)
            margin *= 3
            # `result.box` is padded, so this also detects an organ that almost touches the range.
            below = margin * (result.box[2].start == slices.start)
            above = margin * (result.box[2].stop == slices.stop)
            expanded = _expand_slice_range(slices, below, above, body[2])
            if expanded == slices or not result.labels.any():
                break
            slices = expanded
        if self.locator and self.min_confidence:
            check_input = CheckInput(
                result.compute_organ_statistics(self.spacing),
                (region.stop - region.start) * self.spacing[2] if region else 0,
                self.min_confidence,
                scaled[body],
                partial(self._predict_statistics, predictor=predictor),
            )
            for check in self.locator.checks:
                check(check_input)
        return result

    def _predict_statistics(self, scaled: Tensor, predictor: Predictor) -> OrganStatistics:
        full_box = tuple(slice(0, size) for size in scaled.shape)
        return self._predict_box(scaled, full_box, predictor).compute_organ_statistics(self.spacing)

    def _predict_box(self, scaled: Tensor, box: Box, predictor: Predictor) -> CoarseResult:
        logits = self._compute_logits(scaled[box][None, None], predictor)[0].movedim(0, -1)
        labels = logits.max(-1).indices.to(torch.uint8)
        labels = keep_largest_components(labels, self.max_gap) if self.max_gap else labels
        organ_box = find_padded_box(labels, (2, 2, 2))
        # On a CPU, a softmax along the short last axis takes five times as long.
        channel_first = logits[organ_box].movedim(-1, 0).contiguous()
        probabilities = channel_first.softmax(0, dtype=torch.float32)
        return CoarseResult(to_absolute_box(organ_box, box), probabilities, labels[organ_box])

    def _compute_logits(self, image: Tensor, predictor: Predictor) -> Tensor:
        shape = list(image.shape[2:])
        roi = self.roi_size if self.exact_roi else np.minimum(self.roi_size, shape).tolist()
        if list(roi) == shape:
            return predictor(image)
        logits = sliding_window_inference(image, roi, 1, predictor, self.overlap, mode="gaussian")
        assert isinstance(logits, Tensor)
        return logits

"""Calibrate the body-part regressor on two landmarks, and measure its error."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from ignite.engine import Events
from monai.data import Dataset
from monai.engines import Evaluator

from shared_ops.datasets.cache import CachedCaseDataset
from shared_ops.images.regions import find_label_boxes
from shared_ops.networks.body_part import MM_PER_UNIT, BodyPartRegressor
from shared_ops.tasks.abdomen.locator import (
    ABDOMEN_SCORES,
    HeightFit,
    fit_line,
    predict_raw_heights,
)
from shared_ops.transforms.slices import SLICE_MM
from shared_ops.utils.errors import UsageError
from shared_ops.utils.types import DataDict

_KIDNEYS = ("right_kidney", "left_kidney")


class BodyPartValidator(Evaluator):
    """Sets the network's `calibration` from the `training` cases, then scores `dataset`.

    The abdomen's scores span from `above_mm` over the liver's dome to `below_mm` under the lower
    kidney. Only this step reads the labels' positions. `state.metrics` gets `val_landmark_mm`,
    the mean error of the two landmarks, and `val_line_mm`, the slices' mean distance from their
    scan's fitted line. `val_score` rises as the latter falls; the former mostly measures anatomy.
    """

    def __init__(
        self,
        device: str | torch.device,
        dataset: Dataset,
        preprocessing: Callable[[DataDict], DataDict],
        training: CachedCaseDataset,
        labels: Sequence[str],
        window: Sequence[float],
        network: BodyPartRegressor,
        above_mm: float,
        below_mm: float,
    ) -> None:
        if not {"liver", *_KIDNEYS} <= set(labels):
            raise UsageError(f"calibration needs the labels liver, {' and '.join(_KIDNEYS)}")
        super().__init__(device, [preprocessing(case) for case in dataset.data], decollate=False)
        self.training = training
        self.label_names = labels
        self.window = window
        self.network = network
        self.margins = np.array([above_mm, -below_mm]) / MM_PER_UNIT
        self.add_event_handler(Events.EPOCH_STARTED, self._calibrate_network)
        self.add_event_handler(Events.EPOCH_COMPLETED, self._aggregate_metrics)

    def _predict_heights(self, case: DataDict) -> np.ndarray:
        image = case["image"].to(self.state.device).float()
        with self.mode(self.network):
            return predict_raw_heights(image, case["spacing"].tolist(), self.window, self.network)

    def _locate_landmarks(self, case: DataDict, line: HeightFit) -> np.ndarray:
        """Evaluate `line` at the liver's dome and the kidney's lower pole; NaN if truncated."""
        boxes = {
            self.label_names[label_id - 1]: box[2]
            for label_id, box in find_label_boxes(case["label"]).items()
        }
        slice_count = case["label"].shape[2]
        spacing = case["spacing"].tolist()
        dome = boxes["liver"].stop if "liver" in boxes else slice_count
        pole = min((boxes[name].start for name in _KIDNEYS if name in boxes), default=0)
        positions = np.array([dome, pole]) * spacing[2] / SLICE_MM - 0.5
        return np.where([dome < slice_count, pole > 0], line.predict_height(positions), np.nan)

    def _calibrate_network(self) -> None:
        cases = (self.training[index] for index in range(len(self.training)))
        landmarks = np.array(
            [self._locate_landmarks(case, fit_line(self._predict_heights(case))) for case in cases]
        )
        if np.isnan(landmarks).all(0).any():
            raise UsageError(
                "no training case shows the liver's dome, or none shows a kidney's lower pole"
            )
        self.median_landmarks = np.nanmedian(landmarks, 0)
        slope, offset = np.polyfit(self.median_landmarks + self.margins, ABDOMEN_SCORES, 1)
        self.network.calibration.copy_(torch.tensor([slope, offset]))
        self._errors: list[np.ndarray] = []
        self._residuals: list[float] = []

    def _iteration(self, engine: Any, batchdata: DataDict) -> dict[str, Any]:
        heights = self._predict_heights(batchdata)
        line = fit_line(heights)
        self._errors.append(np.abs(self._locate_landmarks(batchdata, line) - self.median_landmarks))
        self._residuals.append(np.abs(heights - line.predict_height(range(len(heights)))).mean())
        return {}

    def _aggregate_metrics(self) -> None:
        residual = float(np.mean(self._residuals)) * MM_PER_UNIT
        self.state.metrics = {"val_line_mm": residual, "val_score": 1 / (1 + residual / 100)}
        if not np.isnan(self._errors).all():
            self.state.metrics["val_landmark_mm"] = float(np.nanmean(self._errors)) * MM_PER_UNIT

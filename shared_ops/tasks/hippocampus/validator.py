"""Validation of a hippocampus model on crops and on their distorted copies."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai.data import Dataset
from monai.inferers import Inferer
from torch import nn

from shared_ops.engines.mean_metric_evaluator import MeanMetricEvaluator
from shared_ops.inferers.scans import Step, label_scan
from shared_ops.io.volume import Volume
from shared_ops.metrics.overlap import compute_binary_dice, compute_dice, compute_mean_or_zero
from shared_ops.transforms.distortions import DistortScand
from shared_ops.utils.types import DataDict
from shared_ops.visualization.preview import draw_comparison


class CropValidator(MeanMetricEvaluator):
    """Scores labelled crops as volumes on their native grids, with the inference pipeline.

    `state.metrics` gets `val_dice` of the whole hippocampus, `val_mean_dice` over its parts, and
    `val_<name>_dice` for each distortion of `distort`. `val_score` is their mean.

    Args:
        undeformed_labels: score a deformed crop against its original labels, as the CDD-GAN
            authors do. `val_<name>_perfect` is then the Dice of a perfect mask, and
            `val_<name>_fitting` the Dice against the deformed labels.
    """

    def __init__(
        self,
        device: str | torch.device,
        dataset: Dataset,
        labels: Sequence[str],
        reader: Step,
        distort: DistortScand,
        undeformed_labels: bool,
        preprocessing: Step,
        network: nn.Module,
        inferer: Inferer,
        postprocessing: Step,
        val_handlers: Sequence[Any] | None = None,
    ) -> None:
        super().__init__(device, [reader(case) for case in dataset.data], val_handlers)
        self.labels = labels
        self.distort = distort
        self.undeformed_labels = undeformed_labels
        self.network = network
        self.pipeline = (preprocessing, inferer, network, postprocessing)

    def _segment_scan(self, scan: Volume) -> np.ndarray:
        with self.mode(self.network):
            return label_scan(scan, *self.pipeline)

    def _score_case(self, item: DataDict) -> dict[str, float]:
        ground_truth = item["truth"].array
        prediction = self._segment_scan(item["scan"])
        if not self._scores:
            masks = {"Labels": ground_truth, "Model": prediction}
            self.state.previews = {"validation": draw_comparison(item["scan"], masks, None)}
        label_dice = compute_dice(prediction, ground_truth, len(self.labels))
        scores = {
            "val_dice": compute_binary_dice(prediction, ground_truth),
            "val_mean_dice": compute_mean_or_zero(label_dice),
        }
        scores |= {
            f"val_dice/{name}": dice for name, dice in zip(self.labels, label_dice, strict=True)
        }
        for name in self.distort.distortions:
            case = self.distort(item | {"distortion": name})
            prediction = self._segment_scan(case["scan"])
            distorted_labels = case["truth"].array
            scores[f"val_{name}_dice"] = compute_binary_dice(prediction, distorted_labels)
            if self.undeformed_labels and not np.array_equal(distorted_labels, ground_truth):
                scores[f"val_{name}_fitting"] = scores[f"val_{name}_dice"]
                scores[f"val_{name}_dice"] = compute_binary_dice(prediction, ground_truth)
                scores[f"val_{name}_perfect"] = compute_binary_dice(distorted_labels, ground_truth)
        return scores

    def _aggregate_metrics(self) -> None:
        super()._aggregate_metrics()
        metrics = self.state.metrics
        metrics["val_score"] = float(
            np.mean([metrics[name] for name in metrics if name.endswith("_dice")])
        )

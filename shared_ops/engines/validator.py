"""Validation on contrast and non-contrast CT."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from monai.data import Dataset
from monai.inferers import Inferer
from torch import nn

from shared_ops.engines.mean_metric_evaluator import MeanMetricEvaluator
from shared_ops.inferers.scans import Step, label_scan, segment_or_empty
from shared_ops.inputs.studies import is_paired
from shared_ops.io.volume import Volume
from shared_ops.metrics.agreement import TeacherReference
from shared_ops.metrics.overlap import compute_dice, compute_mean_or_zero, compute_volume_agreement
from shared_ops.registration.aligned import AlignedStudy
from shared_ops.transforms.scan import clip_to_window
from shared_ops.utils.types import PHASES, DataDict
from shared_ops.visualization.preview import draw_comparison


class Validator(MeanMetricEvaluator):
    """Scores whole scans on their native grids, with the inference pipeline.

    `val_score` in `state.metrics` is the mean of those below that the data allows: contrast scans
    alone favour weights that do worse without contrast.

    - Labelled cases: `val_mean_dice`, with a Dice per structure, and `val_de_enhanced_dice`.
    - Studies of `PairRegistrar`: `val_phase_agreement` and `val_contrast_dice`; see
      `TeacherReference`.
    - Other studies: `val_volume_agreement`, which needs no registration.

    Args:
        dataset: labelled cases and studies, as paths.
        pairs: further studies.
        de_enhance: makes the de-enhanced copy of each labelled case, the same one every time.
        random_contrast: makes a synthetic MR copy likewise, for `val_random_contrast_dice`.
    """

    def __init__(
        self,
        device: str | torch.device,
        dataset: Dataset,
        pairs: Sequence[DataDict],
        labels: Sequence[str],
        window: Sequence[float],
        reader: Step,
        preprocessing: Step,
        network: nn.Module,
        inferer: Inferer,
        postprocessing: Step,
        de_enhance: Any = None,
        val_handlers: Sequence[Any] | None = None,
        random_contrast: Any = None,
    ) -> None:
        items = [*dataset.data, *pairs]
        # An invalid file must stop the run before training, not at the first validation.
        for item in items:
            for case in [{"image": item[phase]} for phase in PHASES] if is_paired(item) else [item]:
                reader(case)
        super().__init__(device, items, val_handlers)
        self.labels = labels
        self.window = window
        copies = {"val_de_enhanced_dice": de_enhance, "val_random_contrast_dice": random_contrast}
        self.copy_transforms = {
            name: transform for name, transform in copies.items() if transform is not None
        }
        self.reader = reader
        self.preprocessing = preprocessing
        self.postprocessing = postprocessing
        self.network = network
        self.inferer = inferer
        self.pairs = pairs

    def _predict_labels(self, scan: Volume) -> np.ndarray:
        with self.mode(self.network):
            return label_scan(
                scan, self.preprocessing, self.inferer, self.network, self.postprocessing
            )

    def _segment_scan(self, scan: Volume) -> np.ndarray:
        return segment_or_empty(self._predict_labels, scan)

    def _score_case(self, case: DataDict) -> dict[str, float]:
        score = self._score_study if is_paired(case) else self._score_labelled_case
        label_scores = score(case, len(self.labels))
        metrics = {name: compute_mean_or_zero(values) for name, values in label_scores.items()}
        for label, dice in zip(self.labels, label_scores.get("val_mean_dice", ()), strict=False):
            if not np.isnan(dice):
                metrics[f"val_dice/{label}"] = dice
        return metrics

    def _score_study(self, study: DataDict, label_count: int) -> dict[str, np.ndarray]:
        scans = [self.reader({"image": study[phase]})["scan"] for phase in PHASES]
        noncontrast, contrast = ((self._segment_scan(scan), scan.grid) for scan in scans)
        if "aligned" not in study:
            agreement = compute_volume_agreement(noncontrast, contrast, label_count)
            return {"val_volume_agreement": agreement}
        noncontrast_mask, noncontrast_grid = noncontrast
        aligned = AlignedStudy.load(study["aligned"])
        reference = TeacherReference(aligned, noncontrast_grid, label_count, self.state.device)
        return {
            "val_phase_agreement": reference.compute_phase_agreement(noncontrast_mask),
            "val_contrast_dice": reference.compute_contrast_dice(*contrast),
        }

    def _score_labelled_case(self, paths: DataDict, label_count: int) -> dict[str, np.ndarray]:
        case = self.reader(paths)
        scans = {"val_mean_dice": case["scan"]}
        for name, transform in self.copy_transforms.items():
            scans[name] = self._make_copy(case, transform)
        ground_truth = case["truth"].array
        predictions = {name: self._segment_scan(scan) for name, scan in scans.items()}
        if not self._scores:
            masks = {"Labels": ground_truth, "Model": predictions["val_mean_dice"]}
            self.state.previews = {"validation": draw_comparison(case["scan"], masks, None)}
        is_annotated = np.isin(self.labels, case.get("structures", self.labels))
        return {
            name: np.where(is_annotated, compute_dice(mask, ground_truth, label_count), np.nan)
            for name, mask in predictions.items()
        }

    def _make_copy(self, case: DataDict, transform: Any) -> Volume:
        image = clip_to_window(case["scan"], self.window, self.state.device)
        label = torch.from_numpy(case["truth"].array).to(self.state.device)
        transform.set_random_state(self.state.iteration)
        transformed = transform({"image": image.contiguous(), "label": label.contiguous()})["image"]
        return replace(case["scan"], array=transformed.cpu().numpy())

    def _aggregate_metrics(self) -> None:
        super()._aggregate_metrics()
        means = self.state.metrics
        summary = {name: value for name, value in means.items() if "/" not in name}
        summary["val_score"] = float(np.mean(list(summary.values())))
        label_names = (f"val_dice/{label}" for label in self.labels)
        self.state.metrics = summary | {name: means[name] for name in label_names if name in means}

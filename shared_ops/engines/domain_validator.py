"""Validation of the domain classifier on subjects that it has not seen."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ignite.engine import Events
from monai.data import Dataset
from torch import nn

from shared_ops.bundling.bundle import Bundle
from shared_ops.bundling.shipped import HIPPOCAMPUS
from shared_ops.engines.mean_metric_evaluator import MeanMetricEvaluator
from shared_ops.inferers.domains import DomainInferer
from shared_ops.inferers.scans import Step, add_prediction, segment_crops
from shared_ops.metrics.domain_classification import DomainClassificationResult
from shared_ops.metrics.overlap import compute_binary_dice
from shared_ops.utils.errors import UsageError
from shared_ops.utils.types import DataDict


class DomainValidator(MeanMetricEvaluator):
    """Classifies each subject in each of its domains by the mean over its slices.

    A run sets `result` and `state.metrics`, which also has `val_slice_accuracy` over single
    slices. There is no `val_score`: selecting weights by the accuracy would inflate it.

    Args:
        unet_bundle: with a generator, this model's Dice on the generator's output is measured
            too, since blank images would also score at chance. By default the shipped one.
    """

    def __init__(
        self,
        device: str | torch.device,
        dataset: Dataset,
        domains: Sequence[str],
        preprocessing: Step,
        network: nn.Module,
        inferer: DomainInferer,
        unet_bundle: str | Path | None,
        val_handlers: Sequence[Any] | None = None,
    ) -> None:
        if missing := set(range(len(domains))) - {case["domain"] for case in dataset.data}:
            raise UsageError(f"no subject of {domains[missing.pop()]} is left for validation")
        if inferer.generator and not any("label" in case for case in dataset.data):
            raise UsageError("a generator's score is shown only beside Dice; pass labelled cases")
        super().__init__(device, [preprocessing(case) for case in dataset.data], val_handlers)
        self.domains = domains
        self.network = network
        self.inferer = inferer
        self.unet = None
        if inferer.generator:
            self.unet = Bundle(
                str(unet_bundle or HIPPOCAMPUS), device=device, input_translation=inferer.generator
            )
            self.unet.require_stage("unet", "unet_retrain")
        self._slice_probabilities: dict[tuple[int, str], list[np.ndarray]] = defaultdict(list)
        self.add_event_handler(Events.EPOCH_COMPLETED, self._compute_confusion_matrix)

    def _score_case(self, case: DataDict) -> dict[str, float]:
        with self.mode(self.network):
            probabilities = add_prediction(case, self.inferer, self.network)["pred"].cpu().numpy()
        self._slice_probabilities[case["domain"], case["subject"]].append(probabilities)
        if not (self.unet and "truth" in case):
            return {}
        dice = compute_binary_dice(segment_crops(self.unet, case["scan"]), case["truth"].array)
        return {"val_dice": dice, f"val_dice/{self.domains[case['domain']]}": dice}

    def _compute_confusion_matrix(self) -> None:
        domain_count = len(self.domains)
        subject_confusion, slice_confusion = np.zeros((2, domain_count, domain_count), int)
        for (domain, _), scan_probabilities in self._slice_probabilities.items():
            probabilities = np.concatenate(scan_probabilities)
            subject_confusion[domain, probabilities.mean(0).argmax()] += 1
            slice_confusion[domain] += np.bincount(probabilities.argmax(1), minlength=domain_count)
        self._slice_probabilities.clear()
        self.result = DomainClassificationResult(self.domains, subject_confusion)
        self.state.provenance = {"confusion": subject_confusion.tolist()}
        self.state.metrics |= {
            "val_balanced_accuracy": self.result.accuracy,
            "val_interval_low": self.result.interval[0],
            "val_interval_high": self.result.interval[1],
            "val_chance": self.result.chance,
            "val_slice_accuracy": DomainClassificationResult(
                self.domains, slice_confusion
            ).accuracy,
        }
        for (actual, predicted), count in np.ndenumerate(subject_confusion):
            name = f"val_confusion/{self.domains[actual]}/{self.domains[predicted]}"
            self.state.metrics[name] = count


class DomainClassificationPrinter:
    """Prints the result of a `DomainValidator`."""

    def attach(self, validator: DomainValidator) -> None:
        validator.add_event_handler(Events.COMPLETED, self._print_result)

    def _print_result(self, validator: DomainValidator) -> None:
        print(*validator.result.format_lines(), sep="\n")
        if validator.unet:
            print(f"Dice on the generator's output: {validator.state.metrics['val_dice']:.3f}")

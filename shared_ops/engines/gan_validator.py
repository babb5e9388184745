"""Validation of a generator: whether it keeps the anatomy, and a grid of samples."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from ignite.engine import Events
from monai.data import Dataset
from torch import Tensor, nn

from shared_ops.engines.mean_metric_evaluator import MeanMetricEvaluator
from shared_ops.images.filters import apply_gaussian_blur
from shared_ops.inferers.scans import Step
from shared_ops.inferers.translation import TranslationInferer
from shared_ops.utils.types import DataDict
from shared_ops.visualization.preview import draw_grid


def compute_edge_agreement(first: Tensor, second: Tensor) -> float:
    """Return the cosine similarity of two volumes' gradients: 1 if all edges are preserved."""
    first_gradient, second_gradient = (
        torch.stack(torch.gradient(apply_gaussian_blur(volume, [0.7] * 3))).flatten()
        for volume in (first, second)
    )
    return float(torch.cosine_similarity(first_gradient, second_gradient, 0))


class GanValidator(MeanMetricEvaluator):
    """Translates each crop into the next domain and back.

    `state.metrics` gets `val_edge_agreement` with the input, `val_change`, the mean absolute
    difference to it, and `val_cycle`, that difference after the round trip. None of them ranks
    weights, so there is no `val_score`. `state.previews` gets one crop per domain in every domain.
    """

    def __init__(
        self,
        device: str | torch.device,
        dataset: Dataset,
        preprocessing: Step,
        network: nn.Module,
        inferer: TranslationInferer,
        val_handlers: Sequence[Any] | None = None,
    ) -> None:
        super().__init__(device, [preprocessing(case) for case in dataset.data], val_handlers)
        self.network = network
        self.inferer = inferer
        self.add_event_handler(Events.EPOCH_COMPLETED, self._draw_samples)

    def _translate_crop(self, crop: Tensor, domain: int) -> Tensor:
        domains = self.inferer.domains
        with self.mode(self.network):
            return replace(self.inferer, into=domains[domain % len(domains)]).translate_crop(
                crop, self.network
            )

    def _score_case(self, case: DataDict) -> dict[str, float]:
        crop = case["image"][0]
        source_domain = case["domain"]
        scaled = self.inferer.scaling(crop)
        translated = self._translate_crop(crop, source_domain + 1)
        return {
            "val_edge_agreement": compute_edge_agreement(scaled, translated),
            "val_change": float((translated - scaled).abs().mean()),
            "val_cycle": float(
                (self._translate_crop(translated, source_domain) - scaled).abs().mean()
            ),
        }

    def _draw_samples(self) -> None:
        domains = self.inferer.domains
        rows = {}
        for source_domain, case in sorted(
            {case["domain"]: case for case in self.data_loader}.items()
        ):
            crop = case["image"][0]
            translated = [self._translate_crop(crop, domain) for domain in range(len(domains))]
            volumes = [self.inferer.scaling(crop), *translated]
            rows[domains[source_domain]] = [
                volume[:, :, volume.shape[2] // 2].cpu().numpy() for volume in volumes
            ]
        self.state.previews = {
            "samples": draw_grid(rows, ["input", *(f"as {name}" for name in domains)])
        }

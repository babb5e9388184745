"""The base class of the validators."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from ignite.engine import Events
from monai.engines import Evaluator

from shared_ops.metrics.overlap import compute_mean_or_zero
from shared_ops.utils.types import DataDict


class MeanMetricEvaluator(Evaluator):
    """Sets `state.metrics` to the mean over `cases` of each metric of `_score_case`."""

    def __init__(
        self, device: str | torch.device, cases: Sequence[DataDict], handlers: Sequence[Any] | None
    ) -> None:
        super().__init__(device, cases, decollate=False)
        self._scores: dict[str, list[float]] = defaultdict(list)
        self.add_event_handler(Events.EPOCH_COMPLETED, self._aggregate_metrics)
        self._register_handlers(handlers or [])

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        """Without cases, `state.metrics` stays empty."""
        if self.state.epoch_length:
            super().run(global_epoch)

    def _score_case(self, case: DataDict) -> dict[str, float]:
        raise NotImplementedError

    def _iteration(self, engine: Any, batchdata: DataDict) -> dict[str, Any]:
        for name, value in self._score_case(batchdata).items():
            self._scores[name].append(value)
        return {}

    def _aggregate_metrics(self) -> None:
        self.state.metrics = {
            name: compute_mean_or_zero(np.array(values)) for name, values in self._scores.items()
        }
        self._scores.clear()

"""Validation during training."""

from pathlib import Path
from typing import Any

from ignite.engine import Events
from monai.engines import Evaluator
from monai.handlers import ValidationHandler

from shared_ops.utils.errors import UsageError
from shared_ops.visualization.preview import draw_batch


class BestScoreValidationHandler(ValidationHandler):
    """Validates every `interval` epochs and after the last one.

    The trainer's state gets the validator's metrics, the best `val_score` so far as `best_metric`,
    and `previews`, which are also saved in `preview_directory`.
    """

    validator: Evaluator

    def __init__(self, validator: Evaluator, interval: int, preview_directory: Path) -> None:
        if not isinstance(interval, int) or interval < 1:
            raise UsageError(f"val_interval must be 1 or more, not {interval!r}")
        super().__init__(interval, validator)
        self.preview_directory = preview_directory
        self.event = Events.EPOCH_COMPLETED(
            event_filter=lambda trainer, epoch: epoch % interval == 0 or trainer.is_last_epoch
        )

    def attach(self, engine: Any) -> None:
        for handler in (self, self._update_best_score, self._save_previews):
            engine.add_event_handler(self.event, handler)

    def _update_best_score(self, trainer: Any) -> None:
        state = trainer.state
        state.metrics |= self.validator.state.metrics
        score = state.metrics.get("val_score")
        if score is not None and score > state.best_metric:
            state.best_metric = score
            state.best_metric_epoch = state.epoch

    def _save_previews(self, trainer: Any) -> None:
        state = trainer.state
        state.previews = {"batch": draw_batch(state.batch["image"])}
        state.previews |= getattr(self.validator.state, "previews", {})
        for name, image in state.previews.items():
            image.save(self.preview_directory / f"{name}.png")

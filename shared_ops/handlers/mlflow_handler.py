"""The handler that logs a training run to MLflow."""

from collections.abc import Mapping
from typing import Any

from ignite.engine import Events

from shared_ops import ranks
from shared_ops.bundling.overrides import parse_bool
from shared_ops.engines.trainer import PatchTrainer
from shared_ops.handlers.mlflow_run import MlflowRun
from shared_ops.handlers.run_directory import RunDirectory


class MlflowHandler:
    """Logs the config, code version, metrics, previews and the bundle with the best weights.

    A resumed training continues its MLflow run. MONAI's handler writes at every step, which
    stalls a GPU, and joins unrelated active runs.

    Args:
        uri: see `MlflowRun`.
        enabled: if false, MLflow is not imported.
    """

    def __init__(
        self,
        run_directory: RunDirectory,
        config: Mapping[str, Any],
        experiment: str,
        uri: str | None,
        enabled: bool | str,
    ) -> None:
        self.run_directory = run_directory
        self.config = config
        self.experiment = experiment
        self.uri = uri
        self.enabled = parse_bool(enabled)

    def attach(self, trainer: PatchTrainer) -> None:
        if self.enabled and ranks.is_main_process():
            trainer.add_event_handler(Events.STARTED, self._start_run)

    def _start_run(self, trainer: PatchTrainer) -> None:
        run = MlflowRun(
            self.experiment,
            self.run_directory.path,
            self.config,
            getattr(trainer.state, "tracking_id", None),
            self.uri,
            self.run_directory.parent_run,
        )
        trainer.state.tracking_id = run.run_id
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._log_epoch, run)
        trainer.add_event_handler(Events.COMPLETED, lambda: run.end_run())
        trainer.add_event_handler(
            Events.EXCEPTION_RAISED, lambda _, error: _end_failed_run(run, error)
        )

    def _log_epoch(self, trainer: PatchTrainer, run: MlflowRun) -> None:
        state = trainer.state
        run.log_metrics(state.metrics, state.iteration)
        for name, image in state.previews.items():
            run.log_image(image, f"{name}/step_{state.iteration:06}.png")
        if getattr(state, "exported_epoch", None) == state.epoch:
            run.log_bundle(self.run_directory.bundle)


def _end_failed_run(run: MlflowRun, error: BaseException) -> None:
    run.end_run(error)
    raise error

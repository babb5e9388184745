"""Handlers that report to the terminal."""

from collections.abc import Mapping

from ignite.engine import Engine, Events
from tqdm import tqdm

from shared_ops import ranks
from shared_ops.engines.trainer import PatchTrainer
from shared_ops.handlers.run_directory import RunDirectory


def _format_metrics(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in metrics.items() if "/" not in name)


class ProgressHandler:
    """Shows a progress bar on a terminal, and prints each epoch's metrics and the bundle's path.

    For a stage of a workflow, it shows only the `title` of `run_directory` and the bar.
    """

    def __init__(self, run_directory: RunDirectory) -> None:
        self.run_directory = run_directory
        self.title = run_directory.title

    def attach(self, trainer: PatchTrainer) -> None:
        if not ranks.is_main_process():
            return
        trainer.add_event_handler(Events.STARTED, self._start_progress_bar)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._update_progress_bar)
        trainer.add_event_handler(Events.COMPLETED, lambda: self.bar.close())
        if not self.title:
            trainer.add_event_handler(Events.EPOCH_COMPLETED, self._print_epoch_metrics)
            trainer.add_event_handler(Events.COMPLETED, self._print_summary)

    def _start_progress_bar(self, trainer: PatchTrainer) -> None:
        if self.title:
            print(
                f"{self.title}: {trainer.total_steps - trainer.state.iteration} steps", flush=True
            )
        bar_format = "Training {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        self.bar = tqdm(total=1.0, initial=trainer.progress, bar_format=bar_format, disable=None)

    def _update_progress_bar(self, trainer: PatchTrainer) -> None:
        self.bar.set_postfix_str(f"step {trainer.state.iteration}", refresh=False)
        self.bar.update(min(trainer.progress, 1.0) - self.bar.n)

    def _print_epoch_metrics(self, trainer: PatchTrainer) -> None:
        state = trainer.state
        metrics = _format_metrics(state.metrics)
        tqdm.write(f"epoch {state.epoch}  {trainer.elapsed_seconds:.0f} s  {metrics}")

    def _print_summary(self, trainer: PatchTrainer) -> None:
        state = trainer.state
        if state.best_metric >= 0:
            print(f"Best val_score {state.best_metric:.4f}, in epoch {state.best_metric_epoch}.")
        print(f"Bundle: {self.run_directory.bundle}")


class MetricsPrinter:
    """Prints an evaluator's metrics."""

    def attach(self, evaluator: Engine) -> None:
        evaluator.add_event_handler(Events.COMPLETED, self._print_metrics)

    def _print_metrics(self, evaluator: Engine) -> None:
        for name, value in evaluator.state.metrics.items():
            print(f"{name:40}{value:.4f}")

"""Save and resume a training run."""

from collections.abc import Mapping, Sequence
from typing import Any

from ignite.engine import Events
from monai.engines import Evaluator

from shared_ops import ranks
from shared_ops.bundling.bundle import read_train_config
from shared_ops.bundling.generator import GeneratorSource
from shared_ops.bundling.migrations import migrate_stored_settings
from shared_ops.bundling.overrides import get_changed_settings
from shared_ops.bundling.weights import load_weights, read_tensors, save_atomically
from shared_ops.datasets.datalist import require_all_labels
from shared_ops.engines.trainer import PatchTrainer
from shared_ops.handlers.bundle_export import BundleExporter
from shared_ops.handlers.run_directory import RunDirectory
from shared_ops.handlers.validation import BestScoreValidationHandler
from shared_ops.utils.errors import UsageError

CHECKPOINT_FORMAT = 2
# Paths and execution settings: they may change on a resume, and are omitted from the provenance.
_ENVIRONMENT_IDS = {
    *("dataset_dir", "datalist", "pairs_dir", "aligned_dir", "initial_weights", "resume"),
    *("coarse_bundle", "teacher_bundle", "pseudo_label_bundle", "generator_bundle", "unet_bundle"),
    *("device", "amp", "cache_gb", "track", "tracking_uri", "val_interval"),
}
# They select what is logged and exported, and have no effect on the weights.
_HANDLER_IDS = ("train#handlers", "train#stage", "train#model_ids")
_DURATION_IDS = ("epochs", "max_minutes")


class CheckpointHandler:
    """Initialises or resumes the trainer, and saves a checkpoint after each epoch.

    It also attaches a `BestScoreValidationHandler` and a `BundleExporter`. They run first, so a
    checkpoint's best score always belongs to the exported bundle.

    Args:
        interval: epochs between validations.
        config: the running config. The exported bundle gets its values of `model_ids`.
        stage: the name of the trained network in the bundle.
        initial_weights: a weights file to start from, instead of random weights.
        derived_settings: further config values of the bundle, computed from the data.
        generator: the one that translates the network's input; the bundle gets a copy.
        trainer_id: the id of the trainer in `config`.
    """

    def __init__(
        self,
        run_directory: RunDirectory,
        validator: Evaluator,
        interval: int,
        config: Mapping[str, Any],
        model_ids: Sequence[str],
        stage: str,
        initial_weights: str | None,
        derived_settings: Mapping[str, Any] | None = None,
        generator: GeneratorSource | None = None,
        trainer_id: str = "train#trainer",
    ) -> None:
        self.run_directory = run_directory
        self.initial_weights = initial_weights
        self.required_labels: Sequence[str] = getattr(validator, "labels", ())
        self.validation = BestScoreValidationHandler(validator, interval, run_directory.path)
        changes = get_changed_settings(
            config, read_train_config(run_directory.template), trainer_id
        )
        overrides = {key: text for key, text in changes.items() if key not in _ENVIRONMENT_IDS}
        settings = {key: config[key] for key in model_ids} | dict(derived_settings or {})
        nested_bundles = generator.nested_bundles if generator else {}
        self.exporter = BundleExporter(
            run_directory, validator, stage, settings, overrides, nested_bundles
        )
        # A resume must repeat these, or the stored best score is not comparable with new ones.
        self.resume_settings = dict(overrides)
        if generator and generator.digest:
            self._add_weights_dependency("generator_bundle", generator.digest)

    def _add_weights_dependency(self, config_id: str, digest: str) -> None:
        self.resume_settings[config_id] = f"weights {digest[:12]}"

    def attach(self, trainer: PatchTrainer) -> None:
        if domains := self.exporter.settings.get("domains"):
            # Other scans would change the split, and leak training subjects into the validation.
            case_count = len(trainer.loader.dataset)
            self.resume_settings["dataset_dir"] = f"{case_count} cases of {domains}"
        if self.run_directory.resume:
            self._load_checkpoint(trainer)
        else:
            self._load_initial_weights(trainer)
        if ranks.is_main_process():
            self.validation.attach(trainer)
            trainer.add_event_handler(self.validation.event, self.exporter.export_if_best)
            trainer.add_event_handler(Events.EPOCH_COMPLETED, self._save_checkpoint)

    def _load_initial_weights(self, trainer: PatchTrainer) -> None:
        # Even a trained network stops predicting a label that no training case contains.
        require_all_labels(self.required_labels, trainer.loader.dataset.label_ids)
        if self.initial_weights:
            load_weights(trainer.exported_network, str(self.initial_weights))

    def _save_checkpoint(self, trainer: PatchTrainer) -> None:
        state = trainer.state
        checkpoint = {
            "format": CHECKPOINT_FORMAT,
            "recipe": self.resume_settings,
            "trainer": trainer.create_snapshot(),
            "best": (state.best_metric, state.best_metric_epoch),
            "tracking_id": getattr(state, "tracking_id", None),
        }
        save_atomically(checkpoint, self.run_directory.checkpoint)

    def _load_checkpoint(self, trainer: PatchTrainer) -> None:
        path = self.run_directory.checkpoint
        checkpoint = read_tensors(path)
        if checkpoint.get("format") not in (1, CHECKPOINT_FORMAT):
            raise UsageError(f"{path}: not a checkpoint of format 1 or {CHECKPOINT_FORMAT}")
        self._check_resume_settings(migrate_stored_settings(checkpoint["recipe"]))
        trainer.restore_snapshot(checkpoint["trainer"], str(path))
        trainer.state.best_metric, trainer.state.best_metric_epoch = checkpoint["best"]
        trainer.state.tracking_id = checkpoint["tracking_id"]

    def _check_resume_settings(self, stored_settings: dict[str, str]) -> None:
        for config_id in stored_settings | self.resume_settings:
            stored = stored_settings.get(config_id, "the default")
            current = self.resume_settings.get(config_id, "the default")
            if stored == current or config_id in _HANDLER_IDS:
                continue
            change = f"--{config_id} was {stored} and is now {current}"
            if config_id not in _DURATION_IDS:
                raise UsageError(f"{self.run_directory.checkpoint}: {change}; pass the old value")
            print(f"{change}; the learning-rate schedule is rescaled.")

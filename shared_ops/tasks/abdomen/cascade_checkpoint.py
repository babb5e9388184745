"""Checkpoints of the abdomen's networks, each of which is stored together with the others."""

from collections.abc import Mapping
from typing import Any

from shared_ops.bundling.bundle import COARSE_IDS, Bundle
from shared_ops.bundling.overrides import parse_bool
from shared_ops.bundling.weights import compute_weights_hash, load_state_dict_checked
from shared_ops.engines.trainer import PatchTrainer
from shared_ops.handlers.checkpoint import CheckpointHandler
from shared_ops.tasks.abdomen.locator import MIN_ORGAN_CONFIDENCE
from shared_ops.utils.files import compute_file_hash

_MIN_DICE_FOR_CONFIDENCE_CHECK = 0.7


class CascadeCheckpointHandler(CheckpointHandler):
    """`CheckpointHandler` for the `stage` "body_part", "coarse" or "refiner".

    Args:
        coarse_source: for a refiner, the bundle that provides the coarse network.
        teacher: for a student, the bundle that it learns from.
        from_teacher: without `initial_weights`, start from the teacher's weights.
    """

    def __init__(
        self,
        coarse_source: Bundle | None = None,
        teacher: Bundle | None = None,
        from_teacher: bool | str = False,
        **arguments: Any,
    ) -> None:
        super().__init__(**arguments, trainer_id="student#trainer" if teacher else "train#trainer")
        exporter = self.exporter
        self.coarse_source = coarse_source
        self.initial_bundle = teacher if parse_bool(from_teacher) else None
        self.resume_settings["pairs_dir"] = f"{len(getattr(exporter.validator, 'pairs', ()))} pairs"
        if self.initial_weights:
            # A trained cascade may be fine-tuned on scans that lack an organ.
            self.required_labels = ()
        # The exported config may be the template's, and then needs the template's regressor.
        template = Bundle(self.run_directory.template)
        frozen_names = sorted({"body_part", "coarse"} - {exporter.stage})
        exporter.frozen_stages = template.get_stages("body_part")
        exporter.frozen_stages |= (coarse_source or teacher or template).get_stages(*frozen_names)
        if exporter.stage == "coarse":
            exporter.derive_settings = _derive_confidence_threshold
        if teacher:
            provenance = teacher.metadata.get("provenance", {})
            exporter.extra_provenance["teacher"] = provenance.get(exporter.stage, {})
            self._add_weights_dependency("teacher_bundle", compute_file_hash(teacher.weights_path))
        if coarse_source:
            exporter.settings |= {key: coarse_source.resolve_config(key) for key in COARSE_IDS}
            self._add_weights_dependency(
                "coarse_bundle", compute_weights_hash(coarse_source.coarse_weights)
            )

    def attach(self, trainer: PatchTrainer) -> None:
        super().attach(trainer)
        if self.coarse_source:
            # It takes precedence over the coarse network in a checkpoint or in initial weights.
            trainer.network.get_submodule("coarse").load_state_dict(
                self.coarse_source.coarse_weights
            )

    def _load_initial_weights(self, trainer: PatchTrainer) -> None:
        if self.initial_weights or not self.initial_bundle:
            return super()._load_initial_weights(trainer)
        stage = self.exporter.stage
        network = getattr(trainer.network, stage, trainer.network)
        weights = self.initial_bundle.get_stages(stage)[stage].weights
        load_state_dict_checked(network, weights, self.initial_bundle.weights_path)


def _derive_confidence_threshold(metrics: Mapping[str, float]) -> dict[str, Any]:
    """A network with a low Dice has low confidence everywhere, and would reject each short scan."""
    if "val_mean_dice" not in metrics:
        return {}
    is_accurate = metrics["val_mean_dice"] >= _MIN_DICE_FOR_CONFIDENCE_CHECK
    return {"sure_probability": MIN_ORGAN_CONFIDENCE if is_accurate else 0}

"""Export the best weights of a training run as a bundle."""

import platform
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from monai.engines import Evaluator

from shared_ops import __version__, ranks
from shared_ops.bundling.bundle import StageWeights
from shared_ops.bundling.export import write_bundle
from shared_ops.bundling.weights import extract_submodule_state
from shared_ops.engines.trainer import PatchTrainer
from shared_ops.handlers.run_directory import RunDirectory


@dataclass
class BundleExporter:
    """After a validation, writes the bundle if `val_score` is the best so far or is absent.

    Args:
        stage: the name of the trained network in the bundle.
        settings: the new bundle's config values, by id.
        overrides: the run's changes to `train.json`, as JSON text by id.
        nested_bundles: bundles to copy into the new one, by subdirectory name.
        frozen_stages: the bundle's other networks, by name.
        extra_provenance: further fields of the stage's provenance.
        derive_settings: returns further `settings` for the validation metrics.
    """

    run_directory: RunDirectory
    validator: Evaluator
    stage: str
    settings: dict[str, Any]
    overrides: Mapping[str, str]
    nested_bundles: Mapping[str, Path]
    frozen_stages: dict[str, StageWeights] = field(default_factory=dict)
    extra_provenance: dict[str, Any] = field(default_factory=dict)
    derive_settings: Callable[[Mapping[str, float]], dict[str, Any]] = lambda metrics: {}

    def export_if_best(self, trainer: PatchTrainer) -> None:
        state = trainer.state
        if "val_score" in state.metrics and state.best_metric_epoch != state.epoch:
            return
        weights = trainer.network.state_dict()
        weights = extract_submodule_state(weights, self.stage) or weights
        trained_stage = StageWeights(weights, self._build_provenance(trainer))
        write_bundle(
            self.run_directory.template,
            self.run_directory.bundle,
            self.settings | self.derive_settings(state.metrics),
            self.frozen_stages | {self.stage: trained_stage},
            self.nested_bundles,
        )
        state.exported_epoch = state.epoch

    def _build_provenance(self, trainer: PatchTrainer) -> dict[str, Any]:
        device = trainer.state.device
        hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
        scores = self.validator.state.metrics
        provenance = {
            "shiftseg": __version__,
            "cases": len(trainer.loader.dataset),
            "seed": trainer.loader.seed,
            "processes": ranks.get_world_size(),
            "overrides": {key: text for key, text in self.overrides.items() if "#" not in key},
            "steps": trainer.state.iteration,
            "minutes": round(trainer.elapsed_seconds / 60, 1),
            "hardware": f"{hardware}, {platform.machine()}",
            "scores": {name: round(value, 4) for name, value in scores.items() if "/" not in name},
        }
        return provenance | getattr(self.validator.state, "provenance", {}) | self.extra_provenance

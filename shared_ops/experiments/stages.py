"""Cached training runs: each network is trained once, from scratch, for equally many steps."""

import json
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shared_ops.bundling import Bundle, assemble_cascade
from shared_ops.bundling.bundle import read_config
from shared_ops.bundling.shipped import ALL
from shared_ops.bundling.weights import read_tensors
from shared_ops.experiments.folds import list_case_files
from shared_ops.handlers.mlflow_run import MlflowRun
from shared_ops.io.cache_keys import choose_training_directory, mark_training_completed
from shared_ops.training.runner import build_train_config, make_epoch_settings, train_stage
from shared_ops.utils.types import Case

_MIN_EPOCHS = 8
_CONVERGENCE_TOLERANCE = 0.1
_DISCRIMINATOR_KEY = re.compile("discriminator|critic")


def has_converged(run_directory: Path) -> bool:
    """Return whether the mean loss of a run's last quarter is within 10% of the previous one's.

    Always False for adversarial training, whose loss is constant at any equilibrium.
    """
    trainer = read_tensors(run_directory / "checkpoint.pt")["trainer"]
    losses = trainer["epoch_losses"]
    if len(losses) < _MIN_EPOCHS or any(map(_DISCRIMINATOR_KEY.search, trainer["network"])):
        return False
    *_, previous, last = map(np.mean, np.array_split(losses, 4))
    return bool(abs(previous - last) < _CONVERGENCE_TOLERANCE * last)


@dataclass
class TrainingRuns:
    """Training runs, cached in `work_directory` by config and data, so that methods share them.

    `requested` maps the directory of each run that `train` was called for to its title.
    """

    work_directory: Path
    steps: int
    device: torch.device
    mlflow_run: MlflowRun | None = None
    requested: dict[Path, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # The templates have no weights, so a stage that would read shipped weights fails.
        for root in ALL:
            template = self.work_directory / "templates" / root.name
            (template / "configs").mkdir(parents=True, exist_ok=True)
            for file in (*root.glob("configs/*.json"), root / "LICENSE"):
                shutil.copyfile(file, template / file.relative_to(root))

    def train(
        self,
        title: str,
        bundle: Path,
        overlays: Sequence[str],
        settings: Mapping[str, Any],
        lists: dict[str, list[Case]],
        section: str = "train",
    ) -> Path:
        """Run `train.json` of `bundle`, unless the run is cached; return the trained bundle.

        Args:
            overlays: names of config files, applied in order and before `settings`.
            lists: the datalist's sections.
            section: the config section that holds the trainer.
        """
        template = self.work_directory / "templates" / bundle.name
        merged = make_epoch_settings(self.steps)
        for name in overlays:
            merged |= read_config(template, name)
        merged |= settings
        cache_key = json.dumps([build_train_config(template, merged), section, lists], default=str)
        files = [file for cases in lists.values() for file in list_case_files(cases)]
        run_directory = choose_training_directory(self.work_directory / "stages", files, cache_key)
        self.requested[run_directory] = title
        runtime_settings = {
            "device": self.device,
            f"{section}#dataset#cache_dir": self.work_directory / "cases",
        }
        trained_bundle = train_stage(
            template,
            run_directory,
            merged | runtime_settings,
            title,
            lists,
            section,
            self.mlflow_run,
        )
        mark_training_completed(run_directory)
        return trained_bundle

    def assemble_cascade(self, coarse: Path, refiner: Path) -> Path:
        """Return a bundle with the coarse network of `coarse` and the refiner of `refiner`."""
        target = self.work_directory / "cascades" / f"{coarse.parent.name}-{refiner.parent.name}"
        if not target.exists():
            assemble_cascade(coarse, refiner, target)
        return target

    def open_bundle(self, bundle: Path, **overrides: Any) -> Bundle:
        return Bundle(bundle, device=self.device, **overrides)

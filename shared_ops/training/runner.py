"""Run a bundle's `train.json` as one stage of a workflow."""

import json
import math
from collections import UserDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ConfigParser

from shared_ops import ranks
from shared_ops.bundling.bundle import read_train_config
from shared_ops.handlers.mlflow_run import MlflowRun

_STEPS_PER_CHECKPOINT = 50
# The learning-rate schedule for pretrained weights.
FINE_TUNING = {
    "_target_": "shared_ops.optimizers.LinearDecay",
    "warmup": 0.05,
    "hold": 0.2,
    "peak": 0.3,
}
# Allows a stage without validation cases.
UNVALIDATED = {"validate#dataset#data#may_be_empty": True}


def make_epoch_settings(steps: int) -> dict[str, int]:
    """Return settings for `steps` with frequent checkpoints and one final validation."""
    epochs = math.ceil(steps / _STEPS_PER_CHECKPOINT)
    return {"epochs": epochs, "steps_per_epoch": math.ceil(steps / epochs), "val_interval": epochs}


@contextmanager
def start_tracking_run(
    experiment: str,
    work_directory: Path,
    stage_directory: Path,
    config: Mapping[str, Any],
    track: bool,
) -> Iterator[MlflowRun | None]:
    """Yield the parent MLflow run of the stages in `stage_directory`, or reopen it on a resume."""
    if not (track and ranks.is_main_process()):
        yield None
        return
    run_id_file = stage_directory / "tracking_id.txt"
    run_id = run_id_file.read_text() if run_id_file.exists() else None
    run = MlflowRun(experiment, work_directory, config, run_id)
    stage_directory.mkdir(parents=True, exist_ok=True)
    run_id_file.write_text(run.run_id)
    try:
        yield run
    except BaseException as error:
        run.end_run(error)
        raise
    run.end_run()


def build_train_config(template: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the training config of `template` with `settings`, by id; `a#b` is a nested id."""
    parser = ConfigParser(read_train_config(template), globals=False)
    parser.update(deepcopy(dict(settings)))
    return parser.get()


def make_config_parser(config: dict[str, Any]) -> ConfigParser:
    # The parser does not descend into a UserDict, so this copy is not instantiated.
    return ConfigParser(config | {"run_config": UserDict(config)})


def train_stage(
    template: Path,
    output_dir: Path,
    settings: dict[str, Any],
    title: str,
    datalist: dict[str, Any],
    section: str = "train",
    parent_run: MlflowRun | None = None,
) -> Path:
    """Train on `datalist` and return the new bundle's root. A repeated call resumes.

    Args:
        settings: see `build_train_config`; they must include those of `make_epoch_settings`.
        parent_run: the run to nest under; without one, the stage is not tracked.
    """

    def prepare_directory() -> tuple[bool, bool]:
        output_dir.mkdir(parents=True, exist_ok=True)
        (output_dir / "split.json").write_text(json.dumps(_assign_subject_ids(datalist)))
        # The run writes its bundle only at its last step.
        return (output_dir / "bundle").exists(), (output_dir / "checkpoint.pt").exists()

    is_complete, resume = ranks.run_on_main_process(prepare_directory)
    if not is_complete:
        config = build_train_config(template, settings)
        config |= {"bundle_root": template, "resume": resume, "track": parent_run is not None}
        config |= {"dataset_dir": output_dir, "output_dir": output_dir}
        # The workflow reports the results itself.
        config["validate"]["handlers"] = []
        parser = make_config_parser(config)
        # Only in the parser: these are no settings to log or to compare on a resume.
        parser["run_directory"] = config["run_directory"] | {
            "title": title,
            "parent_run": parent_run,
        }
        torch.manual_seed(config["seed"])
        parser.get_parsed_content(f"{section}#trainer").run()
    return output_dir / "bundle"


def _assign_subject_ids(datalist: dict[str, Any]) -> dict[str, Any]:
    """Give each case without a subject a unique one, numbered by its index in `datalist`.

    A GAN numbers the subjects in the order of their names, and its weights must not depend on the
    path of a cached file.
    """
    indices: dict[str, int] = {}

    def add_subject(case: dict[str, Any]) -> dict[str, Any]:
        index = indices.setdefault(case.get("image") or case["noncontrast"], len(indices))
        return {"subject": f"#{index:09}"} | case

    return {section: list(map(add_subject, cases)) for section, cases in datalist.items()}

"""Train the stages of a plan in sequence."""

from pathlib import Path

from shared_ops import ranks
from shared_ops.bundling import Bundle
from shared_ops.bundling.output_layer import remap_output_layer
from shared_ops.bundling.weights import merge_state_dicts, save_atomically
from shared_ops.datasets.labelled_dataset import LabelledDataset
from shared_ops.handlers.mlflow_run import MlflowRun
from shared_ops.training.plans import Settings, TrainingPlan
from shared_ops.training.runner import UNVALIDATED, train_stage

_TITLES = {"coarse": "Coarse network", "refiner": "Refiner", "unet": "U-Net"}


def run_training_plan(
    plan: TrainingPlan,
    common_settings: Settings,
    dataset: LabelledDataset,
    start: Bundle | None,
    directory: Path,
    parent_run: MlflowRun | None,
    section: str = "train",
) -> Bundle:
    """Train each stage in `directory`, from the weights of `start` if any."""
    datalist = {"training": dataset.training, "validation": dataset.validation}
    previous_bundle = None
    for stage, (template, stage_settings) in plan.stages.items():
        settings = stage_settings | common_settings | (UNVALIDATED if section == "train" else {})
        settings |= {"coarse_bundle": previous_bundle} if previous_bundle else {}
        if start:
            path = directory / f"{stage}_start.pt"
            settings["initial_weights"] = path
            _write_initial_weights(
                start,
                stage,
                previous_bundle,
                stage_settings.get("labels") or start.get("labels"),
                path,
            )
        previous_bundle = train_stage(
            template, directory / stage, settings, _TITLES[stage], datalist, section, parent_run
        )
    return Bundle(str(previous_bundle), device=common_settings["device"])


def _write_initial_weights(
    start: Bundle, stage: str, coarse: Path | None, labels: list[str], path: Path
) -> None:
    weights = start.get_stages(stage)[stage].weights
    if coarse:
        weights = merge_state_dicts({"coarse": Bundle(coarse).coarse_weights, stage: weights})
    elif labels != (old_labels := start.get("labels")):
        network = start.get("coarse_network" if stage == "coarse" else "network_def")
        weights = remap_output_layer(weights, network, old_labels, labels)
    ranks.run_on_main_process(lambda: save_atomically(weights, path))

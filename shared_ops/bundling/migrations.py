"""The one table from the names in format-1 bundles and checkpoints to today's.

No old name is reused, so migrating a current config changes nothing.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

BUNDLE_FORMAT = 2
READABLE_BUNDLE_FORMATS = (1, BUNDLE_FORMAT)
_RUN_DIRECTORY = {"folder": "run_directory"}

# `_target_` paths, without the leading "shared_ops.".
TARGETS = {
    "baselines.controls.HistogramMatching": "baselines.HistogramMatching",
    "baselines.controls.MeanMaskInferer": "baselines.MeanMaskInferer",
    "baselines.cycle_gan.CycleGan": "baselines.CycleGan",
    "baselines.dou.DouLoss": "baselines.DouLoss",
    "baselines.dou.DouUNet": "baselines.DouUNet",
    "baselines.joint.JointTrainer": "baselines.JointTrainer",
    "baselines.roth.BalancedCELoss": "baselines.BalancedCELoss",
    "baselines.roth.Candidatesd": "baselines.Candidatesd",
    "baselines.sa_gan.SaGan": "baselines.SaGan",
    "baselines.sa_gan.with_unet": "baselines.attach_frozen_unet",
    "baselines.sd_net.BlankLabeld": "baselines.BlankLabeld",
    "baselines.sd_net.SdNet": "baselines.SdNet",
    "baselines.synseg.SliceSegmenter": "baselines.SliceSegmenter",
    "baselines.synseg.SynSegNet": "baselines.SynSegNet",
    "baselines.two_phases.TwoPhaseLoader": "baselines.TwoPhaseLoader",
    "baselines.two_phases.Unlabelledd": "baselines.Unlabelledd",
    "baselines.two_phases.noncontrast_cases": "baselines.read_noncontrast_cases",
    "baselines.unmixed.Unmixedd": "baselines.Unmixedd",
    "baselines.zhu.MultiScale": "baselines.MultiScale",
    "baselines.zhu.OrganIdd": "baselines.OrganIdd",
    "baselines.zhu.ScaleLoss": "baselines.ScaleLoss",
    "baselines.zhu.ZhuInferer": "baselines.ZhuInferer",
    "bundling.assemble": "bundling.assemble_cascade",
    "bundling.generator.GeneratorSource": "bundling.GeneratorSource",
    "bundling.running_config": "bundling.get_running_config",
    "bundling.running_recipe": "bundling.compute_config_hash",
    "bundling.running_root": "bundling.get_bundle_root",
    "bundling.teacher.open_teacher": "bundling.open_teacher",
    "bundling.trained_domains": "bundling.get_trained_domains",
    "bundling.trained_network": "bundling.load_inference_network",
    "data.Alignment": "adaptation.PairRegistrar",
    "data.CachedCases": "datasets.CachedCaseDataset",
    "data.Cohorts": "datasets.DomainCohorts",
    "data.PatchLoader": "datasets.PatchLoader",
    "data.ScanChooser": "inputs.SeriesSelector",
    "data.aligned_cases": "adaptation.register_cases",
    "data.choose_by_cases": "datasets.select_trainer_id",
    "data.domains_of": "datasets.get_domain_names",
    "data.find_pairs": "datasets.find_pairs",
    "data.find_scans": "inputs.find_scans",
    "data.read_datalist": "datasets.read_datalist",
    "engines.BodyPartValidator": "tasks.abdomen.BodyPartValidator",
    "engines.CascadeCheckpoints": "tasks.abdomen.CascadeCheckpointHandler",
    "engines.Checkpoints": "handlers.CheckpointHandler",
    "engines.CropValidator": "tasks.hippocampus.CropValidator",
    "engines.LinearDecay": "optimizers.LinearDecay",
    "engines.Muon": "optimizers.Muon",
    "engines.PrintMetrics": "handlers.MetricsPrinter",
    "engines.PrintSeparation": "engines.DomainClassificationPrinter",
    "engines.Progress": "handlers.ProgressHandler",
    "engines.RunFolder": "handlers.RunDirectory",
    "engines.Segmenter": "engines.InferenceEngine",
    "engines.StepDecay": "optimizers.StepDecay",
    "engines.Tracking": "handlers.MlflowHandler",
    "evaluation.crop_results.DomainWriter": "outputs.DomainWriter",
    "evaluation.crop_results.TranslationWriter": "outputs.TranslationWriter",
    "evaluation.mask_files.MaskFiles": "outputs.MaskWriter",
    "evaluation.results.ResultWriter": "outputs.ResultWriter",
    "images.intensity.PercentileScaling": "images.PercentileScaling",
    "inferers.AortaMeter": "tasks.abdomen.AortaAttenuationEstimator",
    "inferers.CropInferer": "tasks.hippocampus.CropInferer",
    "inferers.abdomen_locator": "tasks.abdomen.build_abdomen_locator",
    "networks.choose_device": "runtime.choose_device",
    "networks.place": "runtime.move_to_device",
    "transforms.ToCropCased": "tasks.hippocampus.ToCropCased",
}
# Method calls in `$` expressions.
EXPRESSIONS = {
    "@coarse_source.coarse_stage(": "@coarse_source.load_coarse_network(",
    "@generator.front(": "@generator.get_input_translation(",
    "@generator.translations(": "@generator.get_translations(",
    "@cohorts.cases(": "@cohorts.get_cases(",
}
# By today's `_target_`, without the leading "shared_ops.": old and new argument names.
ARGUMENTS: dict[str, dict[str, str]] = {
    "bundling.get_trained_domains": {"found": "dataset_domains"},
    "handlers.CheckpointHandler": _RUN_DIRECTORY | {"found": "derived_settings"},
    "handlers.MlflowHandler": _RUN_DIRECTORY,
    "handlers.ProgressHandler": _RUN_DIRECTORY,
    "inputs.SeriesSelector": {"meter": "phase_estimator"},
    "outputs.ResultWriter": {"recipe": "config_hash"},
    "tasks.abdomen.CascadeCheckpointHandler": _RUN_DIRECTORY,
    "tasks.hippocampus.CropInferer": {"sure": "min_confidence"},
}
# Old and new config ids. Of a nested id such as "train#patch", only the last part may differ.
IDS = {
    "chooser": "series_selector",
    "folder": "run_directory",
    "front": "input_translation",
    "sure": "min_confidence",
}


def migrate_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `config` with today's targets, argument names and ids."""
    return _migrate_value(config, "")


def migrate_stored_settings(settings: Mapping[str, str]) -> dict[str, str]:
    """Return a copy of a checkpoint's `settings` (JSON text by id) with today's names."""
    migrated = {}
    for config_id, text in settings.items():
        # Some values are not JSON; they describe weights or data.
        with suppress(json.JSONDecodeError):
            text = json.dumps(_migrate_value(json.loads(text), f"{config_id}#"))
        migrated[_migrate_id(config_id)] = text
    return migrated


def _migrate_value(value: Any, prefix: str) -> Any:
    """`prefix` is the old id of `value`, with a trailing "#"."""
    if isinstance(value, str):
        return _migrate_text(value) if value.startswith(("$", "@", "%")) else value
    if isinstance(value, list):
        return [_migrate_value(item, f"{prefix}{index}#") for index, item in enumerate(value)]
    if not isinstance(value, Mapping):
        return value
    target = str(value.get("_target_", ""))
    path = target.removeprefix("shared_ops.")
    arguments = ARGUMENTS.get(TARGETS.get(path, path), {})
    migrated = {}
    for key, item in value.items():
        config_id = f"{prefix}{key}"
        if key == "_target_" and path in TARGETS:
            item = f"shared_ops.{TARGETS[path]}"
        if (new_id := _migrate_id(config_id)) != config_id:
            key = "#".join(new_id.split("#")[prefix.count("#") :])
        if key == "model_ids":
            item = [IDS.get(name, name) for name in item] if isinstance(item, list) else item
        migrated[arguments.get(key, key)] = _migrate_value(item, f"{config_id}#")
    return migrated | _get_added_arguments(path, value)


def get_format_1_measurements(window: Any) -> list[str]:
    """Return the `measurements` that format 1 implied; only a crop model had no `window`."""
    if window is None:
        return ["hippocampus.SideComparison"]
    return ["abdomen.OrganAssessment", "abdomen.AortaMeasurement"]


def _get_added_arguments(old_target: str, component: Mapping[str, Any]) -> dict[str, Any]:
    """Return the checks and measurements that were built into a format-1 component."""
    if old_target == "inferers.abdomen_locator":
        names = ("OrientationCheck", "OrganPresenceCheck")
        return {"checks": [{"_target_": f"shared_ops.tasks.abdomen.{name}"} for name in names]}
    if old_target == "evaluation.results.ResultWriter":
        return {"measurements": get_format_1_measurements(component.get("window"))}
    return {}


def _migrate_id(config_id: str) -> str:
    parts = config_id.split("#")
    parents = ["#".join(parts[: index + 1]) for index in range(len(parts))]
    return "#".join(IDS.get(parent, parent).rpartition("#")[2] for parent in parents)


def _migrate_text(text: str) -> str:
    def migrate_reference(match: re.Match[str]) -> str:
        # MONAI's parser has rewritten # as ::.
        config_id = match[0].replace("::", "#")
        return match[0] if _migrate_id(config_id) == config_id else _migrate_id(config_id)

    for old, new in EXPRESSIONS.items():
        text = text.replace(old, new)
    return re.sub(r"(?<=[@%])\w+(?:(?:#|::)\w+)*", migrate_reference, text)

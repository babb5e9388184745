"""Derive the settings that train a `train.json` on new data, or fine-tune a bundle."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shared_ops.bundling import Bundle
from shared_ops.bundling.bundle import read_config, read_train_config
from shared_ops.bundling.shipped import ABDOMEN, COARSE, HIPPOCAMPUS
from shared_ops.images.label_names import match_label_names, parse_label_name
from shared_ops.training.fingerprint import DatasetFingerprint
from shared_ops.transforms.crops import MAX_VOXEL_MM
from shared_ops.utils.errors import UsageError

Settings = dict[str, Any]
MODELS = ("cascade", "unet")
_SHARED_IDS = (
    "labels",
    "label_ids",
    "ignored_ids",
    "modality",
    "relative_window",
    "de_enhance_prob",
)
_REFINER_IDS = (
    "window",
    "spacing",
    "refiner_network",
    "refinement",
    "inferer",
    "patch_size",
    "soft_prior",
)
# The approximate voxel counts of an abdomen in the shipped cascade.
_COARSE_VOXELS = 1_600_000
_FINE_VOXELS = 8_000_000


@dataclass(frozen=True)
class TrainingPlan:
    """The template and settings of each stage, and the `final_settings` of the exported bundle."""

    stages: dict[str, tuple[Path, Settings]]
    final_settings: Settings = field(default_factory=dict)


def get_cascade_settings(start: Bundle) -> tuple[Settings, Settings]:
    """Return the settings of the coarse network of `start`, and those of its refiner."""
    start.require_refiner()
    config = read_config(start.root, "train") | start.config
    common = {config_id: config[config_id] for config_id in _SHARED_IDS if config_id in config}
    inferer = start.resolve_config("coarse_inferer")
    coarse = {config_id: inferer[config_id] for config_id in ("window", "spacing")}
    coarse |= {"coarse_network": start.resolve_config("coarse_network"), "coarse_inferer": inferer}
    if inferer.get("exact_roi"):
        coarse["patch_size"] = inferer["roi_size"]
    if config["modality"].upper() != "CT" or not inferer.get("locator"):
        coarse["resected"] = common["diseased"] = {}
    coarse = common | coarse
    refiner = common | {config_id: config[config_id] for config_id in _REFINER_IDS}
    _scale_augmentations(coarse, refiner)
    return coarse, refiner


def get_model_type(bundle: Bundle) -> str:
    if bundle.metadata.get("stage") == "unet":
        return "unet"
    bundle.require_refiner()
    return "cascade"


def build_plan_from_bundle(start: Bundle) -> TrainingPlan:
    """Return the plan that continues training `start` with unchanged settings."""
    if get_model_type(start) == "unet":
        return TrainingPlan({"unet": (start.root, {})})
    coarse, refiner = get_cascade_settings(start)
    return TrainingPlan({"coarse": (COARSE, coarse), "refiner": (ABDOMEN, refiner)})


def get_unet_exclusion_reason(fingerprint: DatasetFingerprint) -> str | None:
    """Return why the U-Net, which segments one component and mirrors crops, is unsuitable."""
    names = fingerprint.names
    if fingerprint.modality == "CT" or not fingerprint.are_crops:
        return "the scans are not MRI crops"
    if fingerprint.spacing.max() > MAX_VOXEL_MM or fingerprint.has_empty_masks:
        return f"the slices are over {MAX_VOXEL_MM} mm thick, or some scans have an empty mask"
    if list(names) != list(range(1, len(names) + 1)):
        return "the label ids do not count from 1"
    if fingerprint.has_distant_components or any(_has_side(name) for name in names.values()):
        return "the labels have a left or right side, or distant components"
    return None


def _has_side(name: str) -> bool:
    return "left" in name or "right" in name or bool(parse_label_name(name)[0])


def _is_hippocampus(labels: list[str], start: Bundle | None) -> bool:
    """Whether `labels` name it or its Decathlon parts, or are those of a hippocampus bundle."""
    known_labels = start.get("labels") if start else []
    if all(match_label_names(labels, known_labels)) and start:
        return bool(start.config["head_crop_mm"])
    return sorted(labels) == ["anterior", "posterior"] or any(
        "hippocamp" in name for name in labels
    )


def derive_training_plan(
    fingerprint: DatasetFingerprint, model: str | None, start: Bundle | None
) -> TrainingPlan:
    """Plan `model`; by default the type of `start`, or the one that suits the data.

    Raises:
        UsageError: `model` is unknown, differs from that of `start`, or does not suit the data.
    """
    start_model = get_model_type(start) if start else None
    model = (
        model or start_model or ("cascade" if get_unet_exclusion_reason(fingerprint) else "unet")
    )
    if model not in MODELS or start_model not in (None, model):
        raise UsageError(f"the model must be {start_model or ' or '.join(MODELS)}, not {model}")
    if model == "cascade":
        return _build_cascade_plan(fingerprint, start)
    if cause := get_unet_exclusion_reason(fingerprint):
        raise UsageError(f"the U-Net does not suit this data: {cause}; train a cascade")
    settings: Settings = {"labels": list(fingerprint.names.values())}
    if not start:
        spacing = fingerprint.compute_spacing(_FINE_VOXELS)
        settings |= {
            "spacing": spacing,
            "patch_size": fingerprint.compute_patch_size(spacing, [64] * 3),
        }
    # The confidence of this model's correct masks is not known yet.
    final_settings: Settings = {
        "min_ml": round(fingerprint.min_volume_ml / 4, 3),
        "min_probability": 0.5,
    }
    if not _is_hippocampus(settings["labels"], start):
        # A larger scan is then refused, instead of being cropped at the hippocampi.
        final_settings["head_crop_mm"] = None
    old_labels = start.get("labels") if start else []
    if match_label_names(settings["labels"], old_labels) == old_labels:
        final_settings = {}
    return TrainingPlan({"unet": (start.root if start else HIPPOCAMPUS, settings)}, final_settings)


def _build_cascade_plan(fingerprint: DatasetFingerprint, start: Bundle | None) -> TrainingPlan:
    coarse, refiner = get_cascade_settings(start or Bundle(ABDOMEN))
    labels = list(fingerprint.names.values())
    defaults = read_config(COARSE, "train")
    has_known_labels = all(match_label_names(labels, coarse["labels"]))
    is_known = start and has_known_labels and coarse["modality"] == fingerprint.modality
    if not is_known:
        common = {"modality": fingerprint.modality, "relative_window": fingerprint.modality != "CT"}
        common |= {"window": fingerprint.window, "de_enhance_prob": 0, "diseased": {}}
        coarse |= common | {"spacing": fingerprint.compute_spacing(_COARSE_VOXELS), "resected": {}}
        refiner |= common | {"spacing": fingerprint.compute_spacing(_FINE_VOXELS)}
    ids = (
        None
        if list(fingerprint.names) == list(range(1, len(labels) + 1))
        else list(fingerprint.names)
    )
    inferer = coarse["coarse_inferer"] | {
        config_id: f"@{config_id}" for config_id in ("window", "spacing", "sure_probability")
    }
    # The locator would crop other anatomy away.
    is_abdominal = all(match_label_names(labels, defaults["labels"]))
    inferer["locator"] = defaults["coarse_inferer"]["locator"] if is_abdominal else None
    inferer["max_gap_mm"] = (
        None if fingerprint.has_distant_components else defaults["coarse_inferer"]["max_gap_mm"]
    )
    network = {
        key: "@labels" if key == "labels" else value
        for key, value in coarse["coarse_network"].items()
    }
    coarse |= {"coarse_inferer": inferer, "coarse_network": network}
    coarse.setdefault(
        "patch_size", fingerprint.compute_patch_size(coarse["spacing"], defaults["patch_size"])
    )
    refiner["patch_size"] = fingerprint.compute_patch_size(
        refiner["spacing"], refiner["patch_size"]
    )
    refiner["inferer"] = refiner["inferer"] | {
        "min_organ_ml": min(0.5, round(fingerprint.min_volume_ml / 4, 3))
    }
    for settings in (coarse, refiner):
        settings |= {"labels": labels, "label_ids": ids, "ignored_ids": []}
    _rename_organs(coarse, defaults)
    _rename_organs(refiner, read_config(ABDOMEN, "train"))
    _scale_augmentations(coarse, refiner)
    return TrainingPlan({"coarse": (COARSE, coarse), "refiner": (ABDOMEN, refiner)})


def _rename_organs(settings: Settings, defaults: Settings) -> None:
    """Key the per-organ augmentations of `defaults` by their synonyms in `settings["labels"]`."""
    for config_id in ("resected", "organ_offsets_hu"):
        values = (defaults | settings).get(config_id) or {}
        matches = match_label_names(list(values), settings["labels"])
        renamed = {match or name: values[name] for name, match in zip(values, matches, strict=True)}
        if renamed != values:
            settings[config_id] = renamed


def _scale_augmentations(coarse: Settings, refiner: Settings) -> None:
    """Scale the augmentations' lengths by the coarse spacing, relative to the shipped one."""
    defaults = read_train_config(COARSE)
    scale = min(coarse["spacing"]) / min(defaults["spacing"])
    for settings in (coarse, refiner):
        settings["train#scanner#spacing"] = [mm / scale for mm in settings["spacing"]]
        for section in ("train", "student"):
            settings[f"{section}#patch#bend_mm"] = defaults[section]["patch"]["bend_mm"] * scale
    refiner["train#prior#spacing"] = refiner["train#scanner#spacing"]

"""Write a complete new bundle."""

import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from shared_ops.bundling.bundle import BODY_PART_FILE, COARSE_IDS, Bundle, StageWeights, read_config
from shared_ops.bundling.generator import GENERATOR_DIRECTORY
from shared_ops.bundling.migrations import BUNDLE_FORMAT
from shared_ops.bundling.weights import (
    compute_weights_hash,
    convert_for_storage,
    load_state_dict_checked,
    merge_state_dicts,
)
from shared_ops.io.code_hash import list_bundle_code
from shared_ops.utils.errors import UsageError
from shared_ops.utils.files import read_json


def write_bundle(
    template: Path,
    target: Path,
    settings: Mapping[str, Any],
    stages: Mapping[str, StageWeights],
    nested_bundles: Mapping[str, Path] | None = None,
    metadata_fields: Mapping[str, str] | None = None,
) -> None:
    """Write a bundle like `template` to `target`, replacing the one there only when complete.

    Args:
        settings: new values for ids of `inference.json`, also set in `train.json`.
        stages: by name, as `Bundle.get_stages` returns them.
        nested_bundles: bundles to copy into the new one, by subdirectory name.
        metadata_fields: new values for fields of the metadata.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    parts = {name: convert_for_storage(stage.weights) for name, stage in stages.items()}
    provenance = {
        name: stage.provenance | {"sha256": compute_weights_hash(parts[name])}
        for name, stage in stages.items()
    }
    body_part = parts.pop("body_part", None)
    weights = merge_state_dicts(parts) if len(parts) > 1 else parts.popitem()[1]
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".bundle-") as temporary_directory:
        staging = Path(temporary_directory) / "new"
        shutil.copytree(template / "configs", staging / "configs", copy_function=shutil.copyfile)
        shutil.copyfile(template / "LICENSE", staging / "LICENSE")
        _migrate_configs(staging)
        _apply_settings(staging / "configs", settings)
        _write_metadata_and_model_card(staging, provenance, metadata_fields or {})
        (staging / "models").mkdir()
        torch.save(weights, staging / "models/model.pt")
        if body_part:
            torch.save(body_part, staging / "models" / BODY_PART_FILE)
        # A template that came as a zip holds its code, and so must the new bundle.
        if (template / "shared_ops").is_dir():
            _copy_running_code(staging)
        for name, root in (nested_bundles or {}).items():
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(root, staging / name, ignore=ignore, copy_function=shutil.copyfile)
        if target.exists():
            target.rename(Path(temporary_directory) / "old")
        staging.rename(target)


def rewrite_bundle(
    bundle: Bundle,
    target: Path,
    settings: Mapping[str, Any] | None = None,
    metadata_fields: Mapping[str, str] | None = None,
    stages: Mapping[str, StageWeights] | None = None,
) -> None:
    """Write `bundle` to `target`, optionally with other `settings`, metadata or `stages`."""
    nested_bundles = {path.name: path for path in bundle.root.glob(GENERATOR_DIRECTORY)}
    write_bundle(
        bundle.root,
        target,
        settings or {},
        stages or bundle.get_all_stages(),
        nested_bundles,
        metadata_fields,
    )


def _write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _copy_running_code(root: Path) -> None:
    """The template's own copy may lack the names in the migrated configs."""
    for name, path in list_bundle_code().items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, root / name)


def _migrate_configs(root: Path) -> None:
    for path in root.glob("configs/*.json"):
        config = read_config(root, path.stem)
        if path.stem == "metadata":
            config["bundle_format"] = BUNDLE_FORMAT
        if config != read_json(path):
            _write_json(path, config)


def _apply_settings(configs: Path, settings: Mapping[str, Any]) -> None:
    for name in ("inference.json", "train.json"):
        config = read_json(configs / name)
        # A cascade's train.json must keep reading its coarse network from a bundle.
        coarse_ids = COARSE_IDS if "coarse_bundle" in config else ()
        # Training reads the domains from its data, and applies no confidence threshold.
        preserved_ids = (*coarse_ids, "domains", "sure_probability") if name == "train.json" else ()
        changes = {
            key: settings[key] for key in settings if key in config and key not in preserved_ids
        }
        if config | changes != config:
            _write_json(configs / name, config | changes)


def _get_unrefined_channels(config: Mapping[str, Any], first_id: int) -> dict[int, str]:
    """Name the channels of a cascade's first stage that follow those of its `labels`."""
    coarse_labels = config.get("coarse_network", {}).get("labels")
    if not isinstance(coarse_labels, list):
        return {}
    return dict(enumerate(coarse_labels[len(config["labels"]) :], first_id))


def _write_metadata_and_model_card(
    root: Path, provenance: Mapping[str, Any], metadata_fields: Mapping[str, str]
) -> None:
    """Update the metadata and write the model card for the new weights."""
    config = read_config(root, "inference")
    metadata = read_config(root, "metadata")
    metadata |= {"provenance": provenance, "data_source": "see provenance", **metadata_fields}
    tensors = metadata["network_data_format"]
    # Every network takes one channel in 0..1, so the input is never in Hounsfield units.
    tensors["inputs"]["image"] |= {
        "modality": config["modality"],
        "format": "magnitude",
        "num_channels": 1,
        "channel_def": {"0": "image"},
    }
    pred = tensors["outputs"]["pred"]
    if "labels" in config:
        names = ["background", *config["labels"]]
        content = "Labels"
    else:
        names = config["domains"]
        content = "Domains"
    id_names = dict(
        zip([0, *(config.get("label_ids") or range(1, len(names)))], names, strict=True)
    )
    if pred["format"] != "magnitude":
        pred["channel_def"] = id_names | _get_unrefined_channels(config, max(id_names) + 1)
        pred["num_channels"] = len(pred["channel_def"])
    _write_json(root / "configs" / "metadata.json", metadata)
    legend = ", ".join(f"{label_id} {name}" for label_id, name in id_names.items())
    (root / "docs").mkdir()
    (root / "docs" / "README.md").write_text(
        f"# {metadata['name']}\n\n{metadata['description']}\n\n{metadata['intended_use']}\n\n"
        f"{content}: {legend}.\n\n"
        f"## Origin of the weights\n\n```json\n{json.dumps(provenance, indent=2)}\n```\n",
        encoding="utf-8",
    )


def assemble_cascade(coarse: str | Path, refiner: str | Path, output_dir: str | Path) -> None:
    """Write the cascade of the first stage of `coarse` and the refiner of `refiner`.

    Both are bundles; `output_dir` must not exist yet. Its metadata records each part's hash.
    """
    coarse_bundle = Bundle(str(coarse))
    refiner_bundle = Bundle(str(refiner))
    target = Path(str(output_dir))
    if target.exists():
        raise UsageError(f"{target}: already exists; choose a new directory")
    refiner_bundle.require_refiner()
    coarse_bundle.load_coarse_network(refiner_bundle.get("labels"), refiner_bundle.get("window"))
    stages = coarse_bundle.get_stages("body_part", "coarse") | refiner_bundle.get_stages("refiner")
    refiner_weights = stages["refiner"].weights if "refiner" in stages else {}
    load_state_dict_checked(
        refiner_bundle.get("refiner_network"), refiner_weights, refiner_bundle.weights_path
    )
    write_bundle(
        refiner_bundle.root,
        target,
        {key: coarse_bundle.resolve_config(key) for key in COARSE_IDS},
        stages,
    )

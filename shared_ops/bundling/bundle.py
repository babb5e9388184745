"""A bundle on disk, opened for inference."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser
from torch import nn

from shared_ops.bundling.migrations import BUNDLE_FORMAT, READABLE_BUNDLE_FORMATS, migrate_config
from shared_ops.bundling.unpacking import unpack_bundle
from shared_ops.bundling.weights import (
    Weights,
    compute_weights_hash,
    extract_submodule_state,
    load_state_dict_checked,
    read_weights,
)
from shared_ops.io.dicom.segment_codes import LEGACY_HIPPOCAMPUS_CODES, SegmentCodes
from shared_ops.io.files import is_zip
from shared_ops.utils.errors import UsageError
from shared_ops.utils.files import read_json

# The ids that describe the first stage, in both abdomen bundles.
COARSE_IDS = ("coarse_network", "coarse_inferer")
# Not a .pt file, since MONAI Label would take that for the model.
BODY_PART_FILE = "body_part.bin"
# The metadata field with `Bundle.hash_stages` of the weights that the name was chosen for.
NAMED_WEIGHTS = "named_weights_sha256"


@dataclass(frozen=True)
class StageWeights:
    """The `weights` of one network of a bundle, and their `provenance`."""

    weights: Weights
    provenance: dict[str, Any]


def read_config(root: Path, name: str) -> dict[str, Any]:
    """Read `configs/<name>.json` of the bundle at `root`, migrated to today's names."""
    config = read_json(root / "configs" / f"{name}.json")
    return config if name == "metadata" else migrate_config(config)


def add_student_section(config: dict[str, Any], config_directory: Path) -> dict[str, Any]:
    """Return `config` with its `student` section completed from `student.json`, if that exists.

    An entry of `config` replaces the file's entry, unless it is a dictionary without a
    `_target_`, whose keys override single arguments.
    """
    path = config_directory / "student.json"
    if not path.is_file():
        return config
    section = read_json(path)["student"]
    for key, value in config.get("student", {}).items():
        is_partial = isinstance(value, dict) and "_target_" not in value
        section[key] = section.get(key, {}) | value if is_partial else value
    return config | {"student": section}


def read_train_config(root: Path) -> dict[str, Any]:
    """Read `train.json` of the bundle at `root`, with the overlay `student.json`."""
    return add_student_section(read_config(root, "train"), root / "configs")


def read_segment_codes(root: Path) -> SegmentCodes:
    """Return the SNOMED CT codes that the bundle at `root` declares, by label name.

    Raises:
        UsageError: `segment_codes` in its metadata is malformed.
    """
    metadata = read_config(root, "metadata")
    if (codes := metadata.get("segment_codes")) is None:
        labels = read_config(root, "inference").get("labels")
        is_hippocampus = metadata.get("stage") == "unet" and labels == [*LEGACY_HIPPOCAMPUS_CODES]
        return LEGACY_HIPPOCAMPUS_CODES if is_hippocampus else {}
    if not isinstance(codes, dict) or not all(
        isinstance(code, list) and list(map(type, code)) == [str, str] for code in codes.values()
    ):
        raise UsageError(f'{root}: segment_codes must map each label to ["value", "meaning"]')
    return codes


class Bundle:
    """The metadata, weights and `inference.json` of the bundle at `root`.

    `root` may also be its zip, or the directory of the run that wrote it.

    Keyword arguments override ids of the config. A config is code: open only bundles you trust.

    Raises:
        UsageError: a config is missing or malformed, or the bundle's format is unknown.
    """

    def __init__(self, root: str | Path, **overrides: Any) -> None:
        root = unpack_bundle(Path(root)) if is_zip(Path(root)) else root
        self.root = Path(root, "bundle") if Path(root, "bundle", "configs").is_dir() else Path(root)
        self.metadata = read_config(self.root, "metadata")
        stored_format = self.metadata.get("bundle_format")
        if stored_format not in READABLE_BUNDLE_FORMATS:
            raise UsageError(
                f"{root}: bundle_format is {stored_format}, "
                f"and this shiftseg reads formats 1 to {BUNDLE_FORMAT}"
            )
        self.config = read_config(self.root, "inference")
        self.weights_path = self.root / "models" / "model.pt"
        self._parser = ConfigParser(self.config | {"bundle_root": self.root} | overrides)

    def get(self, config_id: str) -> Any:
        """Return the object that the config describes under `config_id`."""
        return self._parser.get_parsed_content(config_id)

    def resolve_config(self, config_id: str) -> Any:
        """Return the JSON under `config_id` with its references inlined, for another config."""

        def inline_references(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: inline_references(item) for key, item in value.items()}
            is_reference = isinstance(value, str) and value.startswith("@")
            return inline_references(self._parser[value[1:]]) if is_reference else value

        return inline_references(self.config[config_id])

    def get_stages(self, *names: str) -> dict[str, StageWeights]:
        """Return the networks called `names`, omitting those that the bundle lacks."""
        stages = {}
        for name in names:
            if weights := self._read_stage_weights(name):
                provenance = self.metadata.get("provenance", {}).get(name, {})
                # The metadata may describe other weights.
                is_current = provenance.get("sha256") == compute_weights_hash(weights)
                stages[name] = StageWeights(weights, provenance if is_current else {})
        return stages

    def get_all_stages(self) -> dict[str, StageWeights]:
        stage = self.metadata.get("stage")
        return (
            self.get_stages(stage) if stage else self.get_stages("body_part", "coarse", "refiner")
        )

    @property
    def inherited_metadata(self) -> dict[str, Any]:
        """The metadata fields that a bundle keeps when it is trained from this one."""
        fields = {field: self.metadata[field] for field in ("name", "task", "description")}
        fields["segment_codes"] = read_segment_codes(self.root)
        fields[NAMED_WEIGHTS] = self.metadata.get(NAMED_WEIGHTS) or self.hash_stages()
        return fields

    def hash_stages(self) -> str:
        """Return a SHA-256 of all stages' weights, which is independent of their files."""
        hashes = [compute_weights_hash(stage.weights) for stage in self.get_all_stages().values()]
        return hashlib.sha256("".join(hashes).encode()).hexdigest()

    @property
    def names(self) -> dict[int, str]:
        """The label names, by their ids in mask files."""
        labels = self.config.get("labels", ())
        return dict(zip(self.config.get("label_ids") or count(1), labels, strict=False))

    def _read_stage_weights(self, stage: str) -> Weights:
        if stage == self.metadata.get("stage"):
            return read_weights(self.weights_path)
        if stage == "body_part":
            path = self.weights_path.with_name(BODY_PART_FILE)
            return read_weights(path) if path.exists() else {}
        if stage == "coarse":
            return self.coarse_weights
        return extract_submodule_state(read_weights(self.weights_path), stage)

    @cached_property
    def coarse_weights(self) -> Weights:
        """The weights of the first stage, whether this is a coarse bundle or a cascade."""
        weights = read_weights(self.weights_path)
        return extract_submodule_state(weights, "coarse") or weights

    def require_stage(self, stage: str, bundle_name: str) -> None:
        if self.metadata.get("stage") != stage:
            raise UsageError(f"{self.root}: holds no {stage}; give a bundle of {bundle_name}")

    def require_refiner(self) -> None:
        if "refiner_network" not in self.config:
            raise UsageError(f"{self.root}: has no refiner; give a bundle of contrastmix_refine")

    def require_labels(self, labels: Sequence[str], model_name: str) -> None:
        """Raise UsageError unless this bundle's labels begin with those of `model_name`."""
        bundle_labels = self.get("labels")
        if list(bundle_labels[: len(labels)]) != list(labels):
            raise UsageError(
                f"{self.root}: its labels {bundle_labels} are not the {model_name}'s {labels}"
            )

    def load_coarse_network(self, labels: Sequence[str], window: Sequence[float]) -> nn.Module:
        """Return the coarse network, if it is compatible with a refiner's `labels` and `window`."""
        self.require_labels(labels, "refiner")
        low, high = self.get("coarse_inferer").window
        if low < window[0] or high > window[1]:
            raise UsageError(f"{self.root}: its window {low, high} exceeds the refiner's {window}")
        return load_state_dict_checked(
            self.get("coarse_network"), self.coarse_weights, self.weights_path
        )


def get_trained_domains(bundle_root: str | Path, dataset_domains: Sequence[str]) -> Sequence[str]:
    """Return the bundle's domains. Raises UsageError if `dataset_domains` has other ones."""
    domains = Bundle(bundle_root).config["domains"]
    if dataset_domains and list(dataset_domains) != domains:
        raise UsageError(
            f"{bundle_root}: trained on the domains {domains}, but the data has {dataset_domains}"
        )
    return domains

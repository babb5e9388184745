"""Algorithm templates for Auto3DSeg. They train as `shiftseg train` does, and run its bundle."""

import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import fire
import numpy as np
import torch
from monai.apps.auto3dseg import BundleAlgo
from monai.bundle import ConfigParser
from monai.data import MetaTensor
from monai.utils import ensure_tuple

from shared_ops import ranks
from shared_ops.bundling import Bundle
from shared_ops.datasets.labelled_dataset import LabelledDataset, build_labelled_dataset
from shared_ops.ecosystem.auto3dseg_classes import merge_labels, parse_classes
from shared_ops.io.reader import read_volume
from shared_ops.outputs.mask_writer import get_probability_filename
from shared_ops.training.fingerprint import compute_fingerprint
from shared_ops.training.plans import MODELS, get_unet_exclusion_reason
from shared_ops.utils.errors import UsageError
from shared_ops.workflows.segment import segment
from shared_ops.workflows.train import train

_CONFIG_FILE = "configs/hyper_parameters.yaml"
_IMPORT_STATEMENT = f"from {__name__} import"


def write_templates(folder: str | Path) -> str:
    """Write the templates `cascade` and `unet`. Returns AutoRunner's `templates_path_or_url`."""
    for model in MODELS:
        class_source = f"class {model.capitalize()}Algo(Algo):\n    model = {model!r}"
        files = {
            _CONFIG_FILE: "{}",
            "scripts/algo.py": f"{_IMPORT_STATEMENT} Algo\n\n\n{class_source}",
            "scripts/infer.py": f"{_IMPORT_STATEMENT} InferClass",
            "scripts/train.py": f"{_IMPORT_STATEMENT} main\n\nmain()",
        }
        for name, text in files.items():
            path = Path(folder, model, name)
            if path.exists() and path.read_text() != f"{text}\n":
                raise UsageError(f"{path}: would be replaced; choose another directory")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")
    return str(folder)


def _build_dataset(source: dict[str, Any], fold: int, label_directory: Path) -> LabelledDataset:
    """Build a fold of AutoRunner's input; labels with merged ids go to `label_directory`."""
    datalist = Path(source["datalist"])
    datalist_content = ConfigParser.load_config_file(datalist)
    cases = [
        case | {"image": _get_single_channel(case["image"], datalist)}
        for case in datalist_content["training"]
    ]
    lists = {
        "training": [case for case in cases if case.get("fold") != fold],
        "validation": [case for case in cases if case.get("fold") == fold],
    }
    classes = parse_classes(source)
    class_names = () if classes else source.get("class_names") or ()
    names = {str(label_id): name for label_id, name in enumerate(class_names, start=1)}
    metadata = {
        "modality": _get_single_channel(source["modality"], datalist),
        "labels": datalist_content.get("labels", names),
    }
    dataset = build_labelled_dataset(lists, Path(source["dataroot"]), datalist, metadata)
    return merge_labels(dataset, classes, label_directory) if classes else dataset


def _get_single_channel(channels: str | Sequence[str], origin: object) -> str:
    first, *other_channels = ensure_tuple(channels)
    if other_channels:
        raise UsageError(f"{origin}: has several channels, but shiftseg's networks read one")
    return first


class Algo(BundleAlgo):
    model: str

    def _load_data_source(self) -> dict[str, Any]:
        return ConfigParser.load_config_file(self.data_list_file)

    def pre_check_skip_algo(
        self, skip_bundlegen: bool = False, skip_info: str = ""
    ) -> tuple[bool, str]:
        source = self._load_data_source()
        # Invalid classes must raise here: AutoRunner reports a failed training less clearly.
        parse_classes(source)
        if self.model != "unet":
            return skip_bundlegen, skip_info
        with tempfile.TemporaryDirectory() as directory:
            cause = get_unet_exclusion_reason(
                compute_fingerprint(_build_dataset(source, 0, Path(directory)), {})
            )
        return (True, cause) if cause else (skip_bundlegen, skip_info)

    def fill_template_config(self, data_stats_filename: str, algo_path: str, **kwargs: Any) -> dict:
        config = {"model": self.model, "fold": kwargs["fold"], "source": self._load_data_source()}
        ConfigParser.export_config_file(config, Path(algo_path, _CONFIG_FILE), "yaml")
        return config

    def state_dict(self) -> dict:
        # Without a GPU, MONAI refuses to load the devices that it has stored.
        return {
            key: value for key, value in super().state_dict().items() if key != "device_setting"
        }


def train_fold(
    config_file: str,
    steps: int | None = None,
    start: str | None = None,
    device: str = "auto",
    **unknown: Any,
) -> None:
    """Train one fold. The arguments after the first are AutoRunner's training parameters."""
    if unknown:
        raise UsageError(f"unknown training parameter {min(unknown)}; use steps, start or device")
    config = ConfigParser.load_config_file(config_file)
    algo_directory = Path(config_file).parents[1]
    ranks.join()
    dataset = ranks.run_on_main_process(
        lambda: _build_dataset(config["source"], config["fold"], algo_directory / "labels")
    )
    result = train(dataset, algo_directory / "bundle", start, device, steps, config["model"])
    if ranks.is_main_process():
        (algo_directory / "progress.yaml").write_text(
            json.dumps([{"best_avg_dice_score": result.dice}])
        )


def main() -> None:
    try:
        fire.Fire({"run": train_fold})
    except UsageError as error:
        sys.exit(f"error: {error}")


class InferClass:
    def __init__(self, config_files: Sequence[str], device: str = "auto", **unused: Any) -> None:
        algo_directory = Path(config_files[0]).parents[1]
        self.bundle = Bundle(algo_directory)
        self.device = device
        self.source = ConfigParser.load_config_file(algo_directory / _CONFIG_FILE)["source"]

    def infer(self, item: dict[str, Any]) -> MetaTensor:
        """Return probabilities (C, X, Y, Z) on the grid of the scan `item["image"]`.

        With `sigmoid` in AutoRunner's input there is one channel per class. Otherwise each
        label's channel is its id, and channel 0 is the background.

        Raises:
            UsageError: the model refuses the scan.
        """
        path = _get_single_channel(item["image"], item["image"])
        grid = read_volume(path).grid
        names = self.bundle.names
        probabilities = np.zeros((max(names) + 1, *grid.shape), np.float32)
        with tempfile.TemporaryDirectory() as directory:
            result = segment(path, directory, self.bundle.root, self.device, probabilities=True)
            if not result.results:
                # The ensemble has no way to omit a scan: any return value becomes a mask.
                raise UsageError(
                    f"{self.bundle.root} refuses a scan: {'; '.join(result.failures.values())}. "
                    "Correct it or remove it from `testing`, and run again; trained folds are kept"
                )
            (result_directory,) = result.results.values()
            for label_id, name in names.items():
                file_name = get_probability_filename(result_directory.name, name)
                probabilities[label_id] = read_volume(result_directory / file_name).array
        if self.source.get("sigmoid"):
            id_groups = list(parse_classes(self.source).values()) or [{key} for key in names]
            sums = [probabilities[sorted(ids & names.keys())].sum(0) for ids in id_groups]
            probabilities = np.stack(sums).clip(max=1)
        else:
            probabilities[0] = 1 - probabilities.max(0)
        meta = {"filename_or_obj": path, "original_affine": grid.affine, "space": "RAS"}
        return MetaTensor(torch.from_numpy(probabilities), torch.from_numpy(grid.affine), meta)

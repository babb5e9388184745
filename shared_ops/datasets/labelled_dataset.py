"""A labelled data set, in the layout of the Decathlon or of nnU-Net."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shared_ops.datasets.datalist import find_datalist, read_lists, split_cases
from shared_ops.datasets.nnunet import parse_label_pairs
from shared_ops.inputs.studies import is_paired
from shared_ops.utils.errors import UsageError
from shared_ops.utils.types import Case

_DESCRIPTION_FILE = "dataset.json"


@dataclass(frozen=True)
class LabelledDataset:
    """`names` by label id, and the `modality`; either is empty if the data set omits it."""

    training: list[Case]
    validation: list[Case]
    names: dict[int, str]
    modality: str


def read_labelled_dataset(directory: Path) -> LabelledDataset:
    """Read the description in `dataset.json`, and the cases in `split.json` if that exists.

    Raises:
        UsageError: the files are missing or invalid, or describe several channels or regions.
    """
    if not (datalist := find_datalist(directory)):
        raise UsageError(
            f"{directory}: has no {_DESCRIPTION_FILE}; expected a Decathlon or nnU-Net data set"
        )
    return build_labelled_dataset(
        read_lists(datalist), directory, datalist, _read_dataset_description(directory, datalist)
    )


def read_label_names(directory: Path, datalist: Path) -> dict[int, str]:
    """Return the label names that the data set declares, by id."""
    description = _read_dataset_description(directory, datalist)
    return _parse_label_names(description.get("labels", {}), description["path"])


def _read_dataset_description(directory: Path, datalist: Path) -> dict[str, Any]:
    path = directory / _DESCRIPTION_FILE if (directory / _DESCRIPTION_FILE).exists() else datalist
    return read_lists(path) | {"path": path}


def build_labelled_dataset(
    lists: dict[str, Any], directory: Path, datalist: Path, description: dict[str, Any]
) -> LabelledDataset:
    """Build it from the `lists` of the file `datalist`, and a `dataset.json`'s `description`."""
    sections = split_cases(lists, directory, datalist)
    if not sections["training"] or any(map(is_paired, sections["training"])):
        raise UsageError(f'{datalist}: "training" must list images with their labels')
    path = description.get("path", datalist)
    return LabelledDataset(
        sections["training"],
        sections["validation"],
        _parse_label_names(description.get("labels", {}), path),
        _parse_modality(description, path),
    )


def _parse_label_names(labels: Any, path: Path) -> dict[int, str]:
    if not isinstance(labels, dict):
        raise UsageError(f'{path}: "labels" must pair names with ids')
    names = {}
    for id_text, name in parse_label_pairs(labels):
        if (
            not id_text.isdecimal()
            or int(id_text) > 255
            or int(id_text) in names
            or name == "ignore"
        ):
            raise UsageError(
                f"{path}: the label {name} needs a unique id up to 255; regions and an "
                "ignore label are not supported"
            )
        names[int(id_text)] = name or f"label_{id_text}"
    names = {label_id: names[label_id] for label_id in sorted(names) if label_id}
    if len(set(names.values())) < len(names):
        raise UsageError(f"{path}: two labels have the same name")
    return names


def _parse_modality(description: dict[str, Any], path: Path) -> str:
    declared = description.get("channel_names") or description.get("modality") or ""
    channels = list(declared.values()) if isinstance(declared, dict) else [declared]
    if len(channels) > 1:
        raise UsageError(f"{path}: has {len(channels)} channels, but shiftseg's networks read one")
    # nnU-Net also allows arbitrary channel names; the modality is then inferred from the voxels.
    name = str(channels[0]).upper()
    return "CT" if name == "CT" else "MR" if re.match("MR|T1|T2|FLAIR", name) else ""

"""Auto3DSeg's classes: named sets of label ids, which may overlap."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from monai.utils import ensure_tuple

from shared_ops.datasets.labelled_dataset import LabelledDataset
from shared_ops.images.label_ids import remap_labels
from shared_ops.io.cache_keys import get_cache_path
from shared_ops.io.nifti import write_labels
from shared_ops.io.reader import read_labels
from shared_ops.utils.errors import UsageError
from shared_ops.utils.types import Case

Classes = dict[str, set[int]]


def parse_classes(source: Mapping[str, Any]) -> Classes:
    """Return the label ids of each class in AutoRunner's input; {} if it gives no indices.

    The ids come from `class_index`, or from `class_names` entries with `name` and `index`.

    Raises:
        UsageError: the classes are malformed, or they overlap and `sigmoid` is not set.
    """
    names = source.get("class_names") or []
    indices = source.get("class_index") or []
    if any(isinstance(entry, dict) for entry in names):
        if not all(isinstance(entry, dict) and {"name", "index"} <= set(entry) for entry in names):
            raise UsageError("each entry of class_names needs a name and an index")
        indices = [entry["index"] for entry in names]
        names = [entry["name"] for entry in names]
    if not indices:
        return {}
    names = names or [f"class_{number}" for number in range(1, len(indices) + 1)]
    if not len(set(names)) == len(names) == len(indices):
        raise UsageError(f"class_names needs {len(indices)} distinct names, but is {names}")
    classes = {str(name): set(ensure_tuple(ids)) for name, ids in zip(names, indices, strict=True)}
    for name, ids in classes.items():
        if not ids or not ids <= set(range(1, 256)):
            raise UsageError(f"the class {name} needs label ids from 1 to 255, but has {list(ids)}")
    is_overlapping = sum(map(len, classes.values())) > len(set().union(*classes.values()))
    if is_overlapping and not source.get("sigmoid"):
        raise UsageError("the classes share label ids, so the input needs `sigmoid: true`")
    return classes


def merge_labels(dataset: LabelledDataset, classes: Classes, directory: Path) -> LabelledDataset:
    """Return `dataset` with disjoint labels, such that each class is a union of them.

    Ids that belong to the same classes are merged into the lowest of them, and an id of no class
    becomes background. The new label files are written to `directory`.
    """
    ids_by_name: dict[str, int] = {}
    new_ids = {}
    for label_id in sorted(set().union(*classes.values())):
        name = "_and_".join(name for name, ids in classes.items() if label_id in ids)
        new_ids[label_id] = ids_by_name.setdefault(name, label_id)

    def convert_case(case: Case) -> Case:
        # Rewriting an unchanged file would prevent an interrupted training from resuming.
        path = get_cache_path(directory, [case["label"]], new_ids, ".nii.gz")
        if not path.exists():
            labels = read_labels(case["label"])
            partial_path = directory / "partial.nii.gz"
            partial_path.unlink(missing_ok=True)
            write_labels(remap_labels(labels.array, new_ids), labels, partial_path)
            partial_path.replace(path)
        return case | {"label": str(path)}

    directory.mkdir(parents=True, exist_ok=True)
    return replace(
        dataset,
        training=list(map(convert_case, dataset.training)),
        validation=list(map(convert_case, dataset.validation)),
        names={label_id: name for name, label_id in ids_by_name.items()},
    )

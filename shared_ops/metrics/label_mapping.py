"""Map predicted label ids to ground truth label ids."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from shared_ops.utils.errors import UsageError

_IDS = r"\d{1,3}(?:\+\d{1,3})*"
_ENTRY = re.compile(rf"(?:([^:]+):)?({_IDS})=({_IDS})")
# A patient may lack a few organs; if more are absent, the ground truth omits them.
MAX_ABSENT = 3
_MAPPING_HINT = "specify the label mapping with --map PREDICTED=TRUE,..."


@dataclass(frozen=True)
class Structure:
    """A scored structure: the union of the `predicted` ids against that of the `truth` ids."""

    name: str
    predicted: tuple[int, ...]
    truth: tuple[int, ...]


def parse_mapping(text: str, names: Mapping[int, str]) -> list[Structure]:
    """Parse entries such as `6=1,kidneys:2+3=2`; raise `UsageError` for an invalid one.

    Args:
        names: the structure name of each predicted id; empty if unknown.
    """
    structures: list[Structure] = []
    for entry in filter(None, re.sub(r"\s*([:=+,])\s*", r"\1", text.strip()).split(",")):
        if not (match := _ENTRY.fullmatch(entry)):
            raise UsageError(f"--map: {entry!r} is not of the form [NAME:]PREDICTED=TRUE")
        predicted, truth = (tuple(map(int, ids.split("+"))) for ids in match.groups()[1:])
        if not all(0 < label < 256 for label in predicted + truth):
            raise UsageError(f"--map: in {entry!r}, ids must be from 1 to 255")
        if names and not set(predicted) <= set(names):
            raise UsageError(f"--map: in {entry!r}, the predicted ids must be among {list(names)}")
        name = match[1] or "+".join(names.get(label, str(label)) for label in predicted)
        if name in (structure.name for structure in structures):
            raise UsageError(f"--map: {name} is named twice; join ids with +, as in 2+3=1")
        structures.append(Structure(name, predicted, truth))
    if not structures:
        raise UsageError("--map is empty")
    return structures


def compute_confusion_matrix(predicted: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Count voxels by predicted and ground truth id (256, 256), except common background."""
    is_foreground = (predicted | truth) > 0
    pairs = predicted[is_foreground].astype(np.int32) * 256 + truth[is_foreground]
    return np.bincount(pairs, minlength=256 * 256).reshape(256, 256)


def match_identical_ids(counts: np.ndarray, names: Mapping[int, str]) -> list[Structure]:
    """Map each id to itself.

    Args:
        counts: the sum of `compute_confusion_matrix` over the cohort.
        names: the structure name of each predicted id; empty if unknown.

    Raises:
        UsageError: `counts` indicates that the two sides use different label sets.
    """
    predicted_counts = counts.sum(1)
    truth_counts = counts.sum(0)
    predicted_ids = set(np.flatnonzero(predicted_counts).tolist()) - {0}
    truth_ids = set(np.flatnonzero(truth_counts).tolist()) - {0}
    if names and (unknown := sorted(truth_ids - set(names))):
        raise UsageError(
            f"label sets differ: true ids {unknown} are never predicted; {_MAPPING_HINT}"
        )
    dice = 2 * counts / np.maximum(predicted_counts[:, None] + truth_counts, 1)
    unlabelled = predicted_ids - truth_ids
    unpredicted = truth_ids - predicted_ids
    is_unrelated = unlabelled and unpredicted and not dice.diagonal().any()
    if is_unrelated or (truth_ids and len(unlabelled) > MAX_ABSENT):
        raise UsageError(
            f"label sets differ: predicted {sorted(predicted_ids)}, true {sorted(truth_ids)}; "
            f"{_MAPPING_HINT}"
        )
    mismatches = []
    for label in sorted(truth_ids):
        best_match = int(dice[1:, label].argmax()) + 1
        same_id_dice = dice[label, label] + dice[best_match, best_match]
        if dice[best_match, label] > 0.5 and same_id_dice < 0.1:
            mismatches.append((label, best_match))
    # A single mismatch among many structures may be a model error, which must be scored.
    if len(mismatches) > 1 or (mismatches and len(truth_ids) <= 2):
        label, best_match = mismatches[0]
        raise UsageError(
            f"label sets differ: true id {label} overlaps predicted id {best_match}; "
            f"{_MAPPING_HINT}"
        )
    return [
        Structure(names.get(label, str(label)), (label,), (label,))
        for label in sorted(predicted_ids | truth_ids)
    ]

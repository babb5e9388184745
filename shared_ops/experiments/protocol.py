"""The interface between the experiment runner and each experiment."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from shared_ops.experiments.folds import Split
from shared_ops.experiments.report import PublishedResults
from shared_ops.experiments.stages import TrainingRuns
from shared_ops.experiments.statistics import Row
from shared_ops.images.regions import find_padded_box
from shared_ops.io.files import get_stem
from shared_ops.io.volume import Volume
from shared_ops.metrics.surface import compare_masks
from shared_ops.utils.types import Case


@dataclass(frozen=True)
class Model:
    """A trained method.

    Args:
        segment: takes a scan and the name of its domain, and returns the label map.
        bundles: the trained bundles that `segment` runs; part of the score cache's key.
    """

    segment: Callable[[Volume, str], np.ndarray]
    bundles: tuple[Path, ...]


@dataclass(frozen=True)
class Method:
    """A comparison method or an ablation.

    Args:
        labels: describes the labels and unlabelled scans that it trains on.
        train: takes `Fold.training`.
        ablates: the name of the method from which it differs in one component.
        fully_supervised_labels: replaces `labels` under full supervision.
    """

    title: str
    labels: str
    train: Callable[[Any], Model]
    ablates: str | None = None
    fully_supervised_labels: str | None = None


@dataclass(frozen=True)
class Example:
    """The case on which the report shows each method's mask."""

    scan: Volume
    ground_truth: np.ndarray
    domain: str
    window: Sequence[float] | None


class Fold(Protocol):
    """The training data and evaluation cohorts of one cross-validation fold."""

    @property
    def training(self) -> Any: ...

    @property
    def evaluation_cases(self) -> Mapping[str, Sequence[Case]]: ...

    def score_model(self, model: Model) -> Iterator[Row]: ...

    def get_notes(self) -> list[str]: ...

    def get_example(self) -> Example | None: ...


@dataclass(frozen=True)
class RunOptions:
    """The user's options that `Experiment.prepare_folds` needs."""

    stages: TrainingRuns
    methods: Sequence[str]
    external: Sequence[Path]
    full_supervision: bool


@dataclass(frozen=True)
class Experiment:
    """The definition of a paper's experiment.

    Args:
        methods: by name, in training order; those of the main comparison come first.
        proposed: the name of the method that the paper proposes.
        prepare_folds: validates all scans, and returns one or more (number, fold) per split.
        write_smoke_data: writes a generated dataset and an external cohort into a directory, and
            returns their paths.
        get_published_results: takes the names of the external cohorts.
    """

    title: str
    methods: Mapping[str, Method]
    proposed: str
    default_fold_count: int
    default_step_count: int
    prepare_folds: Callable[[Sequence[Split], RunOptions], list[tuple[int, Fold]]]
    write_smoke_data: Callable[[Path], tuple[Path, Path]]
    get_published_results: Callable[[Sequence[str]], PublishedResults]


def compute_overlap_rows(
    cohort: str,
    case: Case,
    scan: Volume,
    prediction: np.ndarray,
    ground_truth: np.ndarray,
    structures: Mapping[int, str],
) -> Iterator[Row]:
    """Yield Dice and mean surface distance (mm) of each of `structures` in either label map."""
    row_keys = {"cohort": cohort, "subject": case["subject"], "case": get_stem(Path(case["image"]))}
    box = find_padded_box(torch.from_numpy(prediction | ground_truth), (0, 0, 0))
    for label_id, name in structures.items():
        if scores := compare_masks(
            prediction[box] == label_id,
            ground_truth[box] == label_id,
            scan.grid.spacing.tolist(),
            0,
        ):
            yield row_keys | {"structure": name, "dice": scores["dice"], "msd_mm": scores["msd_mm"]}

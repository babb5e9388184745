"""Batches that hold unpaired patches of both phases."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.transforms import Transform
from torch import Tensor

from shared_ops.datasets.cache import CachedCaseDataset
from shared_ops.datasets.datalist import find_datalist, read_lists, resolve_entry_path
from shared_ops.datasets.loader import PatchLoader
from shared_ops.utils.errors import UsageError
from shared_ops.utils.types import Case, DataDict

NONCONTRAST_SECTION = "noncontrast"


def read_noncontrast_cases(dataset_dir: str, datalist: str | None, labelled: bool) -> list[Case]:
    """Return the cases of the datalist's `noncontrast` list, with labels only if `labelled`."""
    path = find_datalist(dataset_dir, datalist)
    keys = ("image", "label")[: 1 + labelled]
    entries = read_lists(path).get(NONCONTRAST_SECTION) if path else None
    if not entries or not all(
        isinstance(entry, dict) and set(keys) <= set(entry) for entry in entries
    ):
        raise UsageError(
            f'{path}: needs a "{NONCONTRAST_SECTION}" list whose entries have {" and ".join(keys)}'
        )
    return [
        {key: resolve_entry_path(Path(dataset_dir), entry[key]) for key in keys}
        for entry in entries
    ]


class Unlabelledd(Transform):
    """Add an all-background `truth` on the grid of `scan`."""

    def __call__(self, data: DataDict) -> DataDict:
        scan = data["scan"]
        return data | {"truth": replace(scan, array=np.zeros(scan.grid.shape, np.uint8))}


class TwoPhaseLoader(PatchLoader):
    """The first half of each batch is from `dataset`, and the second from `noncontrast`."""

    def __init__(
        self,
        dataset: CachedCaseDataset,
        noncontrast: CachedCaseDataset,
        batch_size: int,
        seed: int,
        **loader_options: Any,
    ) -> None:
        loader_options["batch_size"] = (batch_size + 1) // 2
        self.noncontrast_loader = PatchLoader(noncontrast, seed=seed + 1, **loader_options)
        super().__init__(dataset, seed=seed, **loader_options)

    def set_epoch(self, epoch: int) -> None:
        self.noncontrast_loader.set_epoch(epoch)
        super().set_epoch(epoch)

    def pack_cases(self) -> bool:
        """The baselines' steps have host-side state, which a CUDA graph would not update."""
        return False

    def sample_batch(self) -> dict[str, Tensor]:
        contrast_batch = super().sample_batch()
        noncontrast_batch = self.noncontrast_loader.sample_batch()
        return {
            key: torch.cat([contrast_batch[key], noncontrast_batch[key]]) for key in contrast_batch
        }

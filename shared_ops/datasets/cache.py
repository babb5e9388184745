"""Cache preprocessed training cases on disk and, up to a memory limit, on the device."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from shared_ops import ranks
from shared_ops.bundling.weights import save_atomically
from shared_ops.inputs.studies import is_paired
from shared_ops.io.cache_keys import get_cache_path
from shared_ops.utils.errors import UsageError
from shared_ops.utils.types import PHASES, Case, DataDict

_FILE_KEYS = ("image", "label", "aligned", *PHASES)


class CachedCaseDataset(Dataset[DataDict]):
    """Read, validate and preprocess each case once, before the first step.

    Cases beyond `device_gb` are memory-mapped on use, so a cohort may exceed both GPU
    and main memory.

    Args:
        transform: converts a datalist entry into tensors; see `ToTrainingCased`.
        settings: what `transform` depends on. Changing it, or a file, invalidates the cache.
        device_gb: memory for cases on the device; by default half of what a GPU has free.
        pair_share: among both labelled and paired cases, the fraction of patches from paired ones.
        partial_fraction: among both fully and partially labelled cases, the fraction of patches
            from partially labelled ones.

    Raises:
        UsageError: `data` is empty, or a fraction is outside (0, 1].
    """

    def __init__(
        self,
        data: Sequence[Case],
        transform: Callable[[DataDict], DataDict],
        settings: Any,
        cache_dir: str | Path,
        device: str | torch.device,
        device_gb: float | None = None,
        pair_share: float = 0.5,
        partial_fraction: float = 0.35,
    ) -> None:
        if not data:
            raise UsageError("there are no training cases")
        self.data = data
        self._files = ranks.distributed_map(
            lambda case: _prepare_case(case, transform, settings, Path(cache_dir)),
            data,
            "Preparing cases",
        )
        self.sampling_indices = _compute_sampling_indices(data, pair_share, partial_fraction)
        self.resident: dict[int, DataDict] = {}
        self.label_ids: set[int] = set()
        free_bytes = _get_cache_bytes(torch.device(device), device_gb)
        for index in range(len(data)):
            case = self[index]
            self.label_ids |= set(case.get("centres", ()))
            volumes = {k: v for k, v in case.items() if torch.is_tensor(v) and k != "spacing"}
            free_bytes -= sum(volume.nbytes for volume in volumes.values())
            if free_bytes >= 0:
                device_volumes = {
                    key: volume.to(device, copy=True) for key, volume in volumes.items()
                }
                self.resident[index] = case | device_volumes

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> DataDict:
        if index in self.resident:
            return self.resident[index]
        return torch.load(self._files[index], mmap=True, weights_only=True)


def _get_cache_bytes(device: torch.device, device_gb: float | None) -> float:
    if device_gb is not None:
        return device_gb * 1e9
    return torch.cuda.mem_get_info(device)[0] / 2 if device.type == "cuda" else 4e9


def _compute_sampling_indices(
    cases: Sequence[Case], pair_share: float, partial_fraction: float
) -> np.ndarray:
    """Return case indices, repeated by sampling weight. All domains have equal total weight."""
    if "domain" in cases[0]:
        domains = np.array([case["domain"] for case in cases])
        sizes = np.bincount(domains)
        return np.repeat(
            range(len(cases)), np.round(100 * sizes.max() / sizes[domains]).astype(int)
        )
    for name, fraction in (("pair_share", pair_share), ("partial_fraction", partial_fraction)):
        if not 0 < fraction <= 1:
            raise UsageError(f"{name} must be above 0 and at most 1, not {fraction}")
    if any(map(is_paired, cases)):
        return _mix_groups([is_paired(case) for case in cases], pair_share)
    return _mix_groups(["structures" in case for case in cases], partial_fraction)


def _mix_groups(is_member: Sequence[bool], member_fraction: float) -> np.ndarray:
    """Repeat the case indices so that members make up `member_fraction` of them."""
    members = [index for index, flag in enumerate(is_member) if flag]
    others = [index for index, flag in enumerate(is_member) if not flag]
    if not members or not others or member_fraction == 1:
        return np.array(members or others)
    percent = min(max(round(100 * member_fraction), 1), 99)
    return np.array(members * len(others) * percent + others * len(members) * (100 - percent))


def _prepare_case(
    case: Case, transform: Callable[[DataDict], DataDict], settings: Any, cache_directory: Path
) -> Path:
    files = [case[key] for key in case if key in _FILE_KEYS]
    metadata = {key: case[key] for key in case if key not in (*_FILE_KEYS, "name")}
    path = get_cache_path(cache_directory, files, [settings, metadata], ".pt")
    if not path.exists():
        save_atomically(transform(dict(case)), path)
    return path

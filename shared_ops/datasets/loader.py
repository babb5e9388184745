"""Batches of random patches, sampled on the training device."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from monai.transforms import Compose
from torch import Tensor

from shared_ops import ranks
from shared_ops.datasets.cache import CachedCaseDataset
from shared_ops.transforms.batch import BatchTransform
from shared_ops.transforms.packed_cases import PackedCases, PatchSampler


class PatchLoader:
    """Sample `steps` batches per epoch, each patch from a random case.

    It has no worker processes: the transforms run on the device, next to the network. Under
    torchrun the cases are resharded in each epoch, so that ranks have disjoint cases.

    Args:
        transform: maps a case to a patch. Its trailing `BatchTransform`s process whole batches.
        keys: the patch keys that form a batch. The network reads `image`; the loss gets the
            rest.
        batch_transform: applied last, to the batch with these `keys`.
    """

    def __init__(
        self,
        dataset: CachedCaseDataset,
        transform: Compose,
        batch_size: int,
        steps: int,
        seed: int,
        keys: Sequence[str] = ("image", "label"),
        batch_transform: Compose | None = None,
    ) -> None:
        self.dataset = dataset
        self.keys = keys
        self.batch_transform = batch_transform or Compose()
        self.batch_size = batch_size
        self.steps = steps
        self.seed = seed
        transforms: list[Any] = list(transform.transforms)
        trailing = takewhile(lambda step: isinstance(step, BatchTransform), reversed(transforms))
        self.augmentations: list[BatchTransform] = list(trailing)[::-1]
        self.patch_transform = Compose(transforms[: len(transforms) - len(self.augmentations)])
        self._packed: tuple[PatchSampler, PackedCases, Tensor] | None = None
        self.set_epoch(1)

    def pack_cases(self) -> bool:
        """Move sampling to the device, so that `sample_batch` does no work on the host.

        Returns False, and changes nothing, if the transforms do not support that, if the cases do
        not fit the device, or under torchrun.
        """
        sampler, *other_transforms = self.patch_transform.transforms or [None]
        if not isinstance(sampler, PatchSampler) or not sampler.supports_packing:
            return False
        fits_device = len(self.dataset.resident) == len(self.dataset)
        if (
            other_transforms
            or self.batch_transform.transforms
            or not fits_device
            or ranks.get_world_size() > 1
        ):
            return False
        self.dataset.resident.clear()
        cases = [self.dataset[index] for index in range(len(self.dataset))]
        case_indices = torch.from_numpy(self.sampling_indices).to(sampler.device)
        packed_cases = PackedCases(cases, sampler.volume_keys, sampler.device)
        self._packed = (sampler, packed_cases, case_indices)
        return True

    def set_epoch(self, epoch: int) -> None:
        """Seed all generators from `epoch`, so that a resumed run reproduces the same batches."""
        self._random = np.random.default_rng([self.seed, epoch])
        self.sampling_indices = self.dataset.sampling_indices
        if ranks.get_world_size() > 1:
            is_local = self._select_local_cases()
            self.sampling_indices = self.sampling_indices[is_local[self.sampling_indices]]
            self._random = self._random.spawn(ranks.get_world_size())[ranks.get_rank()]
        seed = int(self._random.integers(2**31))
        self.patch_transform.set_random_state(seed)
        self.batch_transform.set_random_state(seed + 1)
        torch.manual_seed(self._random.integers(2**31))

    def _select_local_cases(self) -> np.ndarray:
        """Return a mask of this rank's cases, stratified by weight to keep the sampling fractions.

        A stratum with fewer cases than ranks is used by all ranks, with different patches.
        """
        world_size = ranks.get_world_size()
        weights = np.bincount(self.dataset.sampling_indices)
        is_local = np.ones(len(weights), bool)
        for weight in np.unique(weights):
            if len(stratum := np.flatnonzero(weights == weight)) >= world_size:
                assigned_ranks = self._random.permutation(len(stratum)) % world_size
                is_local[stratum] = assigned_ranks == ranks.get_rank()
        return is_local

    def __len__(self) -> int:
        return self.steps

    def sample_batch(self) -> dict[str, Tensor]:
        """Sample and augment one batch, which has `keys`."""
        batch = self._sample_patches()
        for augmentation in self.augmentations:
            batch = augmentation.transform_batch(batch)
        batch = {key: batch[key] for key in self.keys}
        return self.batch_transform(batch) if self.batch_transform.transforms else batch

    def _sample_patches(self) -> dict[str, Tensor]:
        if self._packed:
            sampler, cases, case_indices = self._packed
            rows = torch.randint(len(case_indices), (self.batch_size,), device=sampler.device)
            return sampler.sample_batch(cases, case_indices[rows])
        indices = self._random.choice(self.sampling_indices, self.batch_size).tolist()
        patches = [self.patch_transform(self.dataset[index]) for index in indices]
        keys = [
            key for key, value in patches[0].items() if key in self.keys or torch.is_tensor(value)
        ]
        return {
            key: torch.stack([torch.as_tensor(patch[key]) for patch in patches]) for key in keys
        }

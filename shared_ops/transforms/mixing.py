"""Beta mixing across the two phases."""

from collections.abc import Mapping, Sequence

import torch
from monai.transforms import MapTransform, Randomizable

from shared_ops.bundling.overrides import parse_bool
from shared_ops.images.resample import to_device_tensor
from shared_ops.utils.errors import UsageError
from shared_ops.utils.types import DataDict


class RandBetaMixd(Randomizable, MapTransform):
    """Join both phases of a batch, and blend each sample with one from a shuffled copy.

    Sample i becomes `h[i] * x[i] + (1 - h[i]) * x[partners[i]]`, with h from Beta(alpha, beta).
    All keys and channels share h and partners, so image, prior and target remain consistent.

    Args:
        keys: for each key of the result, the keys of its contrast and its non-contrast half, which
            hold (B, C, ...). The result holds (2B, C, ...) and no other keys. By default, `image`
            from `contrast` and `noncontrast`.
        dominant: use max(h, 1 - h), so that each sample's original phase has the larger weight.
    """

    def __init__(
        self,
        keys: Mapping[str, Sequence[str]] | None = None,
        alpha: float = 0.5,
        beta: float = 0.5,
        dominant: bool | str = True,
    ) -> None:
        if min(alpha, beta) <= 0:
            raise UsageError(f"{alpha=} and {beta=} must both be positive")
        self.input_keys = keys or {"image": ("contrast", "noncontrast")}
        MapTransform.__init__(self, [key for pair in self.input_keys.values() for key in pair])
        self.alpha = alpha
        self.beta = beta
        self.dominant = parse_bool(dominant)

    def randomize(self, data: int) -> None:
        """Draw `h` and `partners` for `data` samples."""
        h = self.R.beta(self.alpha, self.beta, data)
        self.h = abs(h - 0.5) + 0.5 if self.dominant else h
        self.partners = self.R.permutation(data)

    def __call__(self, data: DataDict, randomize: bool = True) -> DataDict:
        joined = {
            key: torch.cat([data[phase_key] for phase_key in phase_keys])
            for key, phase_keys in self.input_keys.items()
        }
        first_batch = next(iter(joined.values()))
        if randomize:
            self.randomize(len(first_batch))
        h = to_device_tensor(self.h, first_batch.device).view(-1, *[1] * (first_batch.ndim - 1))
        partners = to_device_tensor(self.partners, first_batch.device, torch.int64)
        return {key: torch.lerp(x[partners].float(), x.float(), h) for key, x in joined.items()}

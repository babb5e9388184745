"""Translate crops into a domain."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from shared_ops.images.intensity import VolumeTransform
from shared_ops.inferers.prediction import Prediction, Predictor, ScanInferer
from shared_ops.inferers.slices import infer_by_slice
from shared_ops.utils.errors import UsageError


@dataclass
class TranslationInferer(ScanInferer):
    """`Prediction.values` is (K, X, Y, Z): the crops in 0..1, translated slice by slice.

    Args:
        slice_size: for a generator with a fixed input size.
        into: the target, one of `domains`; by default the first, which is the source domain.

    Raises:
        UsageError: `into` is not in `domains`.
    """

    scaling: VolumeTransform
    slice_size: Sequence[int] | None
    domains: Sequence[str]
    into: str | None = None

    def __post_init__(self) -> None:
        self.into = self.domains[0] if self.into is None else str(self.into)
        if self.into not in self.domains:
            known = ", ".join(self.domains)
            raise UsageError(
                f"the generator knows no domain {self.into}; set into to one of {known}"
            )

    def predict(self, image: Tensor, predictor: Predictor) -> Prediction:
        return Prediction(torch.stack([self._translate_slices(crop, predictor) for crop in image]))

    def translate_crop(self, crop: Tensor, network: nn.Module) -> Tensor:
        """Return the translation in 0..1 of one `crop` (X, Y, Z) in the scan's units."""
        return self._translate_slices(crop, Predictor(network))

    def _translate_slices(self, crop: Tensor, predictor: Predictor) -> Tensor:
        domain = torch.full(crop.shape[2:], self.domains.index(self.into), device=crop.device)
        translated = infer_by_slice(
            lambda slices: predictor(slices, domain), self.scaling(crop), self.slice_size
        )
        return translated[0].float().clamp_(0, 1)

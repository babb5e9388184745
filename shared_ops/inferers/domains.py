"""Classify the domain of crops."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shared_ops.images.intensity import VolumeTransform
from shared_ops.inferers.prediction import Prediction, Predictor, ScanInferer
from shared_ops.inferers.slices import to_slice_batch


@dataclass
class DomainInferer(ScanInferer):
    """`Prediction.values` is (K * Z, domains): the probabilities of each axial slice of each crop.

    Each slice is averaged with its mirror image, so the result is independent of a crop's side.

    Args:
        generator: translates each crop into a domain first.
    """

    scaling: VolumeTransform
    slice_size: Sequence[int]
    generator: VolumeTransform | None = None

    def predict(self, image: Tensor, predictor: Predictor) -> Prediction:
        return Prediction(torch.cat([self._classify_crop(crop, predictor) for crop in image]))

    def _classify_crop(self, crop: Tensor, predictor: Predictor) -> Tensor:
        image = self.scaling(self.generator(crop) if self.generator else crop)
        slices = to_slice_batch(image, self.slice_size)
        logits = predictor(torch.cat([slices, slices.flip(2)]))
        return logits.float().softmax(1).unflatten(0, (2, -1)).mean(0)

"""Controls for the hippocampus models: an image-independent mask, and histogram matching."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shared_ops.images.intensity import VolumeTransform
from shared_ops.inferers.prediction import Prediction, Predictor, ScanInferer
from shared_ops.inferers.scans import Step
from shared_ops.utils.types import DataDict

_MASK_SIZE = (36, 50, 36)
_QUANTILES = np.linspace(0, 1, 101)


class MeanMaskInferer(ScanInferer):
    """Returns the mean one-hot labels of the `reference` cases, resized to each crop."""

    def __init__(
        self, reference: Sequence[DataDict], preprocessing: Step, labels: Sequence[str]
    ) -> None:
        masks = (
            F.one_hot(preprocessing(case)["label"][:1].long(), len(labels) + 1)
            for case in reference
        )
        resized = (_resize_volumes(mask.movedim(-1, 1).float(), _MASK_SIZE) for mask in masks)
        self.mean = torch.cat(list(resized)).mean(0, keepdim=True)

    def predict(self, image: Tensor, predictor: Predictor) -> Prediction:
        mean = _resize_volumes(self.mean.to(image.device), image.shape[1:])
        return Prediction(mean[0].repeat(len(image), 1, 1, 1))


def _resize_volumes(volumes: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(volumes, tuple(size), mode="trilinear")


class HistogramMatching:
    """Replaces a generator: maps a crop to the mean histogram of the `reference` cases."""

    def __init__(
        self, reference: Sequence[DataDict], preprocessing: Step, scaling: VolumeTransform
    ) -> None:
        crops = (scaling(preprocessing(case)["image"][0]).cpu() for case in reference)
        self.reference_quantiles = np.mean([np.quantile(crop, _QUANTILES) for crop in crops], 0)

    def __call__(self, crop: Tensor) -> Tensor:
        values = crop.cpu().numpy()
        matched = np.interp(values, np.quantile(values, _QUANTILES), self.reference_quantiles)
        return torch.from_numpy(matched).to(crop)

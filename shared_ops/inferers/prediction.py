"""The interface of all inferers: a `Predictor` goes in, and a `Prediction` comes out."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from monai.inferers import Inferer
from torch import Tensor

from shared_ops.images.geometry import Box
from shared_ops.runtime.device import make_autocast_context
from shared_ops.transforms.metadata import strip_metadata


class InputRejectedError(ValueError):
    """A task's check found that the scan cannot be segmented. The caller adds the file's path."""


class MirroredInputError(InputRejectedError):
    """The anatomy is mirrored left to right against the scan's header."""


@dataclass(frozen=True)
class Predictor:
    """Calls `network` without gradients, under autocast for the device of the first argument."""

    network: Any

    @torch.no_grad()
    def __call__(self, batch: Tensor, *conditions: Tensor) -> Tensor:
        with make_autocast_context(batch.device):
            return self.network(batch, *conditions)


@dataclass(frozen=True)
class OrganMap:
    """One organ's probability within `box` of the working grid; outside `box`, it is 0."""

    box: Box
    values: Tensor

    def extract_box(self, box: Box) -> Tensor:
        """Return the probability within `box`, which may extend beyond `self.box`."""
        widths = [
            (source.start - target.start, target.stop - source.stop)
            for source, target in zip(self.box, box, strict=True)
        ]
        return F.pad(self.values, [width for pair in reversed(widths) for width in pair])


@dataclass(frozen=True)
class Prediction:
    """An inferer's result for one scan.

    Attributes:
        values: the input of the bundle's postprocessing; each inferer documents its shape.
        maps: probabilities by label id. Empty if the postprocessing derives them from `values`.
        quality: a soft Dice score in 0..1 for each label id of `maps`.
    """

    values: Tensor
    maps: dict[int, OrganMap] = field(default_factory=dict)
    quality: dict[int, float] = field(default_factory=dict)


class ScanInferer(Inferer):
    """Base class that derives MONAI's `inferer(inputs, network)` from `predict`."""

    @abstractmethod
    def predict(self, image: Tensor, predictor: Predictor) -> Prediction:
        """Return the prediction for `image` (K, X, Y, Z): K crops of a scan, in the scan's units.

        Raises:
            InputRejectedError: a check of the task failed.
        """

    def __call__(self, inputs: Tensor, network: Callable[..., Any]) -> Tensor:
        """Return the stacked `Prediction.values` of the batch `inputs` (B, K, X, Y, Z)."""
        predictor = Predictor(network)
        images = strip_metadata(inputs)
        return torch.stack([self.predict(image, predictor).values for image in images])

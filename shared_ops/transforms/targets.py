"""The student's targets. These transforms work on batches: (B, C, X, Y, Z)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from monai.networks import one_hot
from monai.transforms import Randomizable, Transform
from torch import Tensor, nn

from shared_ops.bundling.bundle import Bundle
from shared_ops.images.filters import scale_window
from shared_ops.runtime.device import make_autocast_context
from shared_ops.utils.errors import UsageError
from shared_ops.utils.types import DataDict


def sharpen_probability(probability: Tensor, temperature: float) -> Tensor:
    """Return p^(1/T) / (p^(1/T) + (1 - p)^(1/T)), computed on logits to avoid underflow."""
    return (probability.float().logit(1e-7) / temperature).sigmoid_()


@torch.no_grad()
def _predict_probability(refiner: nn.Module, image: Tensor, prior: Tensor) -> Tensor:
    with make_autocast_context(image.device):
        return refiner(torch.cat([image, prior], 1)).float().sigmoid_()


class TeacherMapd(Transform):
    """Add `teacher`: the frozen teacher's probability of the organ in the contrast patch.

    Its inputs are `unaugmented`, that patch in HU, and the prior in the second channel of
    `contrast`, both converted from `spacing` (mm) to the teacher's spacing. For a `labelled`
    patch, the target is the ground truth.
    """

    def __init__(self, teacher: Bundle, spacing: Sequence[float]) -> None:
        teacher.require_refiner()
        self.refiner = teacher.get("network").refiner
        self.window = teacher.get("window")
        self.zoom = np.divide(spacing, teacher.get("spacing"))

    def __call__(self, data: DataDict) -> DataDict:
        image = scale_window(data["unaugmented"], self.window)
        prior = data["contrast"][:, 1:]
        size = list(image.shape[2:])
        teacher_size = (self.zoom * size).round().astype(int).tolist()
        probability = _predict_probability(
            self.refiner, _resize_batch(image, teacher_size), _resize_batch(prior, teacher_size)
        )
        is_labelled = data["labelled"].view(-1, 1, 1, 1, 1)
        return data | {
            "teacher": torch.where(is_labelled, data["label"], _resize_batch(probability, size))
        }


def _resize_batch(batch: Tensor, size: list[int]) -> Tensor:
    return batch if list(batch.shape[2:]) == size else F.interpolate(batch, size, mode="trilinear")


class RandGuessd(Randomizable, Transform):
    """Add the pseudo-label `guess`: the student's sharpened mean prediction over augmentations.

    The key `noncontrast` holds the patches to augment. It is replaced with the last augmented
    batch, with the prior of `contrast` as its second channel.

    Args:
        augmentation: changes the intensities of a patch's `image`, and not its geometry.
        count, temperature: the paper's K (augmentations) and T (sharpening temperature).

    Raises:
        UsageError: `count` is not a positive integer, or `temperature` is not positive.
    """

    def __init__(
        self, student: nn.Module, augmentation: Any, count: int, temperature: float
    ) -> None:
        if not isinstance(count, int) or count < 1 or temperature <= 0:
            raise UsageError(
                "augmentations must be a positive integer and temperature positive, "
                f"but they are {count} and {temperature}"
            )
        self.student = student
        self.augmentation = augmentation
        self.count = count
        self.temperature = temperature

    def set_random_state(self, seed: int | None = None, state: Any = None) -> "RandGuessd":
        self.augmentation.set_random_state(seed, state)
        return self

    def __call__(self, data: DataDict) -> DataDict:
        patches = data["noncontrast"]
        prior = data["contrast"][:, 1:]
        views = [
            torch.stack([self.augmentation({"image": patch})["image"] for patch in patches])
            for _ in range(self.count)
        ]
        mean = torch.stack(
            [_predict_probability(self.student, view, prior) for view in views]
        ).mean(0)
        return data | {
            "noncontrast": torch.cat([views[-1], prior], 1),
            "guess": sharpen_probability(mean, self.temperature),
        }


class OneHotTeacherd(Transform):
    """Add `teacher` for the coarse network: `label` with a channel per class, background first."""

    def __init__(self, labels: Sequence[str]) -> None:
        self.class_count = len(labels) + 1

    def __call__(self, data: DataDict) -> DataDict:
        return data | {"teacher": one_hot(data["label"], self.class_count)}

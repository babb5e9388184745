"""Base classes of the augmentations, which process a whole batch on its device.

Their tensors have static shapes, their random numbers are drawn on the device, and they never
synchronise with the host. A training step that uses only these can be replayed as a CUDA graph.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from torch import Tensor

from shared_ops.transforms.base import RandImageLabelTransform

Batch = dict[str, Any]
# From images (B, K, X, Y, Z) and labels (B, 1, X, Y, Z) to new ones of the same shapes.
Augmentation = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def to_plain_tensor(values: Any) -> Tensor:
    """Convert an array or a `MetaTensor` to a tensor without metadata."""
    return values.as_tensor() if isinstance(values, MetaTensor) else torch.as_tensor(values)


def apply_with_probability(
    augmentation: Augmentation, probability: float, image: Tensor, label: Tensor
) -> tuple[Tensor, Tensor]:
    """Apply `augmentation` to each sample of a batch with `probability`.

    It runs on a fixed number of random rows, so its cost scales with `probability`.
    """
    if probability <= 0:
        return image, label
    if probability >= 1:
        return augmentation(image, label)
    expected_count = probability * len(image)
    rows = torch.rand(len(image), device=image.device).argsort()[: math.ceil(expected_count)]
    row_probability = expected_count / len(rows)
    is_selected = torch.rand(len(rows), 1, 1, 1, 1, device=image.device) < row_probability
    # Reading a CPU tensor does not synchronise.
    if image.is_cpu and not torch.compiler.is_compiling() and not is_selected.any():
        return image, label
    new_image, new_label = augmentation(image[rows], label[rows])
    return (
        image.index_copy(0, rows, torch.where(is_selected, new_image, image[rows])),
        label.index_copy(0, rows, torch.where(is_selected, new_label, label[rows])),
    )


class SeededTransform(RandImageLabelTransform):
    """A transform that draws from PyTorch's generator, but follows `set_random_state`."""

    def randomize(self, data: Any = None) -> None:
        """Draw the `seed` of the next call."""
        self.seed = int(self.R.randint(2**31))

    @contextmanager
    def seed_generator(self, device: torch.device, randomize: bool) -> Iterator[None]:
        """Seed the default generator of `device` with `seed`, and restore it afterwards."""
        if randomize:
            self.randomize()
        generator = torch.default_generator
        if device.type == "cuda":
            torch.cuda.init()
            index = torch.cuda.current_device() if device.index is None else device.index
            generator = torch.cuda.default_generators[index]
        state = generator.get_state()
        generator.manual_seed(self.seed)
        try:
            yield
        finally:
            generator.set_state(state)


class BatchTransform(SeededTransform):
    """An augmentation of images and their labels, in RAS axis order.

    The last three dimensions of each value are spatial, and each volume is one sample: values may
    be (X, Y, Z), (1, X, Y, Z) or (B, 1, X, Y, Z).

    Args:
        keys: the images. All get the same random parameters.
        label_key: the label ids, of the images' shape. If missing, all voxels are background.
        prob: the probability that a sample is augmented.
    """

    def __init__(self, keys: KeysCollection, label_key: str = "label", prob: float = 1.0) -> None:
        super().__init__(keys, label_key)
        self.prob = prob

    def augment(self, image: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        """Augment every sample of float32 `image` (B, K, X, Y, Z) and `label` (B, 1, X, Y, Z)."""
        raise NotImplementedError

    def transform_batch(self, batch: Batch) -> Batch:
        """Augment plain tensors, drawing from PyTorch's default generator."""
        shape = batch[self.image_keys[0]].shape
        images = [batch[key].reshape(-1, *shape[-3:]) for key in self.image_keys]
        image = torch.stack(images, 1).float()
        stored_label = batch.get(self.label_key)
        if stored_label is None:
            label = torch.zeros_like(image[:, :1])
        else:
            label = stored_label.reshape(image[:, :1].shape).float()
        image, label = apply_with_probability(self.augment, self.prob, image, label)
        result = dict(batch)
        for index, key in enumerate(self.image_keys):
            result[key] = image[:, index].reshape(shape)
        if stored_label is not None:
            result[self.label_key] = label.reshape(stored_label.shape).to(stored_label.dtype)
        return result

    def __call__(self, data: Mapping[Any, Any], randomize: bool = True) -> Batch:
        keys = self.find_volume_keys(data)
        batch = dict(data) | {key: to_plain_tensor(data[key]) for key in keys}
        with self.seed_generator(batch[keys[0]].device, randomize):
            batch = self.transform_batch(batch)
        for key in keys:
            if isinstance(data[key], MetaTensor):
                batch[key] = MetaTensor(batch[key]).copy_meta_from(data[key])
        return batch

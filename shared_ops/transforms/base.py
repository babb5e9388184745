"""The base class of the random transforms that change images together with their label."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform, Randomizable


def get_spacing(
    data: Mapping[str, Any], key: str, default: Sequence[float] = (1, 1, 1)
) -> np.ndarray:
    """Return the voxel size in mm: `data["spacing"]`, else that of a `MetaTensor` at `key`."""
    if "spacing" in data:
        return np.asarray(data["spacing"])
    return np.asarray(data[key].pixdim if isinstance(data[key], MetaTensor) else default)


class RandImageLabelTransform(Randomizable, MapTransform):
    """Applies the same random parameters to the images `keys` and the optional `label_key`."""

    def __init__(self, keys: KeysCollection, label_key: str) -> None:
        MapTransform.__init__(self, keys)
        self.image_keys = [str(key) for key in self.keys]
        self.label_key = label_key

    def find_volume_keys(self, data: Mapping[str, Any]) -> list[str]:
        """Return the image keys, followed by `label_key` if `data` has it."""
        return [*self.image_keys, *({self.label_key} & data.keys())]

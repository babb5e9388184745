"""Run an inferer on a loaded scan."""

import re
from collections.abc import Callable
from typing import cast

import numpy as np
from monai.inferers import Inferer
from torch import nn

from shared_ops.bundling.bundle import Bundle
from shared_ops.inferers.prediction import (
    InputRejectedError,
    MirroredInputError,
    Predictor,
    ScanInferer,
)
from shared_ops.io.volume import Volume
from shared_ops.transforms.crops import CropsToScand
from shared_ops.transforms.metadata import strip_metadata
from shared_ops.utils.errors import unwrap_user_errors
from shared_ops.utils.image_errors import ImageError
from shared_ops.utils.types import DataDict

Step = Callable[[DataDict], DataDict]
MIRRORED_FLAG = "situs inversus"
_OPPOSITE_SIDE = {"left": "right", "right": "left"}


def add_prediction(
    item: DataDict, inferer: Inferer, network: nn.Module, situs_inversus: bool = False
) -> DataDict:
    """Return the preprocessed `item` with `pred`, `maps` and `quality`; see `ScanItem`.

    Args:
        inferer: a `ScanInferer`.
        situs_inversus: segment mirrored anatomy, which is otherwise rejected.

    Raises:
        ImageError: a check of the task rejects the scan.
    """
    item = item | {"image": strip_metadata(item["image"]), "keep_class_indices": True}
    try:
        prediction = cast(ScanInferer, inferer).predict(item["image"], Predictor(network))
    except InputRejectedError as error:
        if situs_inversus and isinstance(error, MirroredInputError):
            return _predict_mirrored(item, inferer, network)
        raise ImageError(item["scan"].path, str(error)) from error
    maps = {
        label: (item["grid"].crop(organ.box), organ.values)
        for label, organ in prediction.maps.items()
    }
    return item | {"pred": prediction.values, "maps": maps, "quality": prediction.quality}


def _predict_mirrored(item: DataDict, inferer: Inferer, network: nn.Module) -> DataDict:
    """Segment the mirror image, then swap the label ids of left and right structures."""
    mirrored = {"image": item["image"].flip(1), "grid": item["grid"].flip_first_axis()}
    item = add_prediction(item | mirrored, inferer, network)
    names = ["", *item["labels"]]
    opposites = (re.sub("left|right", lambda side: _OPPOSITE_SIDE[side[0]], name) for name in names)
    new_ids = [
        names.index(name) if name in names else label for label, name in enumerate(opposites)
    ]
    item["pred"][0] = item["pred"].new_tensor(new_ids)[item["pred"][0].long()]
    for key in ("maps", "quality"):
        item[key] = {new_ids[label]: value for label, value in item[key].items()}
    return item | {"flags": [MIRRORED_FLAG]}


def label_scan(
    scan: Volume, preprocessing: Step, inferer: Inferer, network: nn.Module, postprocessing: Step
) -> np.ndarray:
    """Return the class indices on the grid of `scan`; raise ImageError if it is rejected."""
    # Compose wraps a transform's ImageError in a RuntimeError.
    with unwrap_user_errors():
        item = add_prediction(preprocessing({"scan": scan}), inferer, network)
        return postprocessing(item)["pred"][0].cpu().numpy()


def segment_scan(bundle: Bundle, scan: Volume) -> np.ndarray:
    """Run `label_scan` with the components of the `inference.json` of `bundle`."""
    config_ids = ("to_working_grid", "inferer", "network", "postprocessing")
    return label_scan(scan, *map(bundle.get, config_ids))


def segment_crops(bundle: Bundle, scan: Volume) -> np.ndarray:
    """Run `segment_scan` for a crop model, without its `min_ml` and `min_probability` limits."""
    preprocessing, inferer, network = map(bundle.get, ("to_working_grid", "inferer", "network"))
    return label_scan(scan, preprocessing, inferer, network, CropsToScand(bundle.get("labels")))


def segment_or_empty(segment: Callable[[Volume], np.ndarray], scan: Volume) -> np.ndarray:
    """Return `segment(scan)`, or an empty mask if it rejects the scan, which then scores 0."""
    try:
        with unwrap_user_errors():
            return segment(scan)
    except ImageError:
        return np.zeros(scan.grid.shape, np.uint8)

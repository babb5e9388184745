"""Training cases of hippocampus crops."""

from collections.abc import Sequence

import torch
from monai.transforms import Transform

from shared_ops.images.intensity import VolumeTransform
from shared_ops.images.resample import resample_volume
from shared_ops.transforms.patches import sample_organ_centres
from shared_ops.utils.image_errors import ImageError
from shared_ops.utils.types import DataDict


class ToCropCased(Transform):
    """Reduce the crops of `ToCropsd` to tensors: `image` (K, X, Y, Z) and, with `truth`, `label`.

    Args:
        scaling: scales each crop to 0..1.
        translations: each adds one version of each crop, before `scaling`; None is the identity.

    Raises:
        ImageError: the label file is empty, or covers a whole head.
    """

    def __init__(
        self,
        scaling: VolumeTransform,
        translations: Sequence[VolumeTransform | None] = (None,),
    ) -> None:
        self.scaling = scaling
        self.translations = translations

    def __call__(self, data: DataDict) -> DataDict:
        versions = [
            translate(crop) if translate else crop
            for crop in data["image"]
            for translate in self.translations
        ]
        case: DataDict = {"image": torch.stack(list(map(self.scaling, versions))).half().cpu()}
        case |= {key: torch.tensor(data[key]) for key in ("domain", "identity") if key in data}
        return case | self._build_label_fields(data, len(versions)) if "truth" in data else case

    def _build_label_fields(self, data: DataDict, version_count: int) -> DataDict:
        ground_truth = data["truth"]
        grid, *other_grids = data["grids"]
        if other_grids:
            raise ImageError(
                ground_truth.path, "labels a whole head, but training needs crops of one side"
            )
        label = resample_volume(
            torch.from_numpy(ground_truth.array), ground_truth.grid, grid, nearest=True
        )
        if not label.any():
            raise ImageError(ground_truth.path, "has no hippocampus voxels")
        return {
            "label": label.repeat(version_count, 1, 1, 1),
            "centres": sample_organ_centres(label),
        }

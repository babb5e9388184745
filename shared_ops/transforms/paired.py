"""Aligned patches from the contrast and the non-contrast scan of a study."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.transforms import Compose, Randomizable, Transform
from torch import Tensor

from shared_ops.images.geometry import reorient_to_ras, rescale_grid
from shared_ops.images.resample import resample_volume
from shared_ops.registration.aligned import AlignedStudy
from shared_ops.transforms.batch import Batch
from shared_ops.transforms.packed_cases import PackedCases
from shared_ops.transforms.patches import RandOrganPatchd, ToTrainingCased, sample_organ_centres
from shared_ops.transforms.scan import ReadScand, clip_to_window, resample_scan
from shared_ops.utils.types import DataDict

# Distinguishes voxels of low registration confidence from those without data, whose weight is 0.
_MIN_WEIGHT = 0.05


class ToPairedCased(Transform):
    """Convert a case of `PairRegistrar` into the input of `RandAlignedPatchd`.

    `noncontrast`, `contrast`, the teacher's `label` and `weight` lie on one grid with the axes of
    the non-contrast scan. The weight is the registration confidence, and 0 outside the overlap. A
    labelled case uses its scan for both phases, and has `labelled` set.

    Args:
        window, spacing: see `ToTrainingCased`.
        labels: names of the label ids, from 1. Higher ids of the teacher become background.
    """

    def __init__(
        self,
        reader: ReadScand,
        window: Sequence[float],
        spacing: Sequence[float],
        labels: Sequence[str],
        device: str | torch.device,
    ) -> None:
        self.reader = reader
        self.window = window
        self.spacing = spacing
        self.max_label_id = len(labels)
        self.device = device

    def __call__(self, data: DataDict) -> DataDict:
        if "aligned" not in data:
            case = ToTrainingCased(self.window, self.spacing)(self.reader(data))
            image = case.pop("image")
            return case | {"noncontrast": image, "contrast": image, "labelled": torch.tensor(True)}
        fixed, moving = (
            self.reader({"image": data[phase]})["scan"] for phase in ("noncontrast", "contrast")
        )
        study = AlignedStudy.load(data["aligned"])
        min_spacing = np.minimum(*(reorient_to_ras(scan.grid).spacing for scan in (fixed, moving)))
        registered_grid = fixed.grid.crop(fixed.grid.compute_bounding_box(study.region.corners))
        grid = rescale_grid(registered_grid, np.maximum(min_spacing, np.divide(self.spacing, 2)))
        label, inside = study.warp_labels(grid, self.device)
        label[label > self.max_label_id] = 0
        voxels = clip_to_window(moving, self.window, self.device)
        contrast, _ = study.deformation.to(self.device).warp_volume(voxels, moving.grid, grid)
        confidence = resample_volume(
            torch.from_numpy(study.confidence).to(self.device), study.region, grid
        )
        return {
            "noncontrast": resample_scan(fixed, grid, self.window, self.device).half().cpu(),
            "contrast": contrast.half().cpu().contiguous(),
            "label": label.cpu().contiguous(),
            "weight": (confidence.clamp(min=_MIN_WEIGHT) * inside).half().cpu().contiguous(),
            "spacing": torch.tensor(grid.spacing),
            "centres": sample_organ_centres(label.cpu()),
        }


class RandAlignedPatchd(RandOrganPatchd):
    """Sample the same organ-centred, rotated, scaled and deformed patch from registered volumes.

    The case holds (X, Y, Z) tensors on one grid, and that grid's `spacing` in mm: the images and
    maps named below, label ids as `label` and, optionally, a `weight` that is 0 where either scan
    has no data. No patch is centred on such a voxel, and all volumes are masked there.

    The result has each volume as (1, X, Y, Z), the mask `overlap`, the label id of its `organ`, and
    the case's flag `labelled`.

    Args:
        image_keys: the phases, also accepted as `keys`. Masked voxels are `padding`.
        map_keys: further maps to interpolate, such as a prior. Masked voxels are 0.
        sampling: the arguments of `RandOrganPatchd`.
    """

    # Only some cases have a `weight`.
    supports_packing = False

    def __init__(
        self,
        image_keys: Sequence[str] = ("contrast", "noncontrast"),
        map_keys: Sequence[str] = (),
        **sampling: Any,
    ) -> None:
        sampling.setdefault("keys", image_keys)
        super().__init__(**sampling)
        self.map_keys = map_keys
        self.volume_keys += [*map_keys, "weight"]

    def sample_batch(self, cases: PackedCases, case_indices: Tensor) -> Batch:
        organs, reader = self.draw_patches(cases, case_indices)
        has_weight = "weight" in cases.buffers
        weight = reader.read_nearest("weight") if has_weight else reader.is_inside.float()
        overlap = (weight > 0).float()
        batch = {key: reader.read_linear(key) * overlap for key in self.map_keys}
        for key in self.image_keys:
            batch[key] = reader.read_linear(key).masked_fill(weight == 0, self.padding)
        batch[self.label_key] = reader.read_nearest(self.label_key) * overlap
        return batch | {"weight": weight, "overlap": overlap, "organ": organs}

    def __call__(self, data: Mapping[Any, Any], randomize: bool = True) -> Batch:
        is_labelled = data.get("labelled", torch.tensor(False)).to(self.device, non_blocking=True)
        return super().__call__(data, randomize) | {"labelled": is_labelled}


class OnKeyd(Randomizable, Transform):
    """Pass `data[key]` to `transforms` as `image`, and store the output at `result` or `key`."""

    def __init__(self, key: str, transforms: Sequence[Any], result: str | None = None) -> None:
        self.key = key
        self.result = result or key
        self.transform = Compose(transforms)

    def set_random_state(self, seed: int | None = None, state: Any = None) -> "OnKeyd":
        self.transform.set_random_state(seed, state)
        return self

    def __call__(self, data: DataDict) -> DataDict:
        output: Any = self.transform(data | {"image": data[self.key]})
        image: Tensor = output.pop("image")
        return output | {self.result: image}

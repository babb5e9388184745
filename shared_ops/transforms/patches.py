"""Training patches around organs, cropped and deformed in one interpolation."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from monai.config import KeysCollection
from monai.transforms import Transform
from torch import Tensor

from shared_ops.images.geometry import Grid, make_working_grid, reorient_to_ras
from shared_ops.images.label_ids import IGNORED_ID
from shared_ops.images.regions import find_label_boxes
from shared_ops.images.resample import resample_volume
from shared_ops.transforms.base import get_spacing
from shared_ops.transforms.batch import Batch, to_plain_tensor
from shared_ops.transforms.batch_filters import make_index_grid
from shared_ops.transforms.packed_cases import CENTRE_COUNT, PackedCases, PatchReader, PatchSampler
from shared_ops.transforms.random_values import (
    count_control_points,
    draw_field,
    draw_flags,
    draw_uniform,
    make_vector,
    rotate_randomly,
)
from shared_ops.transforms.scan import normalize_by_percentiles, resample_scan
from shared_ops.utils.errors import UsageError
from shared_ops.utils.types import DataDict

_CONTROL_STEP_MM = 16
_BEND_STEP_MM = 50
_LOCAL_ZOOM_PROBABILITY = 0.35
_LOCAL_ZOOM_RADIUS_MM = (35, 90)


def sample_organ_centres(label: Tensor) -> dict[int, Tensor]:
    """Return, by label id, `CENTRE_COUNT` evenly sampled voxel indices inside that organ."""
    centres = {}
    for organ, box in find_label_boxes(label.to("cpu", torch.uint8)).items():
        voxels = (label[box] == organ).nonzero().cpu() + torch.tensor(
            [axis_slice.start for axis_slice in box]
        )
        centres[organ] = voxels[torch.linspace(0, len(voxels) - 1, CENTRE_COUNT).long()]
    return centres


class ToTrainingCased(Transform):
    """Convert the `scan` and `ground_truth` of `ReadScand` into the input of `RandOrganPatchd`.

    The case keeps up to twice the resolution of `spacing`, so that a rotated patch is as sharp
    as a scan at inference. The result holds tensors only: `image` (float16, clipped to
    `window`), `label`, `spacing`, and `centres`, which has voxel indices inside each organ.

    Args:
        relative: see `ToWorkingGridd`.
        centre_on_pseudo_labels: include pseudo-labelled structures in `centres`.

    Raises:
        UsageError: the case has a partial label that `CompleteLabelsd` has not completed.
    """

    def __init__(
        self,
        window: Sequence[float],
        spacing: Sequence[float],
        relative: bool = False,
        centre_on_pseudo_labels: bool = True,
    ) -> None:
        self.window = window
        self.spacing = spacing
        self.relative = relative
        self.centre_on_pseudo_labels = centre_on_pseudo_labels

    def __call__(self, data: DataDict) -> DataDict:
        if "structures" in data and "pseudo_labelled_ids" not in data:
            raise UsageError(
                f'{data["label"]}: is a partial label ("structures"), but this training has no '
                "CompleteLabelsd, and would learn the other structures as background"
            )
        scan = normalize_by_percentiles(data["scan"]) if self.relative else data["scan"]
        ground_truth = data["truth"]
        grid = self._make_case_grid(scan.grid)
        label = resample_volume(
            torch.from_numpy(ground_truth.array), scan.grid, grid, nearest=True
        ).contiguous()
        excluded_ids = [IGNORED_ID] if "structures" in data else []
        if not self.centre_on_pseudo_labels:
            excluded_ids += data.get("pseudo_labelled_ids", [])
        centres = sample_organ_centres(label)
        return {
            "image": resample_scan(scan, grid, self.window, "cpu").half(),
            "label": label,
            "spacing": torch.tensor(grid.spacing),
            "centres": {
                label_id: voxels
                for label_id, voxels in centres.items()
                if label_id not in excluded_ids
            },
        }

    def _make_case_grid(self, grid: Grid) -> Grid:
        return make_working_grid(
            grid, np.maximum(reorient_to_ras(grid).spacing, np.divide(self.spacing, 2))
        )


class RandOrganPatchd(PatchSampler):
    """Sample a rotated, scaled and elastically deformed patch around an organ. It never mirrors.

    A case has its volumes in RAS axis order, as (X, Y, Z) or (1, X, Y, Z). Its `spacing` in mm
    defaults to that of a `MetaTensor`. The result has each volume as a plain (1, X, Y, Z) tensor,
    and the label id of its `organ`.

    Args:
        size: of the patch, in voxels of `spacing` (mm).
        padding: the intensity outside the scan.
        anywhere: the probability of a patch at a uniformly random position. The others choose an
            organ, each equally often, and a voxel in it.
        jitter: the largest offset of that voxel from the centre, as a fraction of `size`.
        rotation_degrees, zoom: the largest rotation about each axis, and the largest scale factor.
        bend_mm: the largest standard deviation of the elastic deformation.
        local_zoom: the largest relative change of scale around that voxel, which enlarges or
            shrinks the organ against its neighbours. Must be below 1.
    """

    def __init__(
        self,
        size: Sequence[int] = (48, 48, 24),
        spacing: Sequence[float] = (1.5, 1.5, 3.0),
        padding: float = -115,
        device: str | torch.device = "cpu",
        anywhere: float = 0,
        jitter: float = 0.25,
        rotation_degrees: float = 20,
        zoom: float = 1.25,
        bend_mm: float = 4,
        local_zoom: float = 0,
        keys: KeysCollection = "image",
        label_key: str = "label",
    ) -> None:
        super().__init__(keys, label_key, device)
        self.size = tuple(size)
        self.spacing = tuple(spacing)
        self.padding = padding
        self.uniform_probability = anywhere
        self.jitter = jitter
        self.rotation_degrees = rotation_degrees
        self.zoom = zoom
        self.bend_mm = bend_mm
        self.local_zoom = local_zoom

    def prepare_case(self, data: Mapping[str, Any]) -> dict[str, Any]:
        label = data[self.label_key]
        case = dict(data)
        if "spacing" not in data:
            case["spacing"] = get_spacing(data, self.label_key, self.spacing)
        for key in data.keys() & self.volume_keys:
            if data[key].shape[-3:] != label.shape[-3:] or np.prod(data[key].shape[:-3]) > 1:
                raise ValueError(
                    f"{key} has shape {tuple(data[key].shape)}, but must be one channel of the "
                    f"label's shape {tuple(label.shape[-3:])}"
                )
            case[key] = to_plain_tensor(data[key]).reshape(label.shape[-3:])
        if "centres" not in case:
            has_data = case["weight"] > 0 if "weight" in case else 1
            case["centres"] = sample_organ_centres(case[self.label_key] * has_data)
        return case

    def sample_batch(self, cases: PackedCases, case_indices: Tensor) -> Batch:
        organs, reader = self.draw_patches(cases, case_indices)
        batch = {key: reader.read_linear(key, self.padding) for key in self.image_keys}
        return batch | {self.label_key: reader.read_nearest(self.label_key), "organ": organs}

    def draw_patches(self, cases: PackedCases, case_indices: Tensor) -> tuple[Tensor, PatchReader]:
        """Draw each patch's organ (0 for a uniformly random position) and geometry."""
        organs, centres = cases.draw_centres(case_indices)
        organs = organs * (draw_flags(centres, self.uniform_probability).flatten() == 0)
        uniform_centres = draw_uniform(centres, 0.1, 0.9, 3) * cases.get_shapes(case_indices)
        centres = torch.where(organs.view(-1, 1, 1, 1, 1) > 0, centres, uniform_centres)
        spacings = cases.spacings[case_indices].view(-1, 3, 1, 1, 1)
        points = centres + self._draw_offsets_mm(centres) / spacings
        indices = F.interpolate(points, self.size, mode="trilinear", align_corners=True)
        return organs, PatchReader(cases, case_indices, indices)

    def _draw_offsets_mm(self, like: Tensor) -> Tensor:
        """Draw the offsets from the organ's voxel of control points that span the patch."""
        point_counts = count_control_points(self.size, self.spacing, _CONTROL_STEP_MM)
        steps_mm = [
            (size - 1) * mm / (count - 1)
            for size, mm, count in zip(self.size, self.spacing, point_counts, strict=True)
        ]
        extent_mm = make_vector(like, self.size) * make_vector(like, self.spacing)
        anchor_mm = (0.5 + draw_uniform(like, -self.jitter, self.jitter, 3)) * extent_mm
        offsets = make_index_grid(like, point_counts) * make_vector(like, steps_mm) - anchor_mm

        radius = draw_uniform(like, *_LOCAL_ZOOM_RADIUS_MM)
        proximity = (-(offsets / radius).square().sum(1, keepdim=True)).exp()
        local_zoom = draw_uniform(like, -self.local_zoom, self.local_zoom)
        offsets = offsets * (1 + draw_flags(like, _LOCAL_ZOOM_PROBABILITY) * local_zoom * proximity)

        zoom = self.zoom ** (draw_uniform(like, -0.7, 0.7) + draw_uniform(like, -0.3, 0.3, 3))
        bend = draw_uniform(like, 0, self.bend_mm) * draw_field(offsets, steps_mm, _BEND_STEP_MM, 3)
        return rotate_randomly(offsets * zoom, [self.rotation_degrees] * 3) + bend

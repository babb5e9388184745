"""Training cases of different shapes in flat buffers, so that one gather samples a whole batch."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from monai.config import KeysCollection
from torch import Tensor

from shared_ops.images.resample import to_device_tensor
from shared_ops.transforms.batch import Batch, SeededTransform

CENTRE_COUNT = 1000


def _concatenate(volumes: Sequence[Tensor], device: torch.device) -> Tensor:
    if len(volumes) == 1:
        return volumes[0].to(device).flatten()
    sizes = [volume.numel() for volume in volumes]
    buffer = torch.empty(sum(sizes), dtype=volumes[0].dtype, device=device)
    # One at a time, since the volumes may be memory-mapped and exceed main memory together.
    for part, volume in zip(buffer.split(sizes), volumes, strict=True):
        part.copy_(volume.flatten())
    return buffer


class PackedCases:
    """The volumes `keys` of `cases` on `device`.

    A case's volumes share one shape: (X, Y, Z), or (K, X, Y, Z) for K variants. It has its
    `spacing` in mm (default 1) and `centres`, by label id `CENTRE_COUNT` voxel indices.
    """

    def __init__(
        self, cases: Sequence[Mapping[str, Any]], keys: Sequence[str], device: torch.device
    ) -> None:
        self.buffers = {key: _concatenate([case[key] for case in cases], device) for key in keys}
        shapes = [case[keys[0]].shape for case in cases]
        self.shapes = to_device_tensor([shape[-3:] for shape in shapes], device, torch.int64)
        self.variant_counts = to_device_tensor(
            [math.prod(shape[:-3]) for shape in shapes], device, torch.int64
        )
        sizes = self.shapes.prod(1) * self.variant_counts
        self.starts = sizes.cumsum(0) - sizes
        spacings = [list(map(float, case.get("spacing", (1, 1, 1)))) for case in cases]
        self.spacings = to_device_tensor(spacings, device)

        # One row per case and label id. The last row serves cases that have none.
        rows = [row for case in cases for row in case["centres"].items()]
        rows.append((0, torch.zeros(CENTRE_COUNT, 3)))
        self.max_label_id = max(label_id for label_id, _ in rows)
        self.row_label_ids = to_device_tensor(
            [label_id for label_id, _ in rows], device, torch.int64
        )
        self.row_centres = torch.stack([centres.float() for _, centres in rows]).to(device)
        self.row_counts = to_device_tensor(
            [len(case["centres"]) for case in cases], device, torch.int64
        )
        self.first_rows = self.row_counts.cumsum(0) - self.row_counts

    def get_shapes(self, case_indices: Tensor) -> Tensor:
        """Return the spatial shapes as (B, 3, 1, 1, 1)."""
        return self.shapes[case_indices].view(-1, 3, 1, 1, 1)

    def draw_centres(self, case_indices: Tensor) -> tuple[Tensor, Tensor]:
        """Draw a label id (B,) of each case, or 0 without one, and its voxel (B, 3, 1, 1, 1)."""
        row_counts = self.row_counts[case_indices]
        rows = self.first_rows[case_indices] + _draw_below(row_counts)
        columns = torch.randint_like(rows, CENTRE_COUNT)
        label_ids = self.row_label_ids[rows] * (row_counts > 0)
        return label_ids, self.row_centres[rows, columns].view(-1, 3, 1, 1, 1)

    def draw_starts(self, case_indices: Tensor) -> Tensor:
        """Draw a variant of each case, and return its buffer offset as (B, 1, 1, 1, 1)."""
        variants = _draw_below(self.variant_counts[case_indices])
        starts = self.starts[case_indices] + variants * self.shapes[case_indices].prod(1)
        return starts.view(-1, 1, 1, 1, 1)


def _draw_below(limits: Tensor) -> Tensor:
    return torch.randint_like(limits, 2**30) % limits.clamp(min=1)


class PatchReader:
    """Reads `cases` at the fractional voxel `indices` (B, 3, X, Y, Z) of `case_indices` (B,)."""

    def __init__(self, cases: PackedCases, case_indices: Tensor, indices: Tensor) -> None:
        self.buffers = cases.buffers
        shapes = cases.get_shapes(case_indices)
        self.is_inside = ((indices > -0.5) & (indices < shapes - 0.5)).all(1, keepdim=True)
        indices = indices.minimum(shapes - 1).clamp(min=0)
        corners = indices.long().minimum(shapes - 2).clamp(min=0)
        self.fractions = (indices - corners).split(1, 1)
        _, ny, nz = shapes.split(1, 1)
        strides = torch.cat([ny * nz, nz, torch.ones_like(nz)], 1) * (shapes > 1)
        self.strides = strides.split(1, 1)
        self.offsets = cases.draw_starts(case_indices) + (corners * strides).sum(1, keepdim=True)

    def read_nearest(self, key: str) -> Tensor:
        """Return float32 values (B, 1, X, Y, Z) of the nearest voxels; 0 outside the case."""
        offsets = self.offsets
        for fraction, stride in zip(self.fractions, self.strides, strict=True):
            offsets = offsets + (fraction > 0.5) * stride
        return self.buffers[key][offsets].float() * self.is_inside

    def read_linear(
        self, key: str, padding: float = 0, encode: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """Return interpolated float32 values, and `padding` outside the case.

        Args:
            encode: maps stored values (B, 1, X, Y, Z) to the channels that are interpolated.
        """

        def interpolate(offsets: Tensor, axis: int) -> Tensor:
            if axis == 3:
                values = self.buffers[key][offsets]
                return (encode(values) if encode else values).float()
            lower = interpolate(offsets, axis + 1)
            upper = interpolate(offsets + self.strides[axis], axis + 1)
            return torch.lerp(lower, upper, self.fractions[axis])

        return torch.where(self.is_inside, interpolate(self.offsets, 0), padding)


class PatchSampler(SeededTransform):
    """Samples patches of the images `keys` and of the label ids `label_key` on `device`.

    Called with one case, it returns one patch; `sample_batch` returns a batch.
    """

    supports_packing = True

    def __init__(self, keys: KeysCollection, label_key: str, device: str | torch.device) -> None:
        super().__init__(keys, label_key)
        self.volume_keys = [label_key, *self.image_keys]
        self.device = torch.device(device)

    def sample_batch(self, cases: PackedCases, case_indices: Tensor) -> Batch:
        """Sample one patch per index, drawing from PyTorch's default generator."""
        raise NotImplementedError

    def prepare_case(self, data: Mapping[str, Any]) -> dict[str, Any]:
        """Return `data` in the format that `PackedCases` requires."""
        return dict(data)

    def __call__(self, data: Mapping[Any, Any], randomize: bool = True) -> Batch:
        case = self.prepare_case(data)
        cases = PackedCases([case], [key for key in self.volume_keys if key in case], self.device)
        with self.seed_generator(self.device, randomize):
            batch = self.sample_batch(cases, torch.zeros(1, dtype=torch.int64, device=self.device))
        return {key: values[0] for key, values in batch.items()}

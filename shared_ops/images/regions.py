"""Find, expand and convert bounding boxes, which are tuples of slices in voxels."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shared_ops.images.filters import apply_maximum_filter
from shared_ops.images.geometry import Box


def find_bounding_box(mask: Tensor) -> Box | None:
    """Return the bounding box of the nonzero voxels of a 3D `mask`; None if there are none."""
    projection = mask.amax(0)
    concatenated = torch.cat([mask.amax((1, 2)), projection.amax(1), projection.amax(0)])
    profiles = [profile.numpy() for profile in concatenated.cpu().split(list(mask.shape))]
    return tuple(map(_find_nonzero_range, profiles)) if profiles[0].any() else None


def find_padded_box(mask: Tensor, margins: Sequence[int]) -> Box:
    """Return the bounding box of `mask` (its first voxel if empty), expanded by `margins`."""
    return expand_box(find_bounding_box(mask) or (slice(0, 1),) * 3, margins, mask.shape)


def find_body_box(image: Tensor, margins: Sequence[int]) -> Box:
    """Return the bounding box of the foreground of an `image` in 0..1, expanded by `margins`."""
    # Eroded, since the table is thin but would widen the box.
    return find_padded_box(~apply_maximum_filter(image < 0.1), margins)


def _find_nonzero_range(profile: np.ndarray) -> slice:
    indices = np.flatnonzero(profile)
    return slice(int(indices[0]), int(indices[-1]) + 1)


def find_label_boxes(labels: Tensor) -> dict[int, Box]:
    """Return the bounding box of each nonzero id in the uint8 label map `labels`."""
    outer = find_bounding_box(labels)
    if outer is None:
        return {}
    inner = labels[outer]
    voxels = inner.nonzero(as_tuple=True)
    ids = inner[voxels].long()
    # Indexed by label, axis and slice, so that only this small table is copied to the host.
    is_present = torch.zeros(256, 3, max(inner.shape), dtype=torch.bool, device=labels.device)
    for axis, positions in enumerate(voxels):
        is_present[ids, axis, positions] = True
    table = is_present.cpu().numpy()
    present_ids = np.flatnonzero(table[:, 0].any(1)).tolist()
    return {
        label: to_absolute_box(tuple(map(_find_nonzero_range, table[label])), outer)
        for label in present_ids
    }


def to_absolute_box(inner: Box, outer: Box) -> Box:
    """Convert `inner` from indices relative to `outer` to indices of the whole array."""
    return tuple(
        slice(side.start + origin.start, side.stop + origin.start)
        for side, origin in zip(inner, outer, strict=True)
    )


def expand_box(box: Box, margins: Sequence[int], shape: Sequence[int]) -> Box:
    """Return `box` with `margins` in voxels added on both sides, clipped to `shape`."""
    return tuple(
        slice(max(side.start - margin, 0), min(side.stop + margin, size))
        for side, margin, size in zip(box, margins, shape, strict=True)
    )


def to_relative_box(inner: Box, outer: Box) -> Box:
    """Convert `inner` from indices of the whole array to indices relative to `outer`."""
    return tuple(
        slice(side.start - origin.start, side.stop - origin.start)
        for side, origin in zip(inner, outer, strict=True)
    )


def find_touched_faces(box: Box, shape: Sequence[int]) -> list[tuple[bool, bool]]:
    """Return per axis whether `box` reaches the first and the last voxel of `shape`."""
    return [(side.start == 0, side.stop == size) for side, size in zip(box, shape, strict=True)]


def center_crop_or_pad(volume: Tensor, size: Sequence[int]) -> Tensor:
    """Crop or zero-pad the last axes of `volume` symmetrically to `size`.

    A second call with the original size restores the position of each voxel.
    """
    padding: list[int] = []
    for target_length, length in zip(reversed(size), reversed(volume.shape), strict=False):
        before = int((target_length - length) / 2)
        padding += [before, target_length - length - before]
    return F.pad(volume, padding)

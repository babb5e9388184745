"""Run a 2D network over the axial slices of a volume."""

from collections.abc import Callable, Sequence

from torch import Tensor

from shared_ops.images.regions import center_crop_or_pad


def to_slice_batch(volume: Tensor, size: Sequence[int] | None) -> Tensor:
    """Return `volume` (X, Y, Z) as a batch (Z, 1, X, Y), centre-cropped or padded to `size`."""
    slices = volume.permute(2, 0, 1)[:, None]
    return center_crop_or_pad(slices, size or slices.shape[2:])


def infer_by_slice(
    predictor: Callable[[Tensor], Tensor], volume: Tensor, size: Sequence[int] | None
) -> Tensor:
    """Return the outputs (C, X, Y, Z) of `predictor` for `volume`; 0 outside the central `size`."""
    outputs = predictor(to_slice_batch(volume, size))
    return center_crop_or_pad(outputs, volume.shape[:2]).permute(1, 2, 3, 0)

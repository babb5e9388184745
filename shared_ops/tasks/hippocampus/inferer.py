"""Segment crops that each contain one hippocampus."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from shared_ops.bundling.overrides import parse_bool
from shared_ops.images.geometry import Box
from shared_ops.images.intensity import VolumeTransform
from shared_ops.images.regions import expand_box, find_bounding_box
from shared_ops.inferers.components import keep_largest_components
from shared_ops.inferers.prediction import Prediction, Predictor, ScanInferer
from shared_ops.inferers.slices import infer_by_slice
from shared_ops.transforms.crops import compute_confidence
from shared_ops.transforms.metadata import strip_metadata

# In voxels. The margins of the training crops vary by about `_MARGIN_TOLERANCE`.
_MARGIN_TOLERANCE = 5
_SHIFTED_PASS_MARGIN = 3


@dataclass(frozen=True)
class CropPrediction:
    """The network's input `image`, which is `box` of a crop after `flips`, and its output.

    `parts` (C - 1, X, Y, Z) are the probabilities of the foreground classes.
    """

    flips: list[int]
    box: Box
    image: Tensor
    parts: Tensor

    def to_network_frame(self, crop: Tensor) -> Tensor:
        """Return `crop` flipped and cropped like the network's input."""
        return crop.flip(self.flips)[self.box]

    def to_crop_frame(self, crop: Tensor) -> Tensor:
        """Return `parts` on the voxels of `crop`."""
        parts = self.parts.new_zeros(len(self.parts), *crop.shape)
        parts[:, *self.box] = self.parts
        return parts.flip([axis + 1 for axis in self.flips])


class CropInferer(ScanInferer):
    """`Prediction.values` is (K * C, X, Y, Z): C class probabilities for each crop in turn.

    K is 1 for a crop and 2 for a head.

    Args:
        scaling: the intensity scaling of the network's training.
        generator: translates each crop into the network's domain first.
        slice_size: for a 2D network, the size of its axial slices.
        margin: in voxels. Keep only the largest connected component, and segment a much larger
            crop again with this margin around it, since the training crops are tight.
        min_confidence: a crop with a lower confidence is also segmented mirrored, and the more
            confident result is kept. The network is trained on left sides only.
        second_look: test-time shift: average with a second pass that starts at odd voxel indices.
            A network whose first stride is 2 makes different errors there.
    """

    def __init__(
        self,
        scaling: VolumeTransform,
        generator: VolumeTransform | None = None,
        slice_size: Sequence[int] | None = None,
        margin: int | None = None,
        min_confidence: float = 0,
        second_look: bool | str = False,
    ) -> None:
        self.scaling = scaling
        self.generator = generator
        self.slice_size = slice_size
        self.margin = margin
        self.min_confidence = min_confidence
        self.use_test_time_shift = parse_bool(second_look)

    def predict(self, image: Tensor, predictor: Predictor) -> Prediction:
        foreground = torch.stack(
            [self._segment_crop(crop, predictor).to_crop_frame(crop) for crop in image]
        )
        background = 1 - foreground.sum(1, keepdim=True)
        return Prediction(torch.cat([background, foreground], 1).flatten(0, 1))

    def predict_crop(self, crop: Tensor, network: nn.Module) -> CropPrediction:
        """Segment one `crop` (X, Y, Z) in the scan's units."""
        return self._segment_crop(strip_metadata(crop), Predictor(network))

    def _segment_crop(self, crop: Tensor, predictor: Predictor) -> CropPrediction:
        best = self._predict_flipped(crop, [], predictor)
        if compute_confidence(best.parts) < self.min_confidence:
            mirrored = self._predict_flipped(crop, [0], predictor)
            best = max(best, mirrored, key=lambda result: compute_confidence(result.parts))
        if self.use_test_time_shift and (mask_box := find_bounding_box(best.parts.sum(0) > 0.5)):
            padded_box = expand_box(mask_box, [_SHIFTED_PASS_MARGIN] * 3, best.image.shape)
            box = tuple(slice(max(side.start - 1, 0) | 1, side.stop) for side in padded_box)
            if best.image[box].numel():
                shifted = self._predict_probabilities(best.image[box], predictor)
                mean = (best.parts[:, *box] + shifted) / 2
                best.parts[:, *box] = self._keep_largest_component(mean)
        return best

    def _predict_flipped(
        self, crop: Tensor, flips: list[int], predictor: Predictor
    ) -> CropPrediction:
        def predict_box(box: Box) -> CropPrediction:
            region = crop.flip(flips)[box]
            image = self.scaling(self.generator(region) if self.generator else region)
            parts = self._keep_largest_component(self._predict_probabilities(image, predictor))
            return CropPrediction(flips, box, image, parts)

        result = predict_box((slice(None),) * 3)
        return predict_box(box) if (box := self._find_tighter_box(result.parts)) else result

    def _find_tighter_box(self, parts: Tensor) -> Box | None:
        shape = parts.shape[1:]
        if self.margin is None or not (mask_box := find_bounding_box(parts.sum(0) > 0.5)):
            return None
        tolerated_box = expand_box(mask_box, [self.margin + _MARGIN_TOLERANCE] * 3, shape)
        if tolerated_box == tuple(slice(0, size) for size in shape):
            return None
        return expand_box(mask_box, [self.margin] * 3, shape)

    def _predict_probabilities(self, image: Tensor, predictor: Predictor) -> Tensor:
        def predict_foreground(batch: Tensor) -> Tensor:
            return predictor(batch).float().contiguous().softmax(1)[:, 1:]

        if self.slice_size:
            return infer_by_slice(predict_foreground, image, self.slice_size)
        return predict_foreground(image[None, None])[0]

    def _keep_largest_component(self, parts: Tensor) -> Tensor:
        if self.margin is None:
            return parts
        mask = (parts.sum(0) > 0.5).to(torch.uint8)
        return parts * (mask == keep_largest_components(mask, (2, 2, 2)))

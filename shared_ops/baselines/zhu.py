"""Zhu et al. (2019): in each organ's box, the mean of networks that read windows of three sizes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from einops import rearrange
from monai.losses import DiceCELoss
from monai.transforms import Transform
from scipy import ndimage
from torch import Tensor, nn

from shared_ops.images.regions import center_crop_or_pad, expand_box
from shared_ops.inferers import CascadeInferer
from shared_ops.inferers.prediction import OrganMap, Predictor
from shared_ops.networks import ResidualUNet
from shared_ops.utils.types import DataDict

_VOLUMES = "b c (i x) (j y) (k z)"
_TILES = "(b i j k) c x y z"


class MultiScale(nn.Module):
    """Maps an image and an organ id (B, 2, X, Y, Z) to that organ's logit at each scale.

    Each network reads tiles of one size in `windows`, which must divide the input size. One output
    channel per organ replaces the paper's network per organ.
    """

    def __init__(
        self, labels: Sequence[str], windows: Sequence[Sequence[int]], **unet_options: Any
    ) -> None:
        super().__init__()
        self.windows = windows
        self.scales = nn.ModuleList(
            ResidualUNet(1, len(labels) + 1, **unet_options) for _ in windows
        )

    def forward(self, image_and_organ: Tensor) -> Tensor:
        outputs = []
        for network, window in zip(self.scales, self.windows, strict=True):
            counts = dict(zip("ijk", np.array(image_and_organ.shape[2:]) // window, strict=True))
            image, organ = rearrange(image_and_organ, f"{_VOLUMES} -> {_TILES}", **counts).chunk(
                2, 1
            )
            logits = network(image)
            organ_logits = logits.gather(1, organ.long()) - logits[:, :1]
            outputs.append(rearrange(organ_logits, f"{_TILES} -> {_VOLUMES}", **counts))
        return torch.cat(outputs, 1)


class OrganIdd(Transform):
    """Add the id of the patch's `organ` to `image`, and make `label` its mask, once per scale."""

    def __init__(self, windows: Sequence[Sequence[int]]) -> None:
        self.scale_count = len(windows)

    def __call__(self, data: DataDict) -> DataDict:
        image = data["image"]
        mask = (data["label"] == data["organ"]).float() * (data["organ"] > 0)
        organ = torch.ones_like(image) * data["organ"]
        return data | {
            "image": torch.cat([image, organ]),
            "label": mask.repeat(self.scale_count, 1, 1, 1),
        }


class ScaleLoss(DiceCELoss):
    """Treats each scale as a binary sample; `DiceCELoss` would treat channels as classes."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return super().forward(input.flatten(0, 1)[:, None], target.flatten(0, 1)[:, None])


def remove_small_components(probability: Tensor, min_fraction: float) -> Tensor:
    """Zero the connected components over 0.5 that are below `min_fraction` of the largest one."""
    components, _ = ndimage.label((probability > 0.5).cpu().numpy())
    sizes = np.bincount(components.ravel())
    is_outlier = sizes < min_fraction * sizes[1:].max(initial=0)
    is_outlier[0] = False
    return probability.masked_fill(
        torch.from_numpy(is_outlier[components]).to(probability.device), 0
    )


class ZhuInferer(CascadeInferer):
    """Uses only each organ's bounding box from the coarse network, padded by `margin_mm`.

    Args:
        outlier_share: `min_fraction` of `remove_small_components`.
    """

    def __init__(self, margin_mm: float, outlier_share: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.margins = [round(margin_mm / mm) for mm in self.spacing]
        self.outlier_share = outlier_share

    def refine_organ(
        self, label: int, scaled: Tensor, prior: OrganMap, predictor: Predictor
    ) -> OrganMap:
        box = expand_box(prior.box, self.margins, scaled.shape)
        shape = scaled[box].shape
        missing = -np.array(shape) % np.max(predictor.network.refiner.windows, 0)
        starts = [
            side.start - extra // 2 for side, extra in zip(box, missing.tolist(), strict=True)
        ]
        tiled = tuple(
            slice(a, a + n) for a, n in zip(starts, (missing + shape).tolist(), strict=True)
        )
        image = OrganMap(tuple(slice(0, size) for size in scaled.shape), scaled).extract_box(tiled)
        logits = predictor(torch.stack([image, torch.full_like(image, label)])[None])[0]
        mean = center_crop_or_pad(logits.float().sigmoid_().mean(0), shape)
        return OrganMap(box, remove_small_components(mean, self.outlier_share))

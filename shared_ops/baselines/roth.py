"""Roth et al. (2017): a U-Net within the body mask, then a second within the first one's mask."""

from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from monai.transforms import Transform
from torch import Tensor, nn

from shared_ops.bundling import Bundle
from shared_ops.images.filters import apply_maximum_filter
from shared_ops.runtime.device import make_autocast_context
from shared_ops.utils.types import DataDict

Network = Callable[[Tensor], Tensor]
_DILATION_COUNT = 3
# A fraction of the intensity window: above air and most fat, whose gaps the dilation closes.
_TISSUE_THRESHOLD = 0.1
_BACKGROUND_LOGIT = 1e3


def compute_candidate_region(image: Tensor, first_network: Network | None) -> Tensor:
    """Return the dilated mask of the organs that `first_network` predicts, or else of the body."""
    mask = image > _TISSUE_THRESHOLD
    if first_network:
        logits = mask_logits(first_network(image), compute_candidate_region(image, None))
        mask = logits[:, 1:].amax(1, keepdim=True) > logits[:, :1]
    for _ in range(_DILATION_COUNT):
        mask = apply_maximum_filter(mask)
    return mask


def mask_logits(logits: Tensor, region: Tensor) -> Tensor:
    """Set `logits` to background outside `region`, in place."""
    logits[:, :1].masked_fill_(~region, _BACKGROUND_LOGIT)
    return logits


class RothCascade(nn.Module):
    def __init__(self, first: nn.Module, second: nn.Module) -> None:
        super().__init__()
        self.first = first
        self.second = second

    def forward(self, image: Tensor) -> Tensor:
        return mask_logits(self.second(image), compute_candidate_region(image, self.first))


class Candidatesd(Transform):
    """Add the candidate `region` to a batch; `first` is the first stage's bundle, or None."""

    def __init__(self, first: str | Path | None, device: str | torch.device) -> None:
        self.first = Bundle(first, device=device).get("network") if first else None

    @torch.no_grad()
    def __call__(self, data: DataDict) -> DataDict:
        with make_autocast_context(data["image"].device):
            return data | {"region": compute_candidate_region(data["image"], self.first)}


class BalancedCELoss(nn.Module):
    """Cross-entropy within `region`; each class's weight is 1 minus its voxel fraction."""

    def forward(self, logits: Tensor, label: Tensor, region: Tensor) -> Tensor:
        classes = label[:, 0].long()
        inside = region[:, 0].to(logits.dtype)
        counts = classes.flatten().bincount(inside.flatten(), logits.shape[1]).to(logits.dtype)
        weights = (1 - counts / counts.sum().clamp(min=1))[classes] * inside
        entropy = F.cross_entropy(logits, classes, reduction="none")
        return (entropy * weights).sum() / weights.sum().clamp(min=1)

"""Dou et al. (2020): shared convolutions, batch norm per phase, and distillation between phases."""

from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shared_ops.losses import SparseDiceCELoss
from shared_ops.networks import ResidualUNet


class PerPhaseNorm(nn.Module):
    """One copy of `norm` per phase.

    In training, a batch's first half is contrast and its second non-contrast. In evaluation, the
    whole batch is of `phase`.
    """

    def __init__(self, norm: nn.Module, phase: str) -> None:
        super().__init__()
        self.norms = nn.ModuleDict({"contrast": norm, "noncontrast": deepcopy(norm)})
        self.phase = phase

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return self.norms[self.phase](x)
        halves = zip(self.norms.values(), x.chunk(2), strict=True)
        return torch.cat([norm(half) for norm, half in halves])


class DouUNet(ResidualUNet):
    """A `ResidualUNet` with `PerPhaseNorm`."""

    def __init__(self, phase: str = "noncontrast", **unet_options: Any) -> None:
        super().__init__(**unet_options)
        for parent in list(self.modules()):
            for name, child in parent.named_children():
                if isinstance(child, nn.BatchNorm3d):
                    setattr(parent, name, PerPhaseNorm(child, phase))


class DouLoss(nn.Module):
    """Dice and cross-entropy of each half of the batch, plus `weight` times a distillation term.

    The term is the symmetric KL divergence between the halves' mean logits per ground truth class,
    softened at `temperature`, over the classes that are present in both halves.
    """

    def __init__(self, weight: float, temperature: float) -> None:
        super().__init__()
        self.weight = weight
        self.temperature = temperature
        self.supervised = SparseDiceCELoss()

    def forward(self, logits: Tensor, label: Tensor) -> dict[str, Tensor]:
        halves = list(zip(logits.chunk(2), label.chunk(2), strict=True))
        supervised = torch.stack([self.supervised(*half) for half in halves]).sum()
        (log_p, in_contrast), (log_q, in_noncontrast) = (
            self._compute_confusion_distributions(*half) for half in halves
        )
        in_both = in_contrast & in_noncontrast
        divergences = ((log_p.exp() - log_q.exp()) * (log_p - log_q)).sum(1)
        distillation = (divergences * in_both).sum() / in_both.sum().clamp(min=1)
        return {"loss": supervised + self.weight * distillation, "distillation": distillation}

    def _compute_confusion_distributions(
        self, logits: Tensor, label: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return log-probabilities (true class, predicted class) and each class's presence."""
        class_count = logits.shape[1]
        one_hot = F.one_hot(label.flatten().long(), class_count).to(logits.dtype)
        counts = one_hot.sum(0)
        sums = one_hot.T @ logits.movedim(1, -1).reshape(-1, class_count)
        means = sums / counts.clamp(min=1)[:, None]
        return (means / self.temperature).log_softmax(1), counts > 0

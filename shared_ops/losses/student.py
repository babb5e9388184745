"""The students' losses, on batches of `RandBetaMixd`: the contrast half first.

Targets are soft, so Dice takes the intersection as min(p, y); the usual p·y is lowest for a hard
prediction. Each voxel counts by its `weight`, and terms are means, where the paper has sums.
"""

from typing import Any

import torch.nn.functional as F
from ignite.engine import Engine, Events
from monai.losses import DiceLoss
from torch import Tensor, nn


def _compute_weighted_mean(values: Tensor, weight: Tensor) -> Tensor:
    return (values * weight).sum() / weight.sum().clamp(min=1)


class ContrastMixLoss(nn.Module):
    """`dice_contrast + dice_noncontrast + λ (cross_entropy + λ_t squared_error)`, with each term.

    Both Dice terms and the cross-entropy, which is on the contrast half, follow the teacher's
    map. The squared error, on the non-contrast half, follows the sharpened pseudo-label `guess`.

    Args:
        unsupervised_weight, guess_weight: λ and λ_t.
        ramp: the fraction of a run over which λ_t rises from 0, if the loss is one of its
            handlers. An untrained student's pseudo-labels are noise.
    """

    def __init__(self, unsupervised_weight: float, guess_weight: float, ramp: float) -> None:
        super().__init__()
        self.unsupervised_weight = unsupervised_weight
        self.guess_weight = guess_weight
        self.ramp = ramp
        self.ramp_factor = 1.0
        self.dice = DiceLoss(soft_label=True, smooth_nr=1.0, smooth_dr=1.0)

    def attach(self, trainer: Engine) -> None:
        trainer.add_event_handler(Events.ITERATION_STARTED, self._update_ramp)

    def _update_ramp(self, trainer: Any) -> None:
        self.ramp_factor = min(trainer.progress / self.ramp, 1.0) if self.ramp else 1.0

    def forward(
        self, logits: Tensor, teacher: Tensor, guess: Tensor, weight: Tensor
    ) -> dict[str, Tensor]:
        half = len(logits) // 2
        contrast = slice(half)
        noncontrast = slice(half, None)
        probability = logits.sigmoid()
        predicted = probability * weight
        expected = teacher * weight
        entropy = F.binary_cross_entropy_with_logits(
            logits[contrast], teacher[contrast], reduction="none"
        )
        error = (probability[noncontrast] - guess[noncontrast]).square()
        terms = {
            "dice_contrast": self.dice(predicted[contrast], expected[contrast]),
            "dice_noncontrast": self.dice(predicted[noncontrast], expected[noncontrast]),
            "cross_entropy": _compute_weighted_mean(entropy, weight[contrast]),
            "squared_error": _compute_weighted_mean(error, weight[noncontrast]),
        }
        consistency = self.ramp_factor * self.guess_weight * terms["squared_error"]
        unsupervised = self.unsupervised_weight * (terms["cross_entropy"] + consistency)
        return {"loss": terms["dice_contrast"] + terms["dice_noncontrast"] + unsupervised} | terms


class SoftDiceCELoss(nn.Module):
    """Dice over the batch, without background, plus cross-entropy; for the coarse student."""

    def __init__(self) -> None:
        super().__init__()
        self.dice = DiceLoss(soft_label=True, batch=True)

    def forward(self, logits: Tensor, teacher: Tensor, weight: Tensor) -> dict[str, Tensor]:
        # A cascade may refine, and so teach, only the first of the coarse network's classes.
        log_probabilities = logits.contiguous().log_softmax(1)[:, : teacher.shape[1]]
        dice = self.dice(log_probabilities[:, 1:].exp() * weight, teacher[:, 1:] * weight)
        entropy = _compute_weighted_mean(
            -(log_probabilities * teacher).sum(1, keepdim=True), weight
        )
        return {"loss": dice + entropy, "dice": dice, "cross_entropy": entropy}

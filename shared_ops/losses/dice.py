"""Dice plus cross-entropy for many classes."""

from torch import Tensor, nn


class SparseDiceCELoss(nn.Module):
    """MONAI's `DiceCELoss(softmax, to_onehot_y, batch, include_background=False)`, but faster.

    It never builds the one-hot target, which on a CPU costs as much as a compact network.
    """

    def __init__(self, smooth: float = 1e-5) -> None:
        super().__init__()
        self.smooth = smooth

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        """`logits` is (B, C, ...), `target` (B, 1, ...) of class indices.

        Voxels whose index is C or more, such as `IGNORED_ID`, are excluded.
        """
        classes = target.flatten(2).long()
        is_valid = classes < logits.shape[1]
        weights = is_valid.float()
        classes = classes * is_valid
        log_probabilities = logits.float().flatten(2).contiguous().log_softmax(1)
        log_true = log_probabilities.gather(1, classes)
        predicted = (log_probabilities.exp() * weights).sum((0, 2))
        # One accumulator per row limits float32 rounding, and avoids contended atomic adds.
        rows = classes.view(-1, logits.shape[-1])
        zeros = predicted.new_zeros(len(rows), len(predicted))
        overlap = zeros.scatter_add(1, rows, (log_true.exp() * weights).view_as(rows)).sum(0)
        actual = zeros.scatter_add(1, rows, weights.view_as(rows)).sum(0)
        dice = (2 * overlap + self.smooth) / (predicted + actual + self.smooth)
        return 1 - dice[1:].mean() - (log_true * weights).sum() / weights.sum().clamp(min=1)

"""The self-supervised loss of body-part regression."""

import torch.nn.functional as F
from torch import Tensor, nn

from shared_ops.networks.body_part import MM_PER_UNIT


class SliceDistanceLoss(nn.Module):
    """Any two slices of a scan must differ in output as they do in height, sign included."""

    def forward(self, outputs: Tensor, heights_mm: Tensor) -> Tensor:
        """Both are (scans, slices); the origin of each scan's heights is arbitrary."""
        errors = outputs - heights_mm / MM_PER_UNIT
        differences = errors[:, None] - errors[:, :, None]
        return F.smooth_l1_loss(differences, differences.new_zeros(differences.shape), beta=0.3)

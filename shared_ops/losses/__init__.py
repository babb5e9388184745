"""Losses."""

from shared_ops.losses.dice import SparseDiceCELoss
from shared_ops.losses.gan import CddGanLoss
from shared_ops.losses.height import SliceDistanceLoss
from shared_ops.losses.student import ContrastMixLoss, SoftDiceCELoss

__all__ = [
    "CddGanLoss",
    "ContrastMixLoss",
    "SliceDistanceLoss",
    "SoftDiceCELoss",
    "SparseDiceCELoss",
]

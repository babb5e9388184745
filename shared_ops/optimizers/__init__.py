"""Optimisers and learning-rate schedules."""

from shared_ops.optimizers.muon import Muon
from shared_ops.optimizers.schedules import LinearDecay, StepDecay

__all__ = ["LinearDecay", "Muon", "StepDecay"]

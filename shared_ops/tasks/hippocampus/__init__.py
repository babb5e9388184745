"""Hippocampus MRI: the inferer, measurements and training components."""

from shared_ops.tasks.hippocampus.atrophy import RandAtrophyd
from shared_ops.tasks.hippocampus.brain_contrast import RandBrainContrastd
from shared_ops.tasks.hippocampus.inferer import CropInferer
from shared_ops.tasks.hippocampus.sides import SideComparison
from shared_ops.tasks.hippocampus.training_cases import ToCropCased
from shared_ops.tasks.hippocampus.validator import CropValidator

__all__ = [
    "CropInferer",
    "CropValidator",
    "RandAtrophyd",
    "RandBrainContrastd",
    "SideComparison",
    "ToCropCased",
]

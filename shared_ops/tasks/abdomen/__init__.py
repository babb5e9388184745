"""Abdominal organs: localisation, checks, measurements and training components."""

from shared_ops.tasks.abdomen.aorta import AortaMeasurement
from shared_ops.tasks.abdomen.assessment import OrganAssessment
from shared_ops.tasks.abdomen.body_part_validator import BodyPartValidator
from shared_ops.tasks.abdomen.cascade_checkpoint import CascadeCheckpointHandler
from shared_ops.tasks.abdomen.contrast_phase import AortaAttenuationEstimator
from shared_ops.tasks.abdomen.locator import WholeScanLocator, build_abdomen_locator
from shared_ops.tasks.abdomen.prediction_checks import OrganPresenceCheck, OrientationCheck
from shared_ops.tasks.abdomen.random_contrast import RandContrastd

__all__ = [
    "AortaAttenuationEstimator",
    "AortaMeasurement",
    "BodyPartValidator",
    "CascadeCheckpointHandler",
    "OrganAssessment",
    "OrganPresenceCheck",
    "OrientationCheck",
    "RandContrastd",
    "WholeScanLocator",
    "build_abdomen_locator",
]

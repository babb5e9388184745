"""Trainers and evaluators."""

from shared_ops.engines.domain_validator import DomainClassificationPrinter, DomainValidator
from shared_ops.engines.gan_trainer import GanTrainer
from shared_ops.engines.gan_validator import GanValidator
from shared_ops.engines.inference_engine import InferenceEngine
from shared_ops.engines.trainer import PatchTrainer
from shared_ops.engines.validator import Validator

__all__ = [
    "DomainClassificationPrinter",
    "DomainValidator",
    "GanTrainer",
    "GanValidator",
    "InferenceEngine",
    "PatchTrainer",
    "Validator",
]

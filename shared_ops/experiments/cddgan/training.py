"""Training of the networks of the CDD-GAN experiment."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shared_ops.bundling import Bundle
from shared_ops.bundling.shipped import CLASSIFIER, GENERATOR, HIPPOCAMPUS
from shared_ops.experiments.folds import select_keys
from shared_ops.experiments.protocol import Model
from shared_ops.experiments.stages import TrainingRuns
from shared_ops.training.runner import UNVALIDATED, make_epoch_settings
from shared_ops.utils.types import Case

BINARY_LABELS = {"labels": ["hippocampus"], "binary": True}
SITE_DOMAIN = "site"
_CLASSIFIER_STEPS = 600


@dataclass(frozen=True)
class MriModel(Model):
    """With `evaluate_classifier`, a domain classifier is scored on the output of `generator`.

    Without a generator, it is scored on the input.
    """

    generator: Path | None = None
    evaluate_classifier: bool = True


@dataclass(frozen=True)
class MriTraining:
    """Trains on the labelled `cases`.

    Args:
        validation_cases: only for logging; each stage keeps the weights of its last step.
        site_cases: unlabelled scans of another scanner, which replace the distorted copies of
            `cases`.
    """

    stages: TrainingRuns
    cases: list[Case]
    validation_cases: list[Case]
    site_cases: list[Case] = field(default_factory=list)

    def train_paper_unet(self, generator: Path | None = None) -> Path:
        title = "UNet_R" if generator else "UNet_P"
        return self._train_unet(title, ["plain"], {"generator_bundle": generator})

    def train_default_unet(self) -> Path:
        return self._train_unet("Default U-Net", [], BINARY_LABELS)

    def _train_unet(self, title: str, overlays: list[str], settings: dict[str, Any]) -> Path:
        lists = {"training": select_keys(self.cases, "image", "label"), "validation": []}
        return self.stages.train(title, HIPPOCAMPUS, overlays, settings | UNVALIDATED, lists)

    def train_generator(
        self, title: str, *overlays: str, labelled: bool = False, **settings: Any
    ) -> Path:
        keys = ("image", "subject", "label") if labelled else ("image", "subject")
        lists = {"training": select_keys(self.cases, *keys) + self.site_cases}
        lists["validation"] = select_keys(self.validation_cases, "image", "subject")
        return self.stages.train(title, GENERATOR, overlays, settings, lists)

    def evaluate_domain_classifier(
        self, generator: Path | None, test_cases: list[Case]
    ) -> dict[str, float]:
        """Train a domain classifier on the output of `generator`, and return its metrics."""
        settings: dict[str, Any] = make_epoch_settings(min(self.stages.steps, _CLASSIFIER_STEPS))
        if generator:
            settings |= {"generator_bundle": generator, "unet_bundle": self.train_paper_unet()}
        lists = {"training": select_keys(self.cases, "image", "subject"), "validation": test_cases}
        classifier = Bundle(self.stages.train("Classifier", CLASSIFIER, [], settings, lists))
        return classifier.metadata["provenance"]["classifier"]["scores"]

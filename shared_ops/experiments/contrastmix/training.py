"""Training of the networks that several methods of the ContrastMix experiment share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shared_ops.adaptation.pair_registration import PairRegistrar
from shared_ops.bundling.shipped import ABDOMEN, COARSE
from shared_ops.experiments.folds import select_keys
from shared_ops.experiments.stages import TrainingRuns
from shared_ops.inputs.studies import is_paired
from shared_ops.training.runner import UNVALIDATED
from shared_ops.transforms import ReadScand
from shared_ops.utils.types import PHASES, Case

Settings = dict[str, Any]
SIMULATED = "simulated"


@dataclass(frozen=True)
class CtTraining:
    """Trains on `cases`, each with a contrast `image`, its `label` and a `noncontrast` scan.

    Args:
        full_supervision: the supervised comparison methods also train on each `noncontrast_label`.
        registration_failures: filled with the cause of each failure, by contrast scan.
    """

    stages: TrainingRuns
    cases: list[Case]
    labels: list[str]
    full_supervision: bool = False
    registration_failures: dict[str, str] = field(default_factory=dict)

    @property
    def contrast_cases(self) -> list[Case]:
        return select_keys(self.cases, "image", "label")

    @property
    def noncontrast_cases(self) -> list[Case]:
        labelled = (case for case in self.cases if "noncontrast_label" in case)
        return [
            {"image": case["noncontrast"], "label": case["noncontrast_label"]} for case in labelled
        ]

    @property
    def supervised_cases(self) -> list[Case]:
        return self.contrast_cases + self.noncontrast_cases * self.full_supervision

    def train_coarse(
        self,
        title: str,
        overlays: Sequence[str],
        cases: list[Case],
        settings: Settings | None = None,
        section: str = "train",
        extra_lists: dict[str, list[Case]] | None = None,
    ) -> Path:
        # The body-part regressor exists only as shipped weights.
        overrides = {"coarse_inferer#locator": None, "labels": self.labels} | (settings or {})
        lists = (extra_lists or {}) | {"training": cases, "validation": []}
        return self.stages.train(title, COARSE, overlays, overrides | UNVALIDATED, lists, section)

    def train_refiner(
        self,
        title: str,
        overlays: Sequence[str],
        cases: list[Case],
        coarse: Path,
        settings: Settings | None = None,
        section: str = "train",
    ) -> Path:
        overrides = {"coarse_bundle": coarse, "labels": self.labels} | (settings or {})
        lists = {"training": cases, "validation": []}
        return self.stages.train(title, ABDOMEN, overlays, overrides | UNVALIDATED, lists, section)

    def train_unet(self) -> Path:
        return self.train_coarse("3D U-Net", ["plain", "unet3d"], self.supervised_cases)

    def train_unetr(self, cases: list[Case]) -> Path:
        return self.train_coarse("UNETR", ["plain"], cases)

    def train_paper_cascade(self, cases: list[Case]) -> Path:
        return self.train_refiner("Refiner", ["plain"], cases, self.train_unetr(cases))

    def train_default_coarse(self, **settings: Any) -> Path:
        return self.train_coarse("Default coarse network", [], self.contrast_cases, settings)

    def train_default_cascade(self, **settings: Any) -> Path:
        coarse = self.train_default_coarse(**settings)
        return self.train_refiner("Default refiner", [], self.contrast_cases, coarse, settings)

    def train_coarse_student(self, teacher: Path) -> Path:
        cases = self._register_studies(teacher)
        return self.train_coarse(
            "Coarse student", [], cases, self._get_teacher_settings(teacher), "student"
        )

    def train_student(self, teacher: Path, overlays: Sequence[str] = (), **settings: Any) -> Path:
        """Return a cascade of the coarse network of `teacher` and a student of its refiner."""
        overrides = self._get_teacher_settings(teacher) | settings
        return self.train_refiner(
            "Student", overlays, self._register_studies(teacher), teacher, overrides, "student"
        )

    def _get_teacher_settings(self, teacher: Path) -> Settings:
        return {
            "teacher_bundle": teacher,
            "aligned_dir": self._registration_directory,
            "pair_share": 1,
        }

    @property
    def _registration_directory(self) -> Path:
        return self.stages.work_directory / "aligned"

    def _register_studies(self, teacher: Path) -> list[Case]:
        """Return the registered pairs and the labelled cases. All students share the cache."""
        pairs = [
            {"noncontrast": case["noncontrast"], "contrast": case["image"], "name": case["image"]}
            for case in self.cases
            if case["image"] not in self.registration_failures
        ]
        model = self.stages.open_bundle(teacher)
        reader = ReadScand("CT", self.labels)
        registrar = PairRegistrar(
            model, self._registration_directory, self.stages.device, reader=reader
        )
        usable = filter(is_paired, registrar(pairs + self.contrast_cases))
        self.registration_failures.update(registrar.failures)
        return select_keys(usable, *PHASES) + self.contrast_cases

    def get_notes(self) -> list[str]:
        simulated_count = sum(SIMULATED in case for case in self.cases)
        failures = self.registration_failures.items()
        return [
            f"{simulated_count} of its {len(self.cases)} training pairs are simulated.",
            *(f"No student was trained on {name}: {cause}" for name, cause in failures),
        ]

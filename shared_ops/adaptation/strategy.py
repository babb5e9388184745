"""The interface between the adaptation runner and an adaptation method."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from shared_ops.adaptation.report import AdaptationReport
from shared_ops.bundling import Bundle
from shared_ops.handlers.mlflow_run import MlflowRun
from shared_ops.utils.types import Case


@dataclass(frozen=True)
class TargetData:
    """The unlabelled data of the target domain.

    Attributes:
        failures: the cause for each unusable input, by its name.
        replacements: the pseudonyms that `redact_strings` applies to the report.
    """

    cases: list[Case]
    failures: dict[str, str]
    replacements: dict[str, str]


class CaseSplit(NamedTuple):
    """Cases of disjoint subjects."""

    training: list[Case]
    held_out: list[Case]


class RunDescription(NamedTuple):
    """A run resumes while its `files` and `settings` are unchanged; MLflow logs `parameters`."""

    files: list[str]
    settings: list[Any]
    parameters: dict[str, Any]


@dataclass(frozen=True)
class AdaptationRun:
    """The data of one run, and the `directory` and MLflow run for its training stages."""

    data: TargetData
    split: CaseSplit
    directory: Path
    tracking_run: MlflowRun | None


class AdaptationStrategy(Protocol):
    """An adaptation method. `run_adaptation` calls the methods in the order of their definition.

    Its constructor validates the inputs, so that a usage error precedes the first write.
    A method that needs labelled source data also receives it there.
    """

    experiment_name: str
    initial_model: Bundle

    def prepare_data(self, work_directory: Path) -> TargetData:
        """Preprocess the inputs into a cache in `work_directory`. Runs on every rank."""

    def split_cases(self, data: TargetData) -> CaseSplit:
        """Select the cases for training and those for evaluation. Runs on every rank."""

    def describe_run(self, data: TargetData, split: CaseSplit) -> RunDescription:
        """Return everything that the training depends on."""

    def train_model(self, run: AdaptationRun) -> Bundle:
        """Train in `run.directory`, or resume from its checkpoints."""

    def compare_models(self, run: AdaptationRun, adapted_model: Bundle) -> AdaptationReport:
        """Evaluate both models and apply the acceptance criteria. The result is pseudonymised."""

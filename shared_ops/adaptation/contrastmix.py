"""ContrastMix: adapt a cascade to non-contrast CT from registered pairs of contrast phases."""

from collections.abc import Sequence
from pathlib import Path

from shared_ops import ranks
from shared_ops.adaptation.contrastmix_evaluation import compare_on_studies
from shared_ops.adaptation.pair_registration import PairRegistrar
from shared_ops.adaptation.patient_split import split_by_patient
from shared_ops.adaptation.report import AdaptationReport
from shared_ops.adaptation.strategy import AdaptationRun, CaseSplit, RunDescription, TargetData
from shared_ops.bundling import Bundle
from shared_ops.bundling.shipped import ABDOMEN, COARSE
from shared_ops.datasets.labelled_dataset import LabelledDataset
from shared_ops.inputs.studies import DiscoveredStudies, find_studies, report_failure
from shared_ops.inputs.study_redaction import find_study_replacements
from shared_ops.io.layout import check_writable
from shared_ops.tasks.abdomen import AortaAttenuationEstimator
from shared_ops.training.plans import build_plan_from_bundle
from shared_ops.training.runner import build_train_config, make_epoch_settings
from shared_ops.training.stages import run_training_plan
from shared_ops.utils.errors import UsageError
from shared_ops.utils.types import PHASES

_STEPS_PER_STUDY = 100
_MIN_STEPS = 300
_MAX_STEPS = 2000
_REGISTRATION_DIRECTORY = "aligned"


def discover_studies(
    inputs: Sequence[Path], model: Bundle, output_directory: Path
) -> DiscoveredStudies:
    """Find the studies in `inputs`, with `model` to classify the phases of DICOM series.

    Raises:
        UsageError: `model` is no CT cascade, or `output_directory` is not writable.
    """
    check_writable(output_directory)
    model.require_refiner()
    if (modality := model.get("modality")).upper() != "CT":
        raise UsageError(f"{model.root}: modality is {modality}, but phase pairs need a CT model")
    components = {name: model.get(name) for name in ("network", "weights", "labels", "device")}
    phase_estimator = AortaAttenuationEstimator(
        model.get("coarse_inferer"), output_dir=output_directory, **components
    )
    studies = find_studies(inputs, phase_estimator)
    if ranks.is_main_process():
        for name, cause in studies.failures.items():
            report_failure(name, cause)
    return studies


class ContrastMixStrategy:
    """An `AdaptationStrategy` that trains both stages as students of `initial_model`.

    See `adapt_abdomen` for the arguments and errors.
    """

    experiment_name = "adapt_abdomen"

    def __init__(
        self,
        initial_model: Bundle,
        inputs: Sequence[Path],
        output_directory: Path,
        steps: int | None,
        held_out_names: Sequence[str],
    ) -> None:
        self.initial_model = initial_model
        self.inputs = inputs
        self.steps = steps
        self.held_out_names = held_out_names
        self.studies = discover_studies(inputs, initial_model, output_directory)
        # Raises for an impossible split before the slow registration.
        split_by_patient(self.studies.cases, held_out_names)

    def prepare_data(self, work_directory: Path) -> TargetData:
        model = self.initial_model
        cache_directory = work_directory / _REGISTRATION_DIRECTORY
        registrar = PairRegistrar(model, cache_directory, model.get("device"))
        cases = registrar(self.studies.cases)
        replacements = ranks.run_on_main_process(
            lambda: find_study_replacements(self.inputs, self.studies)
        )
        return TargetData(cases, self.studies.failures | registrar.failures, replacements)

    def split_cases(self, data: TargetData) -> CaseSplit:
        usable_names = [name for name in self.held_out_names if name not in data.failures]
        return CaseSplit(*split_by_patient(data.cases, usable_names))

    def describe_run(self, data: TargetData, split: CaseSplit) -> RunDescription:
        model = self.initial_model
        steps = self._get_steps(split)
        configs = [build_train_config(root, {}) for root in (model.root, COARSE, ABDOMEN)]
        return RunDescription(
            # The scans rather than their registrations, which a code change invalidates.
            [case[phase] for case in split.training for phase in PHASES],
            [steps, configs, model.hash_stages(), model.config],
            {"steps": steps, "training": len(split.training), "left_out": len(split.held_out)},
        )

    def train_model(self, run: AdaptationRun) -> Bundle:
        model = self.initial_model
        settings = make_epoch_settings(self._get_steps(run.split)) | {
            "teacher_bundle": model.root,
            "aligned_dir": run.directory.parent / _REGISTRATION_DIRECTORY,
            "device": model.get("device"),
        }
        dataset = LabelledDataset(run.split.training, [], model.names, model.get("modality"))
        plan = build_plan_from_bundle(model)
        return run_training_plan(
            plan, settings, dataset, None, run.directory, run.tracking_run, "student"
        )

    def compare_models(self, run: AdaptationRun, adapted_model: Bundle) -> AdaptationReport:
        return compare_on_studies(run, self.initial_model, adapted_model)

    def _get_steps(self, split: CaseSplit) -> int:
        default_steps = min(max(_STEPS_PER_STUDY * len(split.training), _MIN_STEPS), _MAX_STEPS)
        return self.steps or default_steps

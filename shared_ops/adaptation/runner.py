"""Run an adaptation: prepare, split, train, compare, accept or reject, report."""

from dataclasses import dataclass
from pathlib import Path

from shared_ops import ranks
from shared_ops.adaptation.acceptance import AcceptanceResult
from shared_ops.adaptation.report import write_adaptation_report
from shared_ops.adaptation.strategy import AdaptationRun, AdaptationStrategy, CaseSplit, TargetData
from shared_ops.bundling import Bundle
from shared_ops.bundling.export import rewrite_bundle
from shared_ops.io import layout
from shared_ops.io.cache_keys import choose_training_directory, mark_training_completed
from shared_ops.io.pseudonyms import redact_strings
from shared_ops.runtime.device import choose_device
from shared_ops.training.runner import start_tracking_run
from shared_ops.utils.errors import UsageError
from shared_ops.visualization.page import PAGE_FILE

_BUNDLE_DIRECTORY = "bundle"


@dataclass(frozen=True)
class AdaptationResult:
    """The output `bundle`, the HTML report `page`, and the cause for each unusable input."""

    bundle: Path
    page: Path
    verdict: AcceptanceResult
    failures: dict[str, str]


def open_initial_model(bundle: str | Path, device: str, steps: int | None) -> Bundle:
    """Open the `bundle` to train from; raise `UsageError` if an argument is invalid."""
    torch_device = choose_device(device)
    if steps is not None and steps < 1:
        raise UsageError(f"steps must be 1 or more, not {steps}")
    return Bundle(Path(bundle).resolve(), device=torch_device)


def run_adaptation(
    strategy: AdaptationStrategy, output_directory: Path, track: bool
) -> AdaptationResult:
    """Run or resume `strategy`, and write a report and a bundle with the accepted weights.

    Under torchrun, all ranks prepare the data and the main process does the rest.

    Args:
        output_directory: an absolute path.
        track: record the run in MLflow.

    Raises:
        UsageError: the run would overwrite other files, or too few inputs are usable.
    """
    root = strategy.initial_model.root
    bundle_path = output_directory / _BUNDLE_DIRECTORY
    if root.is_relative_to(bundle_path) or output_directory.is_relative_to(root):
        raise UsageError(
            f"{output_directory}: would write into the starting bundle {root}; "
            "choose another output directory"
        )
    outputs = (_BUNDLE_DIRECTORY, PAGE_FILE)
    work_directory = ranks.run_on_main_process(
        lambda: layout.claim_work_directory(output_directory, "adapt", outputs)
    )
    data = strategy.prepare_data(work_directory)
    split = strategy.split_cases(data)
    verdict = ranks.run_on_main_process(
        lambda: _train_and_report(strategy, data, split, output_directory, track)
    )
    return AdaptationResult(bundle_path, output_directory / PAGE_FILE, verdict, data.failures)


def _train_and_report(
    strategy: AdaptationStrategy,
    data: TargetData,
    split: CaseSplit,
    output_directory: Path,
    track: bool,
) -> AcceptanceResult:
    initial_model = strategy.initial_model
    work_directory = output_directory / layout.WORK_DIRECTORY
    bundle_path = output_directory / _BUNDLE_DIRECTORY
    files, settings, parameters = strategy.describe_run(data, split)
    run_directory = choose_training_directory(work_directory, files, settings)
    parameters = {"bundle": initial_model.root} | parameters
    with start_tracking_run(
        strategy.experiment_name, work_directory, run_directory, parameters, track
    ) as tracking_run:
        run = AdaptationRun(data, split, run_directory, tracking_run)
        adapted_model = strategy.train_model(run)
        mark_training_completed(run_directory)
        report = strategy.compare_models(run, adapted_model)
        selected_model = adapted_model if report.acceptance.is_accepted else initial_model
        rewrite_bundle(
            selected_model, bundle_path, metadata_fields=initial_model.inherited_metadata
        )
        if tracking_run:
            images = [section.image for section in report.sections if section.image]
            tracking_run.log_results(report.acceptance.metrics, images, bundle_path)
    failures = redact_strings(data.failures, data.replacements)
    with layout.atomic_directory(output_directory, output_directory) as staging_directory:
        write_adaptation_report(staging_directory, report, failures)
    return report.acceptance

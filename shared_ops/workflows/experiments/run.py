"""Train and score an experiment's methods, fold by fold."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from shared_ops import __version__
from shared_ops.bundling.shipped import ALL
from shared_ops.experiments.cddgan.methods import CDDGAN
from shared_ops.experiments.contrastmix.methods import CONTRASTMIX
from shared_ops.experiments.folds import Datalist, Split, list_case_files, split_into_folds
from shared_ops.experiments.protocol import Experiment, Fold, Method, Model, RunOptions
from shared_ops.experiments.report import (
    FILES,
    SUMMARY_FILE,
    TESTS_FILE,
    Comparison,
    write_comparison,
)
from shared_ops.experiments.stages import TrainingRuns, has_converged
from shared_ops.experiments.statistics import MethodInfo, Row, run_paired_tests, summarise_scores
from shared_ops.io import layout
from shared_ops.io.cache_keys import get_cache_path
from shared_ops.io.code_hash import hash_all_code
from shared_ops.runtime.device import choose_device
from shared_ops.training.runner import build_train_config, start_tracking_run
from shared_ops.utils.errors import UsageError, unwrap_user_errors
from shared_ops.utils.files import read_json
from shared_ops.visualization.page import PAGE_FILE
from shared_ops.visualization.preview import draw_methods

EXPERIMENTS = {"contrastmix": CONTRASTMIX, "cddgan": CDDGAN}
EXPERIMENT_FORMAT = 1
_DEFAULT_METHOD = "default"
_SMOKE_STEPS = 2
_RESERVED_COHORT_NAMES = re.compile(
    r"test|unlabelled pairs|(simulated )?(non-)?contrast|(validation )?H_[OCE].*"
)


@dataclass(frozen=True)
class ExperimentResult:
    """The path of the HTML report, and the results that it shows."""

    page: Path
    comparison: Comparison


def experiment(
    name: str,
    output_dir: str | Path,
    data: str | Path | None = None,
    external: Sequence[str | Path] = (),
    methods: Sequence[str] = (),
    folds: int | None = None,
    only_folds: Sequence[int] = (),
    steps: int | None = None,
    full_supervision: bool = False,
    smoke: bool = False,
    device: str = "auto",
    track: bool = True,
) -> ExperimentResult:
    """Run the experiment `name` of `EXPERIMENTS`. Completed trainings and scores are reused.

    Args:
        data: a directory with a datalist of labelled scans.
        external: directories of additional evaluation cohorts.
        methods: names of methods or ablations, or "methods" or "ablations"; by default all.
        folds: the number of cross-validation folds; 1 keeps the datalist's split.
        only_folds: the folds to run, numbered from 1; by default all.
        steps: the number of training steps of each network.
        full_supervision: the supervised CT methods also train on non-contrast labels.
        smoke: run two steps on generated data instead of `data` and `external`.
        track: record the training in MLflow.

    Raises:
        UsageError: an option, the data or `output_dir` is invalid.
    """
    if name not in EXPERIMENTS:
        raise UsageError(f"the experiment must be {' or '.join(EXPERIMENTS)}, not {name}")
    definition = EXPERIMENTS[name]
    output_directory = Path(output_dir).resolve()
    method_names = _select_methods(definition, methods)
    torch_device = choose_device(device)
    if smoke == bool(data) or (smoke and external):
        raise UsageError("pass either --data, or --smoke without --data and --external")
    folds = (1 if smoke else definition.default_fold_count) if folds is None else folds
    steps = (_SMOKE_STEPS if smoke else definition.default_step_count) if steps is None else steps
    if min(folds, steps) < 1 or not set(only_folds) <= set(range(1, folds + 1)):
        raise UsageError(
            f"--folds ({folds}) and --steps ({steps}) must be at least 1, "
            f"and each --fold from 1 to {folds}"
        )
    with unwrap_user_errors():
        datalist = Datalist(Path(data).resolve()) if data else None
        work_directory = layout.claim_work_directory(output_directory, f"experiment {name}", FILES)
        if not datalist:
            data, *external = definition.write_smoke_data(work_directory / "generated")
            datalist = Datalist(Path(data))
        splits = split_into_folds(datalist, folds)
        splits = [split for split in splits if not only_folds or split.number in only_folds]
        stages = TrainingRuns(work_directory, steps, torch_device)
        cohorts = _require_unique_names([Path(directory).resolve() for directory in external])
        options = RunOptions(stages, method_names, cohorts, full_supervision)
        prepared_folds = definition.prepare_folds(splits, options)
        settings = {"experiment": name, "steps": steps, "folds": folds, "smoke": smoke}
        settings |= {"full_supervision": full_supervision, "device": str(torch_device)}
        cache_key = [settings, options.methods, only_folds]
        run_directory = get_cache_path(work_directory / "runs", [datalist.path], cache_key, "")
        with start_tracking_run(
            f"experiment_{name}", work_directory, run_directory, settings, track
        ) as stages.mlflow_run:
            comparison = _compare_methods(definition, prepared_folds, options)
            comparison = replace(comparison, notes=_collect_notes(splits, prepared_folds, settings))
            published = definition.get_published_results([cohort.name for cohort in cohorts])
            with layout.atomic_directory(output_directory, output_directory) as staging_directory:
                write_comparison(staging_directory, comparison, published)
                layout.write_report(staging_directory, _build_report(settings, splits, comparison))
            if stages.mlflow_run:
                stages.mlflow_run.log_metrics(comparison.get_metrics())
                tables = [output_directory / SUMMARY_FILE, output_directory / TESTS_FILE]
                stages.mlflow_run.log_artifacts(tables)
    return ExperimentResult(output_directory / PAGE_FILE, comparison)


def _select_methods(definition: Experiment, requested: Sequence[str]) -> list[str]:
    def get_group(method: Method) -> str:
        return "ablations" if method.ablates else "methods"

    methods = definition.methods
    if unknown := sorted(set(requested) - {*methods, *map(get_group, methods.values())}):
        raise UsageError(f"unknown method {', '.join(unknown)}; --list shows the valid names")
    selectors = set(requested or methods)
    names = {name for name, method in methods.items() if {name, get_group(method)} & selectors}
    # An ablation is tested against the method that it ablates.
    names |= {methods[name].ablates or name for name in names}
    return [name for name in methods if name in names]


def _require_unique_names(cohorts: list[Path]) -> list[Path]:
    """Each cohort is reported under the name of its directory."""
    names = [directory.name for directory in cohorts]
    for directory in cohorts:
        if names.count(directory.name) > 1 or _RESERVED_COHORT_NAMES.fullmatch(directory.name):
            raise UsageError(
                f"{directory}: another cohort is named {directory.name}; rename the directory"
            )
    return cohorts


def _compare_methods(
    definition: Experiment, folds: Sequence[tuple[int, Fold]], options: RunOptions
) -> Comparison:
    stages = options.stages
    rows = list[Row]()
    method_infos = dict[str, MethodInfo]()
    masks = dict[str, np.ndarray]()
    example = folds[0][1].get_example()
    assert example
    # Methods share runs, and reading a checkpoint is slow.
    is_converged = cache(has_converged)
    for name in options.methods:
        method = definition.methods[name]
        runs: dict[Path, str] = {}
        for number, fold in folds:
            stages.requested = {}
            model = method.train(fold.training)
            runs |= stages.requested
            rows += [
                {"method": name, "fold": number} | row
                for row in _get_or_compute_scores(fold, model, stages.work_directory)
            ]
            if not method.ablates and method.title not in masks:
                masks[method.title] = model.segment(example.scan, example.domain)
            print(f"{method.title}: fold {number} is scored", flush=True)
        unconverged = {title for directory, title in runs.items() if not is_converged(directory)}
        labels = (options.full_supervision and method.fully_supervised_labels) or method.labels
        method_infos[name] = MethodInfo(method.title, labels, method.ablates, sorted(unconverged))
    tests = run_paired_tests(rows, method_infos, definition.proposed, _DEFAULT_METHOD)
    grid = draw_methods(example.scan, {"Labels": example.ground_truth} | masks, example.window)
    return Comparison(definition.title, method_infos, rows, summarise_scores(rows), tests, grid)


def _get_or_compute_scores(fold: Fold, model: Model, work_directory: Path) -> list[Row]:
    files = [file for cases in fold.evaluation_cases.values() for file in list_case_files(cases)]
    # Scoring takes the distortions and the classifier from the shipped configs.
    configs = [build_train_config(root, {}) for root in ALL]
    key = [[*map(str, model.bundles)], fold.evaluation_cases, configs]
    path = get_cache_path(work_directory / "scores", files, [key, hash_all_code()], ".json")
    if not path.exists():
        rows = list(fold.score_model(model))
        with layout.atomic_directory(path.parent, work_directory) as staging_directory:
            (staging_directory / path.name).write_text(json.dumps(rows))
    return read_json(path)


def _collect_notes(
    splits: Sequence[Split], prepared_folds: Sequence[tuple[int, Fold]], settings: dict[str, Any]
) -> list[str]:
    notes = [f"Each network is compact and trained for {settings['steps']} steps."]
    for split in splits:
        subject_count = len(_list_subjects(split.training))
        folds = [fold for number, fold in prepared_folds if number == split.number]
        fold_notes = [note for fold in folds for note in fold.get_notes()]
        summary = f"Fold {split.number} of {settings['folds']} trains on {subject_count} subjects."
        notes.append(" ".join([summary, *fold_notes]))
    smoke_note = "This is a smoke test on generated data; its scores are not meaningful."
    return [*notes, smoke_note] if settings["smoke"] else notes


def _list_subjects(cases: Sequence[dict[str, str]]) -> list[str]:
    return sorted({case["subject"] for case in cases})


def _build_report(
    settings: dict[str, Any], splits: Sequence[Split], comparison: Comparison
) -> dict[str, Any]:
    sections = ("training", "held_out", "test")
    return {
        "experiment_format": EXPERIMENT_FORMAT,
        "shiftseg": __version__,
        "settings": settings,
        "notes": comparison.notes,
        "subjects": {
            split.number: {section: _list_subjects(getattr(split, section)) for section in sections}
            for split in splits
        },
        "methods": {name: vars(info) for name, info in comparison.methods.items()},
    }

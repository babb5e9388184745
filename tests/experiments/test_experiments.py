import json
import shutil
from functools import partial
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from shared_ops.bundling import Bundle, weights
from shared_ops.bundling.shipped import SHIPPED
from shared_ops.cli.main import main
from shared_ops.experiments import stages
from shared_ops.experiments.cddgan import mri_folds
from shared_ops.experiments.cddgan.training import MriModel
from shared_ops.experiments.contrastmix import ct_folds
from shared_ops.experiments.folds import Datalist, split_into_folds
from shared_ops.experiments.protocol import Model, RunOptions
from shared_ops.io.reader import read_labels
from shared_ops.phantom.datasets import write_ct_data, write_mri_data
from shared_ops.utils.errors import UsageError
from shared_ops.utils.image_errors import ImageError
from shared_ops.workflows.experiments import run as runner
from shared_ops.workflows.experiments.run import EXPERIMENTS, experiment
from tests.helpers import load_csv, load_json

AORTA = {key: f"../aortas/test0_{key}.nii.gz" for key in ("image", "label")}


@pytest.fixture(scope="module", params=EXPERIMENTS)
def smoke_run(request, tmp_path_factory):
    """The experiment's name, its output directory, and the paths that `torch.load` has read."""
    output_directory = tmp_path_factory.mktemp("smoke")
    loaded_paths = []
    load = torch.load
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            torch,
            "load",
            lambda path, **options: loaded_paths.append(str(path)) or load(path, **options),
        )
        assert (
            main(
                ["experiment", request.param, "--smoke", "--no-track", "-o", str(output_directory)]
            )
            == 0
        )
    return request.param, output_directory, loaded_paths


@pytest.fixture
def ct_data(tmp_path):
    return write_ct_data(tmp_path / "ct")


def edit_datalist(directory, change):
    lists = load_json(directory / "split.json")
    change(lists)
    (directory / "split.json").write_text(json.dumps(lists))


def prepare_test_folds(module, data, work, *external, methods=(), full_supervision=False):
    options = RunOptions(
        stages.TrainingRuns(work, 2, torch.device("cpu")), methods, external, full_supervision
    )
    return [fold for _, fold in module.prepare_folds(split_into_folds(Datalist(data), 1), options)]


def test_smoke_scores_every_listed_method_and_writes_all_results(smoke_run, capsys):
    name, output_directory, _ = smoke_run
    assert main(["experiment", name, "--list"]) == 0
    listed = {line.split()[0] for line in capsys.readouterr().out.splitlines()}
    assert {row["method"] for row in load_csv(output_directory / "cases.csv")} == listed
    assert len(listed) == {"contrastmix": 25, "cddgan": 8}[name]
    published = {
        (row["method"], row["published"]) for row in load_csv(output_directory / "summary.csv")
    }
    assert (name, {"contrastmix": "0.82", "cddgan": "0.778"}[name]) in published
    assert {row["converged"] for row in load_csv(output_directory / "tests.csv")} == {"no"}
    page = (output_directory / "report.html").read_text()
    assert {"contrastmix": "[0.837]", "cddgan": "[0.504]"}[name] in page
    assert page.count("<img") == 2
    assert "Default *" in page
    assert "Training data" in page


def test_no_stage_reads_shipped_weights_or_trains_on_an_evaluation_subject(smoke_run):
    _, output_directory, loaded_paths = smoke_run
    assert loaded_paths
    assert not [path for path in loaded_paths if path.startswith(str(SHIPPED))]
    runs = list(output_directory.glob("work/stages/*/split.json"))
    assert len(runs) > 10
    for run in runs:
        training_lists = {
            name: cases for name, cases in load_json(run).items() if name != "validation"
        }
        files = [
            value.rsplit("/")[-1]
            for cases in training_lists.values()
            for case in cases
            for value in case.values()
        ]
        assert not [file for file in files if file.startswith(("validation", "test"))]


def test_all_stages_train_distinct_weights_for_the_same_step_count(smoke_run):
    name, output_directory, _ = smoke_run
    bundles = [Bundle(root) for root in output_directory.glob("work/stages/*/bundle")]
    hashes = [
        weights.compute_weights_hash(weights.read_weights(bundle.weights_path))
        for bundle in bundles
    ]
    assert len(set(hashes)) == len(hashes) == {"contrastmix": 25, "cddgan": 18}[name]
    assert {
        run["steps"] for bundle in bundles for run in bundle.metadata["provenance"].values()
    } == {2}


def test_a_repeated_run_reuses_its_trainings_and_scores(smoke_run, capsys):
    name, output_directory, _ = smoke_run
    before = [row for row in load_csv(output_directory / "cases.csv") if row["method"] == "default"]
    copy = output_directory.with_name(f"{name} results")
    shutil.copytree(output_directory, copy, ignore=shutil.ignore_patterns("work"))
    try:
        result = experiment(name, output_directory, methods=["default"], smoke=True, track=False)
        assert "steps" not in capsys.readouterr().out
        assert load_csv(output_directory / "cases.csv") == before
        assert list(result.comparison.methods) == ["default"]
    finally:
        shutil.copytree(copy, output_directory, dirs_exist_ok=True)
    with pytest.raises(UsageError, match="would be replaced"):
        experiment(name, copy, smoke=True)


def test_a_change_of_a_shipped_config_invalidates_cached_scores(tmp_path, monkeypatch):
    calls = count()
    fold = SimpleNamespace(evaluation_cases={}, score_model=lambda _: [{"call": next(calls)}])
    get_scores = partial(runner._get_or_compute_scores, fold, SimpleNamespace(bundles=()), tmp_path)
    assert get_scores() == get_scores() == [{"call": 0}]
    monkeypatch.setattr(runner, "build_train_config", lambda root, settings: {"seed": 1})
    assert get_scores() == [{"call": 1}]


def test_stages_nest_under_one_mlflow_run_with_the_results(tmp_path):
    from mlflow import MlflowClient

    experiment("cddgan", tmp_path, methods=["unet_p"], smoke=True)
    client = MlflowClient(f"sqlite:///{tmp_path}/work/mlruns.db")
    runs = client.search_runs([client.get_experiment_by_name("experiment_cddgan").experiment_id])
    (parent,) = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    assert len(runs) == 3
    assert "H_O/unet_p" in parent.data.metrics


@pytest.mark.parametrize("folds", [2, 3, 4])
def test_folds_hold_out_each_subject_once_with_all_of_its_scans(crops, tmp_path, folds):
    data = shutil.copytree(crops, tmp_path / "data")

    def assign_two_scans_per_subject(lists):
        for number, case in enumerate(lists["training"] + lists["validation"]):
            case["subject"] = f"p{number % 4}"

    edit_datalist(data, assign_two_scans_per_subject)
    splits = split_into_folds(Datalist(data), folds)
    assert sorted(case["image"] for split in splits for case in split.held_out) == sorted(
        map(str, data.glob("images/*"))
    )
    for split in splits:
        assert len(split.training) + len(split.held_out) == 8
        assert {case["subject"] for case in split.training}.isdisjoint(
            case["subject"] for case in split.held_out
        )
    with pytest.raises(UsageError, match="both trained and scored"):
        split_into_folds(Datalist(data), 1)


def test_ct_cohorts_separate_simulated_scans_and_score_only_labelled_organs(
    ct_data, studies, tmp_path
):
    data, aortas = ct_data
    real = {
        "noncontrast": "../aortas/test0_image.nii.gz",
        "noncontrast_label": "validation0_label.nii.gz",
    }
    edit_datalist(data, lambda lists: lists["validation"][0].update(real))
    (fold,) = prepare_test_folds(ct_folds, data, tmp_path, aortas, studies)
    labels = read_labels(data / "training0_label.nii.gz").array

    def segment(scan, phase):
        return labels if scan.array.shape == labels.shape else (scan.array > 30) * np.uint8(6)

    rows_by_cohort = {}
    for row in fold.score_model(Model(segment, ())):
        rows_by_cohort.setdefault(row["cohort"], []).append(row)
    assert [(row["structure"], row["dice"], row["msd_mm"]) for row in rows_by_cohort["aortas"]] == [
        ("aorta", 1, 0)
    ] * 2
    assert [row["dice"] for row in rows_by_cohort["non-contrast"]] == [1] * 12
    assert {row["case"] for row in rows_by_cohort["simulated non-contrast"]} == {
        "validation1_image"
    }
    assert len(rows_by_cohort["contrast"]) == 24
    assert all(0 < row["volume_agreement"] < 1 for row in rows_by_cohort[studies.name])


def test_a_test_entry_with_both_phases_is_scored_on_its_noncontrast_scan(ct_data, tmp_path):
    noncontrast_fields = {
        "noncontrast": AORTA["image"],
        "noncontrast_label": "validation0_label.nii.gz",
    }
    edit_datalist(
        ct_data[0],
        lambda lists: lists.update(test=[lists["validation"].pop(0) | noncontrast_fields]),
    )
    (fold,) = prepare_test_folds(ct_folds, ct_data[0], tmp_path)
    assert [case["image"] for case in fold.cohorts["test"].cases] == [
        str(ct_data[1] / "test0_image.nii.gz")
    ]


def test_a_reserved_cohort_name_is_rejected(ct_data, tmp_path):
    with pytest.raises(UsageError, match="another cohort is named test"):
        experiment(
            "contrastmix",
            tmp_path / "out",
            ct_data[0],
            [ct_data[1].rename(tmp_path / "test")],
            folds=1,
        )


def test_an_ablation_adds_its_method_and_both_exclude_a_failed_registration(ct_data, tmp_path):
    edit_datalist(
        ct_data[0], lambda lists: lists["training"][0].update(noncontrast="training0_image.nii.gz")
    )
    output_directory = tmp_path / "out"
    result = experiment(
        "contrastmix",
        output_directory,
        ct_data[0],
        methods=["no_registration"],
        folds=1,
        steps=1,
        track=False,
    )
    assert list(result.comparison.methods) == ["contrastmix", "no_registration"]
    assert (
        "1 of its 2 training pairs are simulated. No student was trained on"
        in result.comparison.notes[1]
    )
    lists = [
        load_json(path)["training"] for path in output_directory.glob("work/stages/*/split.json")
    ]
    assert sorted(sum("noncontrast" in case for case in cases) for cases in lists) == [0, 0, 1, 1]


def test_only_dou_and_full_supervision_get_noncontrast_labels(ct_data, tmp_path, monkeypatch):
    class TrainingStartedError(Exception):
        pass

    def raise_on_training(template, directory, settings, title, lists, *_):
        raise TrainingStartedError("_labels" in json.dumps(lists))

    monkeypatch.setattr(stages, "train_stage", raise_on_training)
    for full_supervision in (False, True):
        (fold,) = prepare_test_folds(
            ct_folds, ct_data[0], tmp_path, full_supervision=full_supervision
        )
        for name, method in EXPERIMENTS["contrastmix"].methods.items():
            with pytest.raises(TrainingStartedError) as error:
                method.train(fold.training)
            declared_labels = (full_supervision and method.fully_supervised_labels) or method.labels
            assert error.value.args[0] == ("both phases" in declared_labels), name


def test_a_perfect_mask_scores_less_against_the_undeformed_labels(tmp_path):
    (fold,) = prepare_test_folds(mri_folds, write_mri_data(tmp_path)[0], tmp_path)
    cases = iter(case for case in fold.evaluation_cases[""] for _ in range(3))
    perfect_model = MriModel(
        lambda _, domain: mri_folds.read_crop(next(cases), domain)["truth"].array, (), None, False
    )
    for row in fold.score_model(perfect_model):
        assert (row["dice"] < 1) == ("undeformed" in row["cohort"])


@pytest.mark.parametrize(
    ("dataset_index", "change", "cause"),
    [
        (1, lambda lists: lists.pop("labels"), "only the id 1; name that organ"),
        (1, lambda lists: lists.update(labels={"1": "heart"}), "labels heart"),
        (1, lambda lists: lists["test"][0].update(image="../data/training0_image.nii.gz"), "both"),
        (0, lambda lists: lists.update(labels={"1": "liver"}), "must be BTCV's"),
        (0, lambda lists: lists["validation"][0].update(label="gone.nii"), "gone.nii"),
        (0, lambda lists: lists["training"][0].update(noncontrast="split.json"), "split.json"),
        (0, lambda lists: lists["training"][0].update(noncontrast_label="x"), "no such scan"),
        (0, lambda lists: lists.update(test=[AORTA]), "only the id 1, the spleen's"),
        (0, lambda lists: lists["validation"][0].update(label="split.json"), "split.json"),
    ],
)
def test_invalid_data_is_rejected_before_any_training(
    ct_data, tmp_path, dataset_index, change, cause
):
    edit_datalist(ct_data[dataset_index], change)
    with pytest.raises((UsageError, ImageError), match=cause):
        experiment(
            "contrastmix", tmp_path / "out", ct_data[0], [ct_data[1]], folds=1, steps=1, track=False
        )
    assert not (tmp_path / "out/work/stages").exists()


@pytest.mark.parametrize(
    "options", ["", "--smoke --methods nope", "--smoke --fold 2", "--smoke --steps 0"]
)
def test_wrong_usage_writes_nothing(tmp_path, options):
    assert main(["experiment", "cddgan", "-o", str(tmp_path / "out"), *options.split()]) == 2
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("losses", "weight", "expected"),
    [
        ([0.3] * 40, "head.weight", True),
        (np.linspace(1, 0.3, 40).tolist(), "head.weight", False),
        ([0.3] * 4, "head.weight", False),
        ([0.3] * 40, "discriminator.real.weight", False),
    ],
)
def test_convergence_requires_a_constant_loss_over_a_long_run(tmp_path, losses, weight, expected):
    trainer = {"epoch_losses": losses, "network": {weight: torch.zeros(1)}}
    torch.save({"trainer": trainer}, tmp_path / "checkpoint.pt")
    assert stages.has_converged(tmp_path) is expected

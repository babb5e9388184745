import json
import shutil

import numpy as np
import pytest
import torch
from mlflow import MlflowClient
from monai.bundle import ConfigWorkflow

from shared_ops.baselines import Unmixedd
from shared_ops.bundling import Bundle
from shared_ops.bundling.shipped import ABDOMEN
from shared_ops.io.reader import read_volume
from shared_ops.registration.aligned import AlignedStudy
from shared_ops.training.runner import build_train_config, make_config_parser
from shared_ops.utils.types import PHASES
from tests.helpers import BUNDLES, CT_NAMES, load_json, save_nifti, train_ct

COARSE, REFINER = CT_NAMES
TERMS = ("dice_contrast", "dice_noncontrast", "cross_entropy", "squared_error")


@pytest.fixture(scope="module")
def train_student(studies, tmp_path_factory):
    """Trains on `studies`, with one registration cache for all runs."""
    cache_settings = {"aligned_dir": tmp_path_factory.mktemp("aligned")}
    return lambda name, output_directory, *overlays, **settings: train_ct(
        name, studies, output_directory, *overlays, **cache_settings | settings
    )


def read_stage(bundle, name):
    return Bundle(bundle).get_stages(name)[name]


def test_studies_train_a_student_with_each_term_logged(train_student, tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    bundle = train_student(REFINER, tmp_path, track=True, unsupervised_weight=0.5, guess_weight=0)
    client = MlflowClient(f"sqlite:///{tmp_path}/mlruns.db")
    (run,) = client.search_runs([client.get_experiment_by_name(REFINER).experiment_id])
    contrast, noncontrast, entropy, error = (run.data.metrics[f"train_{term}"] for term in TERMS)
    assert run.data.metrics["train_loss"] == pytest.approx(contrast + noncontrast + entropy / 2)
    assert error > 0
    provenance = read_stage(bundle, "refiner").provenance
    teacher_provenance = read_stage(ABDOMEN, "refiner").provenance
    assert provenance["teacher"]["sha256"] == teacher_provenance["sha256"] != provenance["sha256"]
    assert (
        provenance["scores"]["val_contrast_dice"]
        > provenance["scores"]["val_phase_agreement"]
        > 0.5
    )


@pytest.mark.parametrize(("name", "stage"), [(COARSE, "coarse"), (REFINER, "refiner")])
def test_a_student_starts_from_the_shipped_weights(
    train_student, dataset, studies, tmp_path, name, stage
):
    labelled = {key: str(dataset / f"{key}0.nii.gz") for key in ("image", "label")}
    study = {phase: f"b/{phase}.nii" for phase in ("noncontrast", "contrast")}
    (tmp_path / "both.json").write_text(
        json.dumps({"training": [labelled, study], "validation": []})
    )
    settings = {"datalist": tmp_path / "both.json", "learning_rate": 0, "batch_size": 6}
    trained = read_stage(train_student(name, tmp_path / "run", **settings), stage)
    torch.testing.assert_close(trained.weights, read_stage(ABDOMEN, stage).weights, atol=0, rtol=0)


def test_the_papers_student_trains_from_scratch(train_student, studies, tmp_path):
    study = {phase: f"b/{phase}.nii" for phase in ("noncontrast", "contrast")}
    (tmp_path / "one.json").write_text(json.dumps({"training": [study]}))
    settings = {"refiner_network#width": 2, "datalist": tmp_path / "one.json"}
    bundle = train_student(REFINER, tmp_path / "run", "paper", **settings)
    assert Bundle(bundle).get("network").refiner.head.in_channels == 4


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"temperature": 0}, "temperature positive"),
        ({"alpha": 0}, "must both be positive"),
        ({"registration": "rigid"}, "registration is one of"),
    ],
)
def test_an_invalid_override_stops_the_student_with_one_line(
    train_student, tmp_path, overrides, message
):
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        train_student(REFINER, tmp_path, **overrides)


@pytest.mark.parametrize("name", CT_NAMES)
def test_a_labelled_contrast_scan_is_read_with_the_students_ids(name, studies, tmp_path):
    study = {phase: str(studies / "b" / f"{phase}.nii") for phase in PHASES}
    scan = read_volume(study["contrast"])
    labels = np.zeros(scan.grid.shape, np.uint8)
    labels[20:50, 20:50, 8:20] = 2
    case = {
        "image": study["contrast"],
        "label": save_nifti(tmp_path / "l.nii", labels, scan.grid.affine),
    }
    settings = {"bundle_root": BUNDLES / name, "aligned_dir": tmp_path, "registration": "none"}
    settings |= {"labels": ["spleen", "right_kidney"], "label_ids": [2, 1], "device": "cpu"}
    register_cases = make_config_parser(
        build_train_config(BUNDLES / name, settings)
    ).get_parsed_content("student#alignment")
    _, aligned = register_cases([case, study | {"name": "b"}])
    assert set(np.unique(AlignedStudy.load(aligned["aligned"]).labels)) == {0, 1}


def test_a_students_setting_is_refused_for_a_teacher(dataset, tmp_path):
    with pytest.raises(SystemExit, match="--temperature is not a setting"):
        train_ct(REFINER, dataset, tmp_path, temperature=0.5)


def test_a_teacher_without_a_regressor_still_gives_a_complete_bundle(train_student, tmp_path):
    teacher = shutil.copytree(ABDOMEN, tmp_path / "teacher")
    (teacher / "models" / "body_part.bin").unlink()
    config = load_json(teacher / "configs" / "inference.json")
    del config["coarse_inferer"]["locator"]
    (teacher / "configs" / "inference.json").write_text(json.dumps(config))
    settings = {"teacher_bundle": teacher, "registration": "none"}
    assert Bundle(train_student(COARSE, tmp_path / "run", **settings)).get("inferer").locator


def test_a_nested_override_and_an_overlay_apply_to_the_student_section():
    overlays = [str(ABDOMEN / "configs" / f"{name}.json") for name in ("train", "unmixed")]
    workflow = ConfigWorkflow(
        overlays,
        logging_file=False,
        run=[{"_target_": "shared_ops.bundling.launch", "step": "student#loss"}],
        **{"student#loss#ramp": 0.5},
    )
    workflow.run()
    loss = workflow.parser.get_parsed_content("student#loss")
    assert (loss.ramp, loss.guess_weight) == (0.5, 1)
    assert isinstance(workflow.parser.get_parsed_content("student#mixing"), Unmixedd)

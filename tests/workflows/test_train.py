import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from mlflow import MlflowClient

from shared_ops.bundling import Bundle
from shared_ops.bundling.output_layer import remap_output_layer
from shared_ops.bundling.shipped import ABDOMEN, COARSE
from shared_ops.cli.main import main
from shared_ops.datasets.datalist import read_datalist
from shared_ops.datasets.labelled_dataset import read_labelled_dataset
from shared_ops.ecosystem.served_model import ServedModel
from shared_ops.metrics.overlap import compute_binary_dice, compute_dice
from shared_ops.training.fingerprint import compute_fingerprint
from shared_ops.training.plans import derive_training_plan
from shared_ops.utils.errors import UsageError
from shared_ops.workflows.segment import segment
from shared_ops.workflows.train import train
from tests.helpers import get_mask_path, load_array, load_csv, load_json, save_nifti


def test_settings_follow_the_data(nnunet_task, crops):
    dataset = read_labelled_dataset(nnunet_task)
    assert (len(dataset.training), len(dataset.validation)) == (2, 1)
    fingerprint = compute_fingerprint(dataset, {})
    assert fingerprint.names == {7: "both_kidneys", 40: "liver"}
    assert fingerprint.has_distant_components
    assert fingerprint.window[0] < 0
    assert 60 < fingerprint.window[1] < 200
    assert fingerprint.compute_spacing(1e6) == [3, 3, 3]
    assert 6 <= fingerprint.compute_spacing(40 * 48 * 4)[0] < 6.2
    _, coarse = derive_training_plan(fingerprint, None, None).stages["coarse"]
    assert coarse["patch_size"] == [40, 48, 32]
    assert coarse["label_ids"] == [7, 40]
    assert [coarse["coarse_inferer"][key] for key in ("max_gap_mm", "locator")] == [None, None]

    fingerprint = compute_fingerprint(read_labelled_dataset(crops), {})
    assert (fingerprint.modality, fingerprint.names) == ("MR", {1: "label_1", 2: "label_2"})
    assert list(derive_training_plan(fingerprint, None, None).stages) == ["unet"]
    assert derive_training_plan(fingerprint, None, None).final_settings["head_crop_mm"] is None
    hippocampus = replace(fingerprint, names={1: "anterior", 2: "posterior"})
    assert "head_crop_mm" not in derive_training_plan(hippocampus, None, None).final_settings


def test_synonyms_keep_the_settings_of_the_starting_bundle(nnunet_task):
    fingerprint = replace(
        compute_fingerprint(read_labelled_dataset(nnunet_task), {}),
        names={7: "kidney_right", 40: "liver"},
    )
    start = Bundle(ABDOMEN)
    _, coarse = derive_training_plan(fingerprint, None, start).stages["coarse"]
    assert coarse["window"] == start.resolve_config("coarse_inferer")["window"]
    assert coarse["coarse_inferer"]["locator"]
    assert coarse["resected"]["kidney_right"] > 0


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"channel_names": {"0": "T1", "1": "T2"}}, "has 2 channels"),
        ({"labels": {"background": 0, "whole": [1, 2]}}, "regions"),
        ({"labels": {"0": "background", "40": "liver"}}, r"case\d.nii.gz: holds label ids \[7\]"),
    ],
)
def test_a_data_set_that_cannot_be_learnt_is_refused(nnunet_task, tmp_path, change, cause):
    data = shutil.copytree(nnunet_task, tmp_path / "data")
    (data / "dataset.json").write_text(json.dumps(load_json(data / "dataset.json") | change))
    with pytest.raises(ValueError, match=cause):
        train(data, tmp_path / "new")
    assert list(tmp_path.iterdir()) == [data]


def test_the_values_decide_a_freely_named_channel_and_any_datalist_reader_sees_the_cases(
    nnunet_task, tmp_path
):
    data = shutil.copytree(nnunet_task, tmp_path / "data")
    metadata = load_json(data / "dataset.json") | {"channel_names": {"0": "zscore"}}
    (data / "dataset.json").write_text(json.dumps(metadata))
    assert compute_fingerprint(read_labelled_dataset(data), {}).modality == "CT"
    assert len(read_datalist(data, None, "training")) == 2


def test_a_label_that_keeps_its_name_keeps_its_output():
    start = Bundle(COARSE)
    image = torch.rand(1, 1, 16, 16, 16)
    old = start.get("labels")
    new = ["tumour", "liver"]
    before = start.get("network_def").eval()
    after = Bundle(COARSE, labels=new).get("network_def").eval()
    before.load_state_dict(start.coarse_weights)
    after.load_state_dict(remap_output_layer(start.coarse_weights, before, old, new))
    assert torch.allclose(after(image)[:, [0, 2]], before(image)[:, [0, 6]], atol=1e-4)


def test_fine_tuning_for_other_ids_writes_those_ids(nnunet_task, tmp_path, capsys):
    command = ["train", str(nnunet_task), "-o", str(tmp_path / "new"), "--from", str(ABDOMEN)]
    assert main([*command, "--steps", "20"]) == 0
    assert "Mean Dice" in capsys.readouterr().out
    segment(nnunet_task / "imagesTr" / "case0_0000.nii.gz", tmp_path / "out", tmp_path / "new")
    mask = load_array(get_mask_path(tmp_path / "out", "case0_0000"))
    ground_truth = load_array(nnunet_task / "labelsTr/case0.nii.gz")
    assert set(np.unique(mask)) <= {0, 7, 40}
    assert compute_dice(mask, ground_truth, 40)[-1] > 0.8
    assert [row["label"] for row in load_csv(tmp_path / "out" / "volumes.csv")] == ["7", "40"]
    assert ServedModel(tmp_path / "new", tmp_path).labels == {"both_kidneys": 7, "liver": 40}
    client = MlflowClient(f"sqlite:///{tmp_path}/new_work/mlruns.db")
    runs = client.search_runs([client.get_experiment_by_name("train").experiment_id])
    assert sorted("mlflow.parentRunId" in run.data.tags for run in runs) == [False, True, True]
    assert main(command) == 2
    assert "would be replaced" in capsys.readouterr().err


@pytest.mark.parametrize("model", ["cascade", "unet"])
def test_an_mri_task_is_learnt_in_any_intensity_scale(crops, tmp_path, model):
    result = train(crops, tmp_path / "new", steps=150, model=model, track=False)
    assert result.dice > 0.5
    image = load_array(crops / "images" / "s7.nii")
    scans = [save_nifti(tmp_path / f"{gain}.nii", image * gain) for gain in (1, 64)]
    segment(scans, tmp_path / "out", result.bundle)
    assert (
        compute_binary_dice(
            *(load_array(get_mask_path(tmp_path / "out", name)) for name in ("1", "64"))
        )
        > 0.99
    )


def test_the_model_must_suit_the_data_and_the_start(nnunet_task, tmp_path):
    with pytest.raises(UsageError, match="not MRI crops"):
        train(nnunet_task, tmp_path / "new", model="unet")
    with pytest.raises(UsageError, match="must be cascade"):
        train(nnunet_task, tmp_path / "new", ABDOMEN, model="unet")

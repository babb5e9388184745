import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from mlflow import MlflowClient

from shared_ops.bundling.weights import compute_weights_hash, read_tensors, read_weights
from shared_ops.engines import PatchTrainer, Validator
from shared_ops.runtime import device
from tests.helpers import BUNDLES, ROOT, load_json, train_ct

COARSE = "coarse_unetr"


def read_checkpoint(run):
    return read_tensors(run / "checkpoint.pt")


def hash_bundle(run):
    return compute_weights_hash(read_weights(run / "bundle" / "models" / "model.pt"))


def interrupt_at_step(monkeypatch, step):
    iteration = PatchTrainer._iteration

    def interrupting_iteration(self, engine, batch):
        if self.state.iteration == step:
            raise KeyboardInterrupt
        return iteration(self, engine, batch)

    monkeypatch.setattr(PatchTrainer, "_iteration", interrupting_iteration)


def test_a_resumed_run_ends_like_an_uninterrupted_one_in_the_same_mlflow_run(
    dataset, tmp_path, monkeypatch
):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    train_ct(COARSE, dataset, tmp_path / "uninterrupted", epochs=3)
    interrupted = tmp_path / "interrupted"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at_step(patch, 4)
        train_ct(COARSE, dataset, interrupted, epochs=3, track=True)
    assert read_checkpoint(interrupted)["trainer"]["epoch"] == 1
    train_ct(COARSE, dataset, interrupted, epochs=3, track=True, resume="true")
    weights = [
        read_checkpoint(run)["trainer"]["network"]
        for run in (tmp_path / "uninterrupted", interrupted)
    ]
    torch.testing.assert_close(*weights, atol=0, rtol=0)

    client = MlflowClient(f"sqlite:///{interrupted}/mlruns.db")
    (run,) = client.search_runs([client.get_experiment_by_name(COARSE).experiment_id])
    assert [metric.step for metric in client.get_metric_history(run.info.run_id, "train_loss")] == [
        2,
        4,
        6,
    ]
    assert (run.info.status, run.data.params["epochs"]) == ("FINISHED", "3")
    assert "val_mean_dice" in run.data.metrics


def test_a_worse_score_after_a_resume_keeps_the_best_bundle(dataset, tmp_path, monkeypatch):
    scores = iter([0.9, 0.1, 0.95])
    monkeypatch.setattr(
        Validator, "_aggregate_metrics", lambda s: s.state.metrics.update(val_score=next(scores))
    )
    train_ct(COARSE, dataset, tmp_path)
    best = hash_bundle(tmp_path)
    train_ct(COARSE, dataset, tmp_path, epochs=2, resume=True)
    assert hash_bundle(tmp_path) == best
    train_ct(COARSE, dataset, tmp_path, epochs=3, resume=True)
    assert hash_bundle(tmp_path) != best


def test_the_seed_decides_the_weights_with_either_cache(dataset, tmp_path):
    runs = {"memory": {}, "disk": {"cache_gb": 0}, "other": {"seed": 1}}
    for name, overrides in runs.items():
        train_ct(COARSE, dataset, tmp_path / name, **overrides)
    memory, disk, other = (hash_bundle(tmp_path / name) for name in runs)
    assert memory == disk != other


def test_a_time_budget_ends_the_run_with_a_bundle(dataset, tmp_path):
    bundle = train_ct(
        COARSE, dataset, tmp_path, epochs=1000, steps_per_epoch=1000, max_minutes=0.005
    )
    assert load_json(bundle / "configs" / "metadata.json")["provenance"]["coarse"]["steps"] < 1000
    with pytest.raises(SystemExit, match="this run is complete"):
        train_ct(COARSE, dataset, tmp_path, steps_per_epoch=1000, max_minutes=0.005, resume=True)


def test_training_lowers_the_loss(dataset, tmp_path, capsys):
    train_ct(COARSE, dataset, tmp_path, epochs=4, steps_per_epoch=12)
    lines = [line.split() for line in capsys.readouterr().out.splitlines() if "train_loss" in line]
    losses = [float(line[line.index("train_loss") + 1]) for line in lines]
    assert losses[-1] < 0.85 * losses[0]


def test_training_runs_in_bfloat16(dataset, tmp_path, monkeypatch):
    train_ct(COARSE, dataset, tmp_path / "float32", amp="false", steps_per_epoch=1)
    monkeypatch.setattr(device, "get_fastest_dtype", lambda device: torch.bfloat16)
    train_ct(COARSE, dataset, tmp_path / "bfloat16", steps_per_epoch=1)
    assert hash_bundle(tmp_path / "bfloat16") != hash_bundle(tmp_path / "float32")


def test_the_score_includes_a_de_enhanced_copy_and_pairs(dataset, tmp_path):
    study = tmp_path / "pairs" / "study"
    study.mkdir(parents=True)
    for phase in ("contrast", "noncontrast"):
        shutil.copy(dataset / "image0.nii.gz", study / f"{phase}.nii.gz")
    overrides = {
        "pairs_dir": study.parent,
        "initial_weights": BUNDLES / COARSE / "models" / "model.pt",
        "validate#evaluator#de_enhance": "@validate#de_enhance",
    }
    bundle = train_ct(COARSE, dataset, tmp_path / "run", **overrides)
    scores = load_json(bundle / "configs" / "metadata.json")["provenance"]["coarse"]["scores"]
    assert scores["val_volume_agreement"] == 1
    assert 0.3 < scores["val_mean_dice"] != scores["val_de_enhanced_dice"]
    assert scores.pop("val_score") == pytest.approx(sum(scores.values()) / 3, abs=1e-3)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"epoch": 3}, "--epoch is not a setting.*--epochs"),
        ({"weights": "a.pt"}, "--weights is not a setting"),
        ({"train#datase": 1}, "--train#datase is not a setting"),
        ({"coarse_network#block": 1}, "block"),
        ({"patch_size": 64}, "takes a value like"),
        ({"learning_rate": "fast"}, "takes a value like"),
        ({"epochs": 0}, "must be 1 or more"),
        ({"device": "gpu"}, "unknown device"),
        ({"resume": True}, "no checkpoint to resume from"),
        ({"resume": "maybe"}, "true or false"),
        ({"dataset_dir": ""}, "pass --dataset_dir"),
        ({"labels": ["spleen"]}, r"label\d.nii.gz: holds label ids"),
        ({"labels": list("abcdefghijklmn")}, "no training case shows n"),
        ({"initial_weights": BUNDLES / "contrastmix_refine/models/model.pt"}, "do not fit"),
        ({"initial_weights": BUNDLES / COARSE / "LICENSE"}, "LICENSE: damaged"),
    ],
)
def test_an_invalid_override_stops_the_run_with_one_line(dataset, tmp_path, overrides, message):
    with pytest.raises(SystemExit, match=f"^error: [^\n]*{message}[^\n]*$"):
        train_ct(COARSE, dataset, tmp_path, **overrides)
    assert not (tmp_path / "bundle").exists()


def test_an_empty_datalist_stops_the_run(dataset, tmp_path):
    (tmp_path / "empty.json").write_text(json.dumps({"training": []}))
    with pytest.raises(SystemExit, match=r"empty\.json.*list is empty"):
        train_ct(COARSE, dataset, tmp_path / "run", datalist=tmp_path / "empty.json")


def test_training_overwrites_neither_a_bundle_nor_an_earlier_run(dataset, new_coarse):
    with pytest.raises(SystemExit, match="holds an earlier run"):
        train_ct(COARSE, dataset, new_coarse.parent, resume="false")
    for bundle, output_dir in ((COARSE, BUNDLES / COARSE), (new_coarse, new_coarse.parent)):
        with pytest.raises(SystemExit, match="would write into the bundle"):
            train_ct(bundle, dataset, output_dir, resume=True)


def test_a_resume_must_repeat_the_settings_and_the_first_stage(dataset, new_coarse, tmp_path):
    settings = {"coarse_bundle": new_coarse, "learning_rate": 0.001}
    train_ct("contrastmix_refine", dataset, tmp_path, **settings)
    for omitted_id in settings:
        remaining = {key: value for key, value in settings.items() if key != omitted_id}
        with pytest.raises(SystemExit, match=f"--{omitted_id} was"):
            train_ct("contrastmix_refine", dataset, tmp_path, epochs=2, resume=True, **remaining)
    train_ct("contrastmix_refine", dataset, tmp_path, epochs=2, resume=True, **settings)
    assert read_checkpoint(tmp_path)["trainer"]["epoch"] == 2


def test_the_learning_rate_applies_to_every_parameter(dataset, tmp_path):
    start = BUNDLES / COARSE / "models" / "model.pt"
    train_ct(COARSE, dataset, tmp_path, initial_weights=start, learning_rate=0, freeze_norm_after=0)
    assert hash_bundle(tmp_path) == compute_weights_hash(read_weights(start))


def test_disabled_de_enhancement_is_not_part_of_the_score(dataset, tmp_path):
    overrides = {"de_enhance_prob": 0, "validate#evaluator#de_enhance": "@validate#de_enhance"}
    metadata = load_json(train_ct(COARSE, dataset, tmp_path, **overrides) / "configs/metadata.json")
    assert set(metadata["provenance"]["coarse"]["scores"]) == {"val_mean_dice", "val_score"}


def test_a_thin_patch_does_not_read_uninitialised_memory(dataset, tmp_path):
    """With 16 voxels, the third level's maps have a side of 2."""
    code = "import sys, pathlib, tests.helpers as h; paths = map(pathlib.Path, sys.argv[1:]); "
    code += "h.train_ct('coarse_unetr', *paths, patch_size=[16, 32, 24], steps_per_epoch=1)"
    # glibc then fills what it allocates with huge numbers.
    variables = os.environ | {"MALLOC_PERTURB_": "128"}
    subprocess.run(
        [sys.executable, "-c", code, dataset, tmp_path], cwd=ROOT, env=variables, check=True
    )
    state = torch.load(tmp_path / "checkpoint.pt")["trainer"]["optimizer"]["state"]
    velocities = [entry["velocity"] for entry in state.values() if "velocity" in entry]
    assert velocities
    assert all(velocity.abs().max() < 100 for velocity in velocities)

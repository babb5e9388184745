import csv
import json
import shutil

import numpy as np
import pytest
import torch

from shared_ops.bundling import Bundle
from shared_ops.bundling.weights import compute_weights_hash, read_weights
from shared_ops.utils.files import compute_file_hash
from tests.helpers import (
    BUNDLES,
    MRI_NAMES,
    load_array,
    load_json,
    read_printed_metrics,
    run_config,
    save_nifti,
    train_mri,
)

UNET, GAN, CLASSIFIER = MRI_NAMES


@pytest.mark.parametrize("name", MRI_NAMES)
def test_shipped_weights_are_the_recorded_ones(name):
    bundle = Bundle(BUNDLES / name)
    weights = read_weights(bundle.weights_path)
    assert {t.dtype for t in weights.values() if t.is_floating_point()} == {torch.float16}
    assert (
        compute_weights_hash(weights)
        == bundle.metadata["provenance"][bundle.metadata["stage"]]["sha256"]
    )


def test_the_unet_learns_and_beats_the_mean_mask(toy_unet, crops, capsys):
    def evaluate(*overlays):
        run_config(toy_unet, "run", "train", "evaluate", *overlays, dataset_dir=crops)
        return read_printed_metrics(capsys)

    trained = evaluate("off_centre")
    assert min(trained["val_dice"], trained["val_off_centre_dice"]) > 0.9
    assert trained["val_mean_dice"] > 0.8
    mean_mask = evaluate("mean_mask", "off_centre")
    assert mean_mask["val_off_centre_dice"] < 0.5 < mean_mask["val_dice"] < trained["val_dice"]
    assert 0.8 < evaluate("histogram")["val_dice"] != trained["val_dice"]


def test_a_unet_trained_with_a_generator_keeps_it(toy_unet, toy_generator, crops, tmp_path):
    generator = shutil.copytree(toy_generator, tmp_path / "deleted")
    settings = {"generator_bundle": generator, "initial_weights": toy_unet / "models/model.pt"}
    bundle = train_mri(toy_unet, crops, tmp_path / "run", **settings)
    shutil.rmtree(generator)
    crop = torch.from_numpy(load_array(crops / "images/s0.nii"))[None, None]
    translating, raw = (Bundle(bundle, use_generator=enabled) for enabled in (True, "false"))
    assert not torch.allclose(
        *(model.get("inferer")(crop, model.get("network")) for model in (translating, raw))
    )
    assert translating.get("generator").digest == compute_file_hash(
        toy_generator / "models/model.pt"
    )
    with pytest.raises(SystemExit, match="knows no domain mars"):
        train_mri(bundle, crops, tmp_path / "mars", train_domains=["mars"])
    with pytest.raises(SystemExit, match="holds no generator"):
        train_mri(UNET, crops, tmp_path / "wrong", generator_bundle=toy_unet)


def test_training_refuses_labels_without_one_of_the_parts(crops, tmp_path):
    data = shutil.copytree(crops, tmp_path / "data")
    for path in data.glob("labels/*"):
        save_nifti(path, load_array(path).clip(max=1))
    with pytest.raises(SystemExit, match="no training case shows posterior"):
        train_mri(UNET, data, tmp_path / "run", initial_weights=BUNDLES / UNET / "models/model.pt")


def test_the_papers_overlays_train_and_score_by_the_authors_protocol(crops, tmp_path, capsys):
    dr_gan = {"network_def#width": 0.0625, "cycle_weight": 0}
    generator = train_mri(GAN, crops, tmp_path / "gan", "paper", **dr_gan)
    assert "train_cycle" not in capsys.readouterr().out
    narrow = {"network_def#channels": [2, 2, 2, 2, 2], "generator_bundle": generator}
    unet = train_mri(UNET, crops, tmp_path / "unet", "paper", **narrow)
    assert "val_elastic_perfect" in capsys.readouterr().out
    run_config(unet, "run", "train", "evaluate", dataset_dir=crops)
    scores = read_printed_metrics(capsys)
    assert 0.7 < scores["val_elastic_perfect"] < 0.9
    assert "val_dice/hippocampus" in scores
    settings = {
        "generator_bundle": generator,
        "unet_bundle": unet,
        "network_def#widen_factor": 0.0625,
    }
    train_mri(CLASSIFIER, crops, tmp_path / "classifier", "paper", **settings)
    printed = capsys.readouterr().out
    assert "chance 0.33" in printed
    assert "Dice on the generator's output" in printed


def test_a_generators_score_needs_labels(toy_generator, crops, tmp_path):
    (tmp_path / "list.json").write_text(
        json.dumps({"training": ["images/s0.nii", "images/s1.nii"]})
    )
    settings = {"generator_bundle": toy_generator, "datalist": tmp_path / "list.json"}
    with pytest.raises(SystemExit, match="shown only beside Dice"):
        train_mri(CLASSIFIER, crops, tmp_path / "run", **settings)


def test_the_shipped_generator_changes_contrast_and_keeps_geometry(crops, tmp_path, capsys):
    scan = crops / "images/s0.nii"
    for into in ("original", "contrast"):
        run_config(GAN, "run", "inference", dataset_dir=scan, output_dir=tmp_path, into=into)
    original, dark = (
        load_array(tmp_path / f"s0_as_{into}.nii.gz") for into in ("original", "contrast")
    )
    assert dark.mean() < original.mean() - 0.01
    assert np.corrcoef(dark.ravel(), load_array(scan).ravel())[0, 1] > 0.9
    with pytest.raises(SystemExit, match="1 of the scans failed"):
        run_config(GAN, "run", "inference", dataset_dir=scan, output_dir=tmp_path)
    run_config(GAN, "run", "train", "evaluate", dataset_dir=crops)
    assert read_printed_metrics(capsys)["val_edge_agreement"] > 0.9


def test_named_domains_reach_the_new_bundles(crops, tmp_path, capsys):
    data = tmp_path / "data"
    names = ["1.5T", "3T <b>"]
    for name in names:
        shutil.copytree(crops / "images", data / name)
    for bundle_name in (GAN, CLASSIFIER):
        bundle = train_mri(bundle_name, data, tmp_path / bundle_name, source_domain=names[1])
        assert Bundle(bundle).get("domains") == names[::-1]
        run_config(bundle, "run", "inference", dataset_dir=crops / "images", output_dir=tmp_path)
        with pytest.raises(SystemExit, match="trained on the domains"):
            run_config(bundle, "run", "train", "evaluate", dataset_dir=crops)
    assert (tmp_path / "s7_as_3T__b_.nii.gz").is_file()
    rows = list(csv.DictReader((tmp_path / "domains.csv").read_text().splitlines()))
    assert [row["domain"] for row in rows] == names[::-1] * 8
    assert sum(float(row["probability"]) for row in rows) == pytest.approx(8, abs=0.01)
    # The same scans in both domains cannot be distinguished.
    provenance = load_json(bundle / "configs/metadata.json")["provenance"]["classifier"]
    assert provenance["scores"]["val_balanced_accuracy"] == 0.5

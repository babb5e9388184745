import jsonschema
import monai.bundle
import numpy as np
import pytest
import torch

from shared_ops.bundling import Bundle
from shared_ops.bundling.weights import compute_weights_hash, extract_submodule_state, read_weights
from shared_ops.workflows.segment import segment
from tests.helpers import (
    BUNDLES,
    CT_NAMES,
    MRI_NAMES,
    REAL_DATA,
    load_array,
    load_json,
    needs_real_data,
    read_printed_metrics,
    run_config,
    train_ct,
)

ct_bundles = pytest.mark.parametrize("name", CT_NAMES)
all_bundles = pytest.mark.parametrize("name", CT_NAMES + MRI_NAMES)


def load_config(name, file):
    return load_json(BUNDLES / name / "configs" / f"{file}.json")


@all_bundles
def test_training_and_inference_describe_the_same_model(name):
    training = load_config(name, "train")
    inference = load_config(name, "inference")
    section = training["train"]
    for config_id in section.get("model_ids", section["handlers"][0]["model_ids"]):
        assert training[config_id] == inference.get(config_id, training[config_id]), config_id
    outputs = load_config(name, "metadata")["network_data_format"]["outputs"]["pred"]
    names = ["background", *inference["labels"]] if "labels" in inference else inference["domains"]
    assert list(outputs["channel_def"].values()) in (names, ["image"])


def test_shipped_weights_are_small_and_are_the_recorded_ones():
    coarse, cascade = (read_weights(BUNDLES / name / "models" / "model.pt") for name in CT_NAMES)
    assert {t.dtype for t in cascade.values() if t.is_floating_point()} == {torch.float16}
    assert sum(path.stat().st_size for path in BUNDLES.glob("*/models/*")) < 25 * 2**20
    first, both = (load_config(name, "metadata")["provenance"] for name in CT_NAMES)
    assert compute_weights_hash(coarse) == first["coarse"]["sha256"]
    assert first.items() <= both.items()
    for name, records in zip(CT_NAMES, (first, both), strict=True):
        stages = Bundle(BUNDLES / name).get_stages("body_part", "coarse", "refiner")
        assert {stage: compute_weights_hash(stages[stage].weights) for stage in stages} == {
            stage: record["sha256"] for stage, record in records.items()
        }
    descriptions = [Bundle(BUNDLES / name).resolve_config("coarse_inferer") for name in CT_NAMES]
    assert descriptions[0] == descriptions[1]


@all_bundles
@pytest.mark.parametrize("kind", ["train", "inference"])
def test_monai_finds_the_standard_ids(name, kind, dataset, crops, tmp_path):
    workflow = monai.bundle.create_workflow(
        config_file=str(BUNDLES / name / "configs" / f"{kind}.json"),
        workflow_type=kind,
        dataset_dir=str(dataset if name in CT_NAMES else crops),
        output_dir=str(tmp_path),
    )
    assert workflow.check_properties() == []


@needs_real_data
@all_bundles
def test_metadata_follows_the_schema(name):
    schema = load_json(REAL_DATA.parent / "reference" / "meta_schema_20240725.json")
    assert not list(
        jsonschema.Draft202012Validator(schema).iter_errors(load_config(name, "metadata"))
    )


def test_monai_bundle_run_gives_the_commands_mask(phantom, segmented, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_config(CT_NAMES[1], "inference", "inference", dataset_dir=phantom[0].parent)
    assert np.array_equal(
        *(
            load_array(directory / "ct" / "ct_seg.nii.gz")
            for directory in (tmp_path / "out", segmented)
        )
    )
    with pytest.raises(SystemExit, match="1 of the scans failed"):
        run_config(CT_NAMES[1], "inference", "inference", dataset_dir="missing.nii")


@ct_bundles
def test_evaluate_prints_the_dice_of_the_shipped_weights(name, dataset, capsys):
    run_config(name, "run", "train", "evaluate", dataset_dir=dataset)
    assert read_printed_metrics(capsys)["val_dice/liver"] > 0.7


def test_both_stages_train_into_a_cascade_that_segments(dataset, new_coarse, tmp_path):
    shipped = {path: path.read_bytes() for path in BUNDLES.glob("*/[cdm]*/*.*")}
    overrides = {"coarse_bundle": new_coarse, "refiner_network#channels": [8, 8, 8]}
    cascade = train_ct(CT_NAMES[1], dataset, tmp_path / "run", **overrides)
    weights = read_weights(cascade / "models" / "model.pt")
    assert compute_weights_hash(extract_submodule_state(weights, "coarse")) == compute_weights_hash(
        Bundle(new_coarse).coarse_weights
    )
    assert {path.name for path in cascade.iterdir()} == {"configs", "models", "docs", "LICENSE"}
    for index, bundle in enumerate((new_coarse, cascade)):
        assert segment(dataset / "image0.nii.gz", tmp_path / str(index), bundle).results
    retrained = train_ct(
        cascade, dataset, tmp_path / "retrained", initial_weights=cascade / "models/model.pt"
    )
    assert Bundle(retrained).get("network").refiner.head.in_channels == 8
    assert shipped == {path: path.read_bytes() for path in shipped}


def test_the_papers_overlays_train_and_infer(dataset, tmp_path):
    narrow = {"img_size": [32] * 3, "hidden_size": 24, "mlp_dim": 24, "feature_size": 4}
    overrides = {f"coarse_network#{key}": value for key, value in narrow.items()}
    overrides |= {"patch_size": [32] * 3, "coarse_inferer#overlap": 0}
    coarse = train_ct(CT_NAMES[0], dataset, tmp_path / "coarse", "paper", **overrides)
    network = Bundle(coarse).get("network")
    assert (len(network.vit.blocks), network.out.conv.conv.out_channels) == (12, 13)

    overrides = {
        "refiner_network#width": 2,
        "refinement#patch_size": [32, 32, 16],
        "refinement#patches": 2,
    }
    cascade = train_ct(
        CT_NAMES[1], dataset, tmp_path / "cascade", "paper", coarse_bundle=coarse, **overrides
    )
    run_config(cascade, "run", "train", "evaluate", dataset_dir=dataset)
    (result_directory,) = segment(
        dataset / "image0.nii.gz", tmp_path / "out", cascade
    ).results.values()
    report = load_json(result_directory / "report.json")
    assert (len(report["structures"]), report["settings"]["window"]) == (12, [-175, 250])


@pytest.mark.parametrize("config_id", ["coarse_bundle", "initial_weights"])
def test_evaluate_refuses_weights_that_it_would_not_score(dataset, new_coarse, config_id):
    with pytest.raises(SystemExit, match=f"--{config_id} is not a setting"):
        run_config(
            CT_NAMES[1], "run", "train", "evaluate", dataset_dir=dataset, **{config_id: new_coarse}
        )


def test_the_papers_voting_runs_as_an_overlay_of_inference(dataset, tmp_path):
    overrides = {"refiner_network": load_config(CT_NAMES[1], "inference")["refiner_network"]}
    overrides |= {"refinement#patches": 3, "refinement#patch_size": [64, 64, 16]}
    scan = dataset / "image0.nii.gz"
    run_config(
        CT_NAMES[1], "run", "inference", "paper", dataset_dir=scan, output_dir=tmp_path, **overrides
    )
    label_ids = set(np.unique(load_array(tmp_path / "image0" / "image0_seg.nii.gz")))
    assert 6 in label_ids
    assert 13 not in label_ids

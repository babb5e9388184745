"""Files that version 0.1.0 stored must keep working.

`release_0.1.0.tar.xz` was written by the code of commit 9b67dcd; never regenerate it with later
code. It holds:

- `ct/`, `mri/`: scans from `paint_phantom` and `generate_crop`, with labels and a datalist.
- `bundles/NAME/`: the result of a short `monai.bundle run training` of each shipped bundle on
  those scans, with tiny networks. `unet_retrain` was trained behind the generator.
- `expected/NAME.nii.gz`: the mask that `shiftseg segment` gave with that bundle.
- `interrupted/checkpoint.pt`: after epoch 1 of `coarse_unetr` with `CHECKPOINT_OVERRIDES`.
- `out/`: `shiftseg abdomen ct/images -o out`. Then the liver of scan `a` was relabelled as spleen,
  and `shiftseg measure out --exclude LIST` excluded scan `b`.

Two changes were made afterwards: in text files, `PLACEHOLDER` stands for the directory that held
all of these, and each `preview.png` is a thumbnail, with its hash updated in `report.json`.
"""

import csv
import hashlib
import inspect
import json
import pkgutil
import subprocess
import sys
import tarfile
from pathlib import Path

import monai.bundle
import nibabel as nib
import numpy as np
import pytest
import torch

from shared_ops.cli.main import main
from shared_ops.workflows.measure import measure
from shared_ops.workflows.pack import pack
from shared_ops.workflows.score import score
from shared_ops.workflows.segment import segment
from tests.helpers import BUNDLES

ARCHIVE = Path(__file__).with_name("release_0.1.0.tar.xz")
PLACEHOLDER = "/FIXTURE_ROOT"
CT_SCAN = "ct/images/c.nii"
MRI_SCAN = "mri/images/s3.nii"
SCAN_BY_BUNDLE = {
    "coarse_unetr": CT_SCAN,
    "contrastmix_refine": CT_SCAN,
    "unet_retrain": MRI_SCAN,
    "cddgan_disentangle": MRI_SCAN,
    "domain_classifier": MRI_SCAN,
}
SHORT_TRAINING = {"steps_per_epoch": 2, "batch_size": 2, "track": False, "device": "cpu"}
CHECKPOINT_OVERRIDES = SHORT_TRAINING | {
    "patch_size": [32, 32, 24],
    "validate#evaluator#de_enhance": "$None",
    "coarse_network#channels": [4, 4, 8, 8],
    "coarse_network#blocks": 1,
    "schedule#hold": 0.5,
    "train#scanner#noise": 0.05,
}


@pytest.fixture(autouse=True)
def _extract_archive(tmp_path, monkeypatch):
    """Each test works in its own copy, which is the working directory."""
    with tarfile.open(ARCHIVE) as archive:
        for member in archive:
            content = archive.extractfile(member).read()
            path = tmp_path / member.name
            if path.suffix in (".json", ".csv", ".html"):
                content = content.replace(PLACEHOLDER.encode(), tmp_path.as_posix().encode())
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    for path in tmp_path.glob("out/*/report.json"):
        # The released `stamp` includes the scan's ctime, which no archive can restore.
        report = json.loads(path.read_text())
        status = Path(report["source"]).stat()
        signature = [(status.st_size, status.st_mtime_ns, status.st_ctime_ns)]
        report["stamp"] = hashlib.sha256(repr(signature).encode()).hexdigest()[:32]
        path.write_text(json.dumps(report))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    # MONAI adds the root of each bundle that it runs.
    monkeypatch.setattr(sys, "path", sys.path[:])


def read_mask(path):
    return np.asarray(nib.load(path).dataobj)


def read_rows(path, **expected):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return [row for row in csv.DictReader(file) if row.items() >= expected.items()]


def run_stored_config(name, config, run_id, **overrides):
    monai.bundle.run(run_id, config_file=f"bundles/{name}/configs/{config}.json", **overrides)


def assert_released_mask(name, output_directory):
    """Precision differs between processors, so a few voxels may change."""
    scan_name = Path(SCAN_BY_BUNDLE[name]).stem
    mask = read_mask(Path(output_directory, scan_name, f"{scan_name}_seg.nii.gz"))
    expected = read_mask(f"expected/{name}.nii.gz")
    assert (mask == expected)[(mask > 0) | (expected > 0)].mean() > 0.9


def find_components(config):
    """Yield each dictionary with a `_target_` in `shared_ops`."""
    if isinstance(config, dict):
        if config.get("_target_", "").startswith("shared_ops."):
            yield config
        config = list(config.values())
    if isinstance(config, list):
        for item in config:
            yield from find_components(item)


@pytest.mark.parametrize("name", ["coarse_unetr", "contrastmix_refine", "unet_retrain"])
def test_a_segmentation_bundle_gives_its_released_mask_through_each_interface(name):
    scan = SCAN_BY_BUNDLE[name]
    stored = {path: path.read_bytes() for path in Path("bundles", name).rglob("*.json")}
    assert main(["segment", scan, "-o", "command", "--bundle", f"bundles/{name}"]) == 0
    assert not segment([scan], "python", bundle=f"bundles/{name}").failures
    run_stored_config(name, "inference", "inference", dataset_dir=scan, output_dir="monai")
    for output_directory in ("command", "python", "monai"):
        assert_released_mask(name, output_directory)
    assert stored == {path: path.read_bytes() for path in stored}


def test_the_generator_runs_under_monai_in_a_new_process():
    command = [sys.executable, "-m", "monai.bundle", "run", "inference"]
    command += ["--config_file", "bundles/cddgan_disentangle/configs/inference.json"]
    command += ["--dataset_dir", MRI_SCAN, "--output_dir", "monai", "--into", "contrast"]
    subprocess.run(command, check=True, timeout=600)
    translated = nib.load("monai/s3_as_contrast.nii.gz").get_fdata()
    assert np.corrcoef(translated.ravel(), nib.load(MRI_SCAN).get_fdata().ravel())[0, 1] > 0.9


def test_the_classifier_writes_a_probability_per_domain():
    run_stored_config("domain_classifier", "inference", "run", dataset_dir=MRI_SCAN, output_dir="o")
    rows = read_rows("o/domains.csv")
    assert {row["domain"] for row in rows} == {"original", "contrast", "elastic"}
    assert sum(float(row["probability"]) for row in rows) == pytest.approx(1, abs=0.01)


def test_a_stored_bundle_is_packed_into_a_zip_that_segments():
    (path,) = pack("zips", ["bundles/unet_retrain"])
    assert not segment([MRI_SCAN], "python", bundle=path).failures
    assert_released_mask("unet_retrain", "python")


@pytest.mark.parametrize("name", SCAN_BY_BUNDLE)
def test_a_stored_train_config_writes_a_bundle_that_loads(name):
    overrides = SHORT_TRAINING | {"epochs": 1, "output_dir": "run"}
    overrides["dataset_dir"] = Path(SCAN_BY_BUNDLE[name]).parts[0]
    if name == "contrastmix_refine":
        overrides["coarse_bundle"] = "bundles/coarse_unetr"
    run_stored_config(name, "train", "training", **overrides)
    workflow = monai.bundle.create_workflow(
        config_file="run/bundle/configs/inference.json",
        workflow_type="inference",
        dataset_dir=SCAN_BY_BUNDLE[name],
        output_dir="monai",
    )
    # This builds the evaluator, and so loads the weights, without `launch`.
    assert workflow.check_properties() == []


@pytest.mark.parametrize("name", SCAN_BY_BUNDLE)
def test_each_component_of_each_stored_overlay_accepts_its_arguments(name):
    train_config = Path("bundles", name, "configs", "train.json")
    overlays = [
        path
        for path in sorted(train_config.parent.glob("*.json"))
        if path.stem not in ("metadata", "inference", "train")
    ]
    assert overlays
    for overlay in overlays:
        # As one file, since `launch` refuses an overlay's ids that the step `seed` does not use.
        parser = monai.bundle.ConfigParser()
        parser.read_config([str(train_config), str(overlay)])
        parser.resolve_macro_and_relative_ids()
        merged_config = train_config.with_name("merged.json")
        merged_config.write_text(json.dumps(parser.get()))
        workflow = monai.bundle.ConfigWorkflow(
            str(merged_config),
            logging_file=False,
            workflow_type="train",
            # Enters as a stored config does, but builds nothing expensive.
            run=[{"_target_": "shared_ops.bundling.launch", "step": "seed"}],
        )
        workflow.run()
        for component in find_components(workflow.parser.get()):
            arguments = {key: value for key, value in component.items() if key[0] != "_"}
            inspect.signature(pkgutil.resolve_name(component["_target_"])).bind(**arguments)


def test_stock_monai_tools_build_the_network_without_launch():
    monai.bundle.verify_net_in_out(
        "network_def",
        meta_file="bundles/coarse_unetr/configs/metadata.json",
        config_file="bundles/coarse_unetr/configs/inference.json",
        device="cpu",
        n=2,
        any=32,
    )
    for name in SCAN_BY_BUNDLE:
        parser = monai.bundle.ConfigParser()
        parser.read_config(f"bundles/{name}/configs/inference.json")
        network = parser.get_parsed_content("network_def")
        network.load_state_dict(torch.load(f"bundles/{name}/models/model.pt"))


def test_a_checkpoint_resumes_with_the_shipped_config(capsys):
    monai.bundle.run(
        "training",
        config_file=str(BUNDLES / "coarse_unetr/configs/train.json"),
        dataset_dir="ct",
        output_dir="interrupted",
        resume=True,
        epochs=2,
        **CHECKPOINT_OVERRIDES,
    )
    printed = capsys.readouterr().out
    assert "epoch 2 " in printed
    assert "epoch 1 " not in printed


def assert_edit_and_exclusion_are_kept(edited_mask):
    assert Path("out/a/a_seg.nii.gz").read_bytes() == edited_mask
    (spleen,) = read_rows("out/volumes.csv", scan="a", label="1")
    assert spleen["edited"] == "yes"
    expected_ml = (read_mask("out/a/a_seg.nii.gz") == 1).sum() * 0.027
    assert float(spleen["volume_ml"]) == pytest.approx(expected_ml, abs=0.01)
    (excluded,) = read_rows("out/volumes.csv", scan="b")
    assert excluded["status"] == "excluded"
    assert excluded["cause"] == "motion artefact"
    assert len(read_rows("out/volumes.csv", scan="c")) == 13


def test_an_output_directory_is_measured_again():
    edited_mask = Path("out/a/a_seg.nii.gz").read_bytes()
    assert main(["measure", "out"]) == 0
    assert_edit_and_exclusion_are_kept(edited_mask)

    image = nib.load("out/c/c_seg.nii.gz")
    labels = np.asarray(image.dataobj)
    nib.save(nib.Nifti1Image(labels * (labels != 6), image.affine), "out/c/c_seg.nii.gz")
    assert not measure("out").failures
    assert float(read_rows("out/volumes.csv", scan="c", label="6")[0]["volume_ml"] or 0) == 0
    assert_edit_and_exclusion_are_kept(edited_mask)


def test_an_output_directory_is_scored():
    assert main(["score", "out", "ct/labels", "-o", "scores"]) == 0
    liver_dice = {
        row["scan"]: row["dice"]
        for row in score("out", "ct/labels").cases
        if row["structure"] == "liver"
    }
    assert liver_dice["a"] == 0
    assert liver_dice["c"] > 0.7


def test_a_further_run_into_an_output_directory_keeps_the_edit_and_the_exclusion():
    edited_mask = Path("out/a/a_seg.nii.gz").read_bytes()
    image = nib.load(CT_SCAN)
    nib.save(image.slicer[1:], "ct/images/d.nii")
    assert main(["abdomen", "ct/images", "-o", "out"]) == 0
    assert_edit_and_exclusion_are_kept(edited_mask)
    assert len(read_rows("out/volumes.csv", scan="d")) == 13
    assert json.loads(Path("out/c/report.json").read_text())["scan"] == "c"

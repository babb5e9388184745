"""MONAI Label's built-in `BundleInferTask` returns the command's result."""

import json
import subprocess
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from shared_ops.bundling import Bundle
from shared_ops.bundling.export import rewrite_bundle
from shared_ops.bundling.shipped import ABDOMEN, COARSE
from shared_ops.io.reader import read_labels, read_volume
from shared_ops.workflows.segment import segment
from tests.ecosystem.pages import read_code_blocks, run_script
from tests.helpers import BUNDLES, HEAD_FIRST, ROOT, get_mask_path, load_json, run_config
from tests.toy_mri import generate_head

GENERATOR = BUNDLES / "cddgan_disentangle"
LABEL_IDS = list(range(130, 0, -10))


@pytest.fixture(scope="module")
def requests(small, toy_unet, tmp_path_factory):
    """By name, the bundle, the scan and the task's output. One process serves them all."""
    directory = tmp_path_factory.mktemp("stock_task")
    ct_path = directory / "ct.nii.gz"
    nib.save(nib.load(small.path).as_reoriented(HEAD_FIRST), ct_path)
    head_path = directory / "head.nii.gz"
    image, _, affine = generate_head(2)
    nib.save(nib.Nifti1Image(image, affine).as_reoriented(HEAD_FIRST), head_path)
    rewrite_bundle(Bundle(COARSE), directory / "renumbered", {"label_ids": LABEL_IDS})
    requests = {
        "coarse": (COARSE, ct_path, directory / "coarse.nii.gz"),
        "cascade": (ABDOMEN, ct_path, directory / "cascade.nrrd"),
        "renumbered": (directory / "renumbered", ct_path, directory / "renumbered.nii.gz"),
        "head": (toy_unet, head_path, directory / "sides.nii.gz"),
        "generator": (GENERATOR, head_path, directory / "translated.nii.gz"),
    }
    script = Path(__file__).with_name("stock_task.py")
    argument = json.dumps(list(requests.values()), default=str)
    subprocess.run([ROOT / ".venv-label/bin/python", script, argument], check=True, timeout=600)
    return requests


@pytest.mark.parametrize("name", ["coarse", "cascade", "renumbered", "head"])
def test_the_mask_equals_the_commands(requests, name, tmp_path):
    bundle_root, scan_path, output_path = requests[name]
    segment(scan_path, tmp_path, bundle_root)
    expected = read_labels(get_mask_path(tmp_path, scan_path.name.removesuffix(".nii.gz")))
    actual = read_labels(output_path)
    assert actual.grid.matches(expected.grid)
    assert len(np.unique(expected.array)) > 4
    # The command folds batch normalisation into the convolutions, which rounds differently.
    assert (
        np.count_nonzero(actual.array != expected.array) < 0.01 * expected.array.astype(bool).sum()
    )


@pytest.mark.parametrize(("name", "liver_id"), [("cascade", 6), ("renumbered", 80)])
def test_the_label_names_have_the_ids_of_the_mask(requests, name, liver_id):
    assert load_json(Path(f"{requests[name][2]}.json"))["liver"] == liver_id


def test_the_manuals_datalist_override_segments_the_scan(work_directory):
    run_script(read_code_blocks("model-zoo.md", BUNDLE=COARSE, SCAN="ct.nii.gz")[3], work_directory)
    assert read_labels(get_mask_path(work_directory / "out", "ct")).array.any()


def test_the_translated_image_equals_that_of_the_bundle(requests, tmp_path):
    _, scan_path, output_path = requests["generator"]
    run_config(GENERATOR, "run", "inference", dataset_dir=scan_path, output_dir=tmp_path)
    expected = read_volume(tmp_path / "head_as_original.nii.gz")
    actual = read_volume(output_path)
    assert actual.grid.matches(expected.grid)
    np.testing.assert_allclose(actual.array, expected.array, atol=0.02)

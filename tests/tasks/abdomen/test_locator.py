import json

import nibabel as nib
import numpy as np
import pytest
import torch

from shared_ops.bundling import Bundle
from shared_ops.bundling.shipped import COARSE
from shared_ops.inferers import CoarseInferer
from shared_ops.io.reader import read_volume
from shared_ops.tasks.abdomen.locator import fit_line
from shared_ops.workflows.segment import segment
from tests.helpers import (
    BUNDLES,
    REAL_DATA,
    load_json,
    needs_real_data,
    run_config,
    save_nifti,
    train_ct,
)


def test_the_line_fit_ignores_outliers():
    heights = np.random.default_rng(0).uniform(-6, 6, 200)
    heights[80:150] = 0.12 * np.arange(70) - 4
    line = fit_line(heights)
    assert line.predict_height([80, 130]) == pytest.approx([-4, 2], abs=0.1)
    assert line.support >= 70


class ThresholdNetwork(torch.nn.Module):
    """Segments bright voxels as one organ, and records the slice count of each input."""

    def __init__(self):
        super().__init__()
        self.slice_counts = []

    def forward(self, image):
        self.slice_counts.append(image.shape[-1])
        return torch.cat([torch.zeros_like(image), 50 * (image - 0.5)], 1)


@pytest.mark.parametrize(("top", "expected_counts"), [(130, [70]), (220, [70, 115, 215])])
def test_the_slice_range_expands_while_an_organ_touches_its_end(top, expected_counts):
    image = torch.zeros(12, 12, 300)
    network = ThresholdNetwork()
    image[4:8, 4:8, 110:top] = 200
    inferer = CoarseInferer(
        [-115, 250], [3] * 3, [400] * 3, 0, 15, locator=lambda *_: slice(100, 140)
    )
    assert torch.equal(inferer(image[None, None], network)[0, 0], (image > 0).float())
    assert network.slice_counts == expected_counts


def test_a_head_is_rejected_despite_a_false_liver(tmp_path):
    radius = np.linalg.norm(np.indices((66, 80, 60)).T / [32.5, 39.5, 29.5] - 1, axis=-1).T * 1.3
    noise = np.random.default_rng(0).normal(0, 3, radius.shape)
    head = np.select([radius < 0.9, radius < 1, radius < 1.05], [35, 900, -80], -1000) + noise
    path = save_nifti(tmp_path / "head.nii", head.astype(np.int16), np.diag([3, 3, 3, 1]))
    result = segment(path, tmp_path / "out")
    assert result.failures[path].startswith(f"{path}: shows no abdomen")
    assert not (tmp_path / "out").exists()


@needs_real_data
def test_real_scans_without_abdomen_are_rejected_and_a_thin_abdominal_slab_is_not(tmp_path):
    scan = nib.load(REAL_DATA / "pairs" / "kits_00000" / "noncontrast.nii.gz")
    for name, slices in {
        "pelvis": np.s_[:26],
        "thin_pelvis": np.s_[:9],
        "kidneys": np.s_[56:63],
    }.items():
        nib.save(scan.slicer[::2, ::2, slices], tmp_path / f"{name}.nii")
    head = REAL_DATA / "formats" / "dicom_gantry_tilt" / "expected.nii.gz"
    result = segment([tmp_path, head], tmp_path / "out")
    assert [path.name for path in result.results] == ["kidneys.nii"]
    assert all("shows no abdomen" in cause for cause in result.failures.values())
    assert "below it" in result.failures[tmp_path / "pelvis.nii"]


@needs_real_data
def test_the_located_range_contains_the_organs_and_excludes_the_pelvis():
    bundle = Bundle(COARSE, device="cpu")
    scan, ground_truth = (
        read_volume(REAL_DATA / "btcv" / kind / "btcv_0036.nii.gz") for kind in ("images", "labels")
    )
    image = bundle.get("to_working_grid")({"scan": scan})["image"][0]
    slices = bundle.get("inferer").locator(image, [3] * 3)
    (organs,) = np.nonzero(np.isin(ground_truth.array, [1, 2, 3, 6]).any((0, 1)))
    assert 50 < slices.start < organs[0]
    assert organs[-1] < slices.stop


def test_training_enables_the_checks_only_for_an_accurate_network(dataset, new_coarse, tmp_path):
    start = {"initial_weights": COARSE / "models" / "model.pt", "learning_rate": 0}
    accurate = train_ct("coarse_unetr", dataset, tmp_path, freeze_norm_after=0, **start)
    assert [Bundle(root).get("inferer").min_confidence for root in (new_coarse, accurate)] == [
        0,
        0.9,
    ]
    assert load_json(accurate / "configs" / "train.json")["sure_probability"] == 0


def test_a_bundle_for_another_task_has_no_locator():
    assert Bundle(COARSE).get("inferer").locator
    for overrides in ({"modality": "MRI"}, {"labels": ["brain"]}, {"window": [0, 80]}):
        assert Bundle(COARSE, **overrides).get("inferer").locator is None


def test_the_regressor_trains_and_is_calibrated_into_a_new_bundle(phantom, tmp_path):
    case = {"image": str(phantom[0]), "label": str(phantom[1])}
    nib.save(nib.load(phantom[0]), tmp_path / "copy.nii")
    lists = {"training": [case], "validation": [case | {"image": "copy.nii"}]}
    (tmp_path / "split.json").write_text(json.dumps(lists))
    settings = {"epochs": 1, "steps_per_epoch": 10, "batch_size": 1, "track": False}
    settings |= {"dataset_dir": tmp_path, "output_dir": tmp_path / "run"}
    run_config("coarse_unetr", "training", "train", "body_part", **settings)
    new_bundle = tmp_path / "run" / "bundle"
    shipped, trained = (
        Bundle(root).get_stages("body_part", "coarse")
        for root in (BUNDLES / "coarse_unetr", new_bundle)
    )
    assert trained["coarse"].provenance == shipped["coarse"].provenance
    assert trained["body_part"].provenance["sha256"] != shipped["body_part"].provenance["sha256"]
    assert trained["body_part"].weights["calibration"][0] < 0
    scores = load_json(new_bundle / "configs" / "metadata.json")["provenance"]["body_part"][
        "scores"
    ]
    assert scores["val_line_mm"] > shipped["body_part"].provenance["scores"]["val_line_mm"]

import json
import shutil

import numpy as np
import pytest
from monai.apps.auto3dseg import AlgoEnsembleBestN

from shared_ops.datasets.labelled_dataset import read_labelled_dataset
from shared_ops.ecosystem.auto3dseg import InferClass
from shared_ops.ecosystem.auto3dseg_classes import merge_labels, parse_classes
from shared_ops.metrics.overlap import compute_binary_dice
from shared_ops.utils.errors import UsageError
from tests.helpers import load_array, save_nifti

REGIONS = [{"name": "whole", "index": [1, 2]}, {"name": "tail", "index": [2]}]


def create_inferer(bundle, directory, source):
    """Lay out `directory` as that of a trained fold."""
    shutil.copytree(bundle, directory / "bundle")
    (directory / "configs").mkdir()
    config_path = directory / "configs" / "hyper_parameters.yaml"
    config_path.write_text(json.dumps({"source": source}))
    return InferClass([str(config_path)], "cpu")


def test_both_notations_give_the_same_classes():
    source = {"class_names": ["whole", "tail"], "class_index": [[1, 2], 2], "sigmoid": True}
    assert parse_classes(source) == {"whole": {1, 2}, "tail": {2}}
    assert parse_classes({"class_names": REGIONS, "sigmoid": True}) == parse_classes(source)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"class_names": REGIONS}, "needs `sigmoid: true`"),
        ({"class_names": ["a"], "class_index": [[1], [2]]}, "needs 2 distinct names"),
        ({"class_index": [[0, 1]]}, "from 1 to 255"),
        ({"class_names": [{"name": "a"}]}, "needs a name and an index"),
    ],
)
def test_invalid_classes_are_refused(source, message):
    with pytest.raises(UsageError, match=message):
        parse_classes(source)


def test_ids_of_the_same_classes_are_merged_and_others_are_dropped(dataset, tmp_path):
    task = read_labelled_dataset(dataset)
    classes = {"organs": {2, 3, 6}, "liver": {6}}
    merged = merge_labels(task, classes, tmp_path)
    assert merged.names == {2: "organs", 6: "organs_and_liver"}
    for section in ("training", "validation"):
        labels = load_array(getattr(task, section)[0]["label"])
        expected = 2 * np.isin(labels, (2, 3)) + 6 * (labels == 6)
        assert np.array_equal(load_array(getattr(merged, section)[0]["label"]), expected)


def test_sigmoid_gives_one_channel_per_class(toy_unet, crops, tmp_path):
    inferer = create_inferer(toy_unet, tmp_path, {"class_names": REGIONS, "sigmoid": True})
    probabilities = inferer.infer({"image": str(crops / "images" / "s7.nii")})
    masks = AlgoEnsembleBestN().ensemble_pred([probabilities], sigmoid=True).numpy()
    ground_truth = load_array(crops / "labels" / "s7.nii")
    for mask, expected in zip(masks, (ground_truth > 0, ground_truth == 2), strict=True):
        assert compute_binary_dice(mask.astype(np.uint8), expected.astype(np.uint8)) > 0.7


def test_refused_scan_raises_with_its_cause(toy_unet, tmp_path):
    path = save_nifti(tmp_path / "blank.nii", np.zeros((32, 48, 32), np.float32))
    with pytest.raises(UsageError, match=r"blank\.nii: blank"):
        create_inferer(toy_unet, tmp_path, {}).infer({"image": str(path)})

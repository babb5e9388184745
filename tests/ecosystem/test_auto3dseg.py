import json

import nibabel as nib
import numpy as np
import pytest

from shared_ops.bundling.shipped import ABDOMEN
from shared_ops.metrics.overlap import compute_binary_dice
from tests.ecosystem.pages import read_code_blocks, run_script
from tests.helpers import HEAD_FIRST, load_array, load_json


@pytest.mark.parametrize("modality", ["MRI", "CT"])
def test_auto_runner_trains_two_folds_and_writes_an_ensembles_masks(
    modality, request, work_directory
):
    data = request.getfixturevalue("crops" if modality == "MRI" else "dataset")
    lists = load_json(data / "split.json")
    test_images = {key: nib.load(data / path) for key, path in lists["validation"][0].items()}
    for key, image in test_images.items():
        nib.save(image.as_reoriented(HEAD_FIRST), work_directory / f"unseen_{key}.nii.gz")
    folds = [case | {"fold": index % 2} for index, case in enumerate(lists["training"])]
    testing = [{"image": str(work_directory / "unseen_image.nii.gz")}]
    (work_directory / "folds.json").write_text(json.dumps({"training": folds, "testing": testing}))
    training_options = '"steps": 200' if modality == "MRI" else f'"steps": 2, "start": "{ABDOMEN}"'
    replacements = {'"steps": 4000': training_options}
    if modality == "CT":
        classes = '"class_names": ["left_kidney", "liver"], "class_index": [[3], [6]]'
        replacements['"folds.json"'] = f'"folds.json", {classes}'
    run_script(
        *read_code_blocks("auto3dseg.md", DATA=data, MRI=modality, **replacements), work_directory
    )

    trained = {path.parent.name for path in work_directory.glob("work/*/progress.yaml")}
    models = ("cascade", "unet") if modality == "MRI" else ("cascade",)
    assert trained == {f"{model}_{fold}" for model in models for fold in (0, 1)}
    (mask,) = work_directory.rglob("unseen_image_ensemble.nii.gz")
    assert np.allclose(
        nib.load(mask).affine, nib.load(work_directory / "unseen_image.nii.gz").affine
    )
    ground_truth = load_array(work_directory / "unseen_label.nii.gz")
    if modality == "CT":
        ground_truth = ground_truth * np.isin(ground_truth, (3, 6))
    assert set(np.unique(load_array(mask))) == set(np.unique(ground_truth))
    assert compute_binary_dice(load_array(mask).astype(np.uint8), ground_truth) > 0.7

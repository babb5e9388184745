import nibabel as nib
import numpy as np

from shared_ops.bundling.shipped import ABDOMEN_MRI
from shared_ops.metrics.overlap import compute_dice
from shared_ops.workflows.segment import segment
from tests.helpers import get_mask_path, load_array, load_csv, load_json, save_nifti, train_ct

LARGE_ORGAN_INDICES = [0, 1, 2, 5]


def test_a_t2_like_scan_is_segmented_and_its_mirror_image_is_refused(phantom, tmp_path):
    hu, labels = map(load_array, phantom)
    affine = nib.load(phantom[0]).affine
    image = np.interp(hu, (-200, -100, 40, 250), (0, 60, 220, 100))
    # Spleen, kidneys, gallbladder and liver, as in fat-suppressed T2.
    for label_id, intensity in {1: 650, 2: 750, 3: 750, 4: 1000, 6: 280}.items():
        image[labels == label_id] += intensity - 220
    image = image.astype(np.float32)
    save_nifti(tmp_path / "in" / "t2.nii", image, affine)
    save_nifti(tmp_path / "in" / "mirrored.nii", image[::-1], affine)
    result = segment(tmp_path / "in", tmp_path / "out", ABDOMEN_MRI)
    scores = compute_dice(load_array(get_mask_path(tmp_path / "out", "t2")), labels, 13)
    assert scores[LARGE_ORGAN_INDICES].min() > 0.85
    (cause,) = result.failures.values()
    assert "the liver is on the left" in cause
    rows = [row for row in load_csv(tmp_path / "out" / "volumes.csv") if row["scan"] == "t2"]
    assert [(row["label"], row["phase"]) for row in rows] == [(label, "") for label in "1236"]


def test_the_mri_overlay_trains_an_mr_bundle_on_ct(dataset, tmp_path):
    bundle = train_ct("coarse_unetr", dataset, tmp_path, "mri")
    assert load_json(bundle / "configs" / "inference.json")["modality"] == "MR"
    scores = load_json(bundle / "configs" / "metadata.json")["provenance"]["coarse"]["scores"]
    assert "val_random_contrast_dice" in scores

import numpy as np
import torch
from scipy import ndimage

from shared_ops.bundling import Bundle
from shared_ops.bundling.weights import read_weights
from shared_ops.ecosystem.served_model import ServedModel, Submission
from tests.helpers import load_array, save_nifti

OPTIONS = {"steps": 10, "track": False, "device": "cpu"}


def write_submission(crops, index, directory):
    """A dilated mask, stored as Slicer numbers it: with other segments in front."""
    labels = ndimage.grey_dilation(load_array(crops / "labels" / f"s{index}.nii"), 3)
    path = save_nifti(directory / f"s{index}.nii.gz", np.uint8([0, 2, 3])[labels])
    names = enumerate(["liver", "anterior", "posterior"], start=1)
    metadata = {"label_info": [{"name": name, "idx": value} for value, name in names]}
    return Submission(str(crops / "images" / f"s{index}.nii"), str(path), metadata)


def test_earlier_rounds_do_not_affect_the_weights(toy_unet, crops, tmp_path):
    submissions = [write_submission(crops, index, tmp_path) for index in (0, 1)]
    once = ServedModel(toy_unet, tmp_path / "once")
    assert once.fine_tune(submissions, **OPTIONS).unused == {}
    repeated = ServedModel(toy_unet, tmp_path / "repeated")
    repeated.fine_tune(submissions[:1], **OPTIONS | {"steps": 4})
    repeated.fine_tune(submissions, **OPTIONS)
    assert repeated.fine_tune(submissions, **OPTIONS).bundle is None
    assert len(repeated.versions) == 3
    weights = [read_weights(Bundle(model.versions[-1]).weights_path) for model in (once, repeated)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)

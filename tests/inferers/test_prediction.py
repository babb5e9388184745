from types import SimpleNamespace

import pytest
import torch

from shared_ops.bundling import Bundle
from shared_ops.bundling.shipped import COARSE, HIPPOCAMPUS
from shared_ops.inferers import CoarseInferer
from shared_ops.inferers.prediction import InputRejectedError, Predictor
from shared_ops.inferers.scans import add_prediction
from shared_ops.phantom.crops import generate_crop
from shared_ops.runtime.device import get_fastest_dtype
from shared_ops.transforms.scan_item import ScanItem
from shared_ops.utils.image_errors import ImageError
from tests.helpers import save_nifti


def test_the_predictor_applies_autocast_and_disables_gradients():
    output = Predictor(torch.nn.Linear(2, 2))(torch.ones(1, 2))
    assert output.dtype == get_fastest_dtype(torch.device("cpu"))
    assert not output.requires_grad


def test_a_failed_check_of_the_locator_is_an_image_error():
    def reject_input(data):
        raise InputRejectedError(f"{data.statistics.volumes_ml[0]:g} ml in {data.located_mm} mm")

    def locate_region(image, spacing):
        return slice(2, 6)

    locate_region.checks = [reject_input]
    inferer = CoarseInferer(
        (0, 1), (10, 10, 10), (8, 8, 8), 0, None, locator=locate_region, sure_probability=0.9
    )
    item = {"image": torch.ones(1, 8, 8, 8), "scan": SimpleNamespace(path="ct.nii")}
    with pytest.raises(ImageError, match=r"^ct\.nii: 512 ml in 40 mm$"):
        add_prediction(item, inferer, lambda batch: torch.cat([-batch, batch], 1))


@pytest.mark.parametrize("root", [COARSE, HIPPOCAMPUS], ids=["abdomen", "hippocampus"])
def test_scan_item_documents_each_key_of_the_pipeline(root, small, tmp_path):
    path = small.path if root == COARSE else save_nifti(tmp_path / "t1.nii", generate_crop(0)[0])
    bundle = Bundle(root, device="cpu", min_ml=0, min_probability=0)
    item = bundle.get("preprocessing")({"image": path})
    item = add_prediction(item, bundle.get("inferer"), bundle.get("network"))
    assert bundle.get("postprocessing")(item).keys() <= ScanItem.__annotations__.keys()

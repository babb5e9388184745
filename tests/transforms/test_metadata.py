import nibabel as nib
import numpy as np
import pytest
from monai.data import MetaTensor
from monai.transforms import SaveImaged

from shared_ops.bundling import Bundle
from shared_ops.bundling.shipped import COARSE
from shared_ops.inferers.scans import segment_scan
from shared_ops.io.reader import read_labels
from tests.helpers import HEAD_FIRST


@pytest.mark.parametrize("label_ids", [None, list(range(130, 0, -10))])
def test_monais_writer_saves_the_mask_on_the_grid_of_the_scan(small, tmp_path, label_ids):
    scan_path = tmp_path / "ct.nii.gz"
    nib.save(nib.load(small.path).as_reoriented(HEAD_FIRST), scan_path)
    bundle = Bundle(COARSE, device="cpu", label_ids=label_ids)
    item = bundle.get("preprocessing")({"image": scan_path})
    assert isinstance(item["image"], MetaTensor)
    np.testing.assert_allclose(item["image"].affine, item["grid"].affine)

    item["pred"] = bundle.get("inferer")(item["image"][None], bundle.get("network"))[0]
    save = SaveImaged("pred", output_dir=tmp_path, output_postfix="seg", print_log=False)
    save(bundle.get("postprocessing")(item))

    saved = read_labels(tmp_path / "ct" / "ct_seg.nii.gz")
    class_indices = segment_scan(bundle, item["scan"])
    assert class_indices.any()
    assert saved.grid.matches(item["scan"].grid)
    expected = np.array([0, *(label_ids or range(1, 14))])[class_indices]
    np.testing.assert_array_equal(saved.array, expected)

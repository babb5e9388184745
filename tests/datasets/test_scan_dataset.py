import numpy as np
import pytest

from shared_ops.datasets.scan_dataset import ScanDataset
from shared_ops.inputs.scans import find_scans
from shared_ops.utils.errors import UsageError
from tests.helpers import get_mask_path, load_array, run_config


def test_the_zoo_datalist_override_gives_the_commands_mask(small, small_mask, tmp_path):
    datalist = [{"image": str(small.path)}]
    run_config("contrastmix_refine", "run", "inference", datalist=datalist, output_dir=tmp_path)
    np.testing.assert_array_equal(load_array(get_mask_path(tmp_path, "image0")), small_mask.array)


def test_paths_and_entries_are_listed_like_dataset_dir(dataset, tmp_path):
    paths = [dataset / "image0.nii.gz", dataset / "image1.nii.gz"]
    expected = find_scans(paths, tmp_path)
    datalist = [str(paths[0]), {"image": str(paths[1]), "label": "unused.nii.gz"}]
    assert ScanDataset(datalist, dict, tmp_path).data == expected
    assert ScanDataset(expected, dict, tmp_path).data is expected


@pytest.mark.parametrize("datalist", [[], "ct.nii.gz", [{"label": "a.nii"}], [{"image": [1]}]])
def test_a_datalist_without_paths_is_rejected(datalist, tmp_path):
    with pytest.raises(UsageError, match=r"datalist.*'image': PATH"):
        ScanDataset(datalist, dict, tmp_path)

import numpy as np
import pytest

from shared_ops.ecosystem.slicer_labels import (
    convert_to_model_ids,
    format_label_names,
    read_submitted_mask,
)
from shared_ops.io.reader import read_volume
from shared_ops.utils.image_errors import ImageError
from tests.helpers import save_nifti

IDS_BY_NAME = {"left_kidney": 7, "spleen": 20, "liver": 40}


def build_label_info(**indices):
    return {"label_info": [{"name": name, "idx": index} for name, index in indices.items()]}


def convert_values(values, metadata, directory):
    path = save_nifti(directory / "mask.nii", np.tile(np.uint8(values), (2, 2, 1)))
    mask, names = read_submitted_mask(path, metadata, read_volume(path))
    return convert_to_model_ids(mask, names, IDS_BY_NAME).array[0, 0].tolist()


def test_consecutive_ids_are_a_dict_in_id_order():
    assert list(format_label_names({"b": 2, "a": 1}).items()) == [("a", 1), ("b", 2)]


def test_non_consecutive_ids_are_a_list_indexed_by_id():
    assert format_label_names({"b": 4, "a": 2}) == ["", "a", "", "b"]


@pytest.mark.parametrize(
    ("values", "metadata"),
    [
        pytest.param([1, 2], build_label_info(liver=1, spleen=2) | {"model": "m"}, id="slicer"),
        pytest.param([1, 2], build_label_info(liver=2, spleen=5) | {"model": "m"}, id="offset"),
        pytest.param([2, 3], build_label_info(x=1, Liver=2, spleen=3), id="empty unknown"),
        pytest.param([9, 3], build_label_info(liver=9, spleen=3) | {"model": "m"}, id="idx"),
        pytest.param([1, 3], build_label_info(liver=1, spleen=3, left_kidney=4), id="no model"),
        pytest.param([5, 6], {"label_names": {"liver": 5, "spleen": 6}}, id="stored"),
    ],
)
def test_submitted_values_get_the_ids_of_their_names(values, metadata, tmp_path):
    assert convert_values([0, *values], metadata, tmp_path) == [0, 40, 20]


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (build_label_info(liver=1), "voxel value 2, which label_info lacks"),
        (build_label_info(liver=1, tumour=2), "has the segment 'tumour'"),
        ({"label_info": [{"name": "liver"}]}, "needs a name and an idx"),
    ],
)
def test_unmatched_values_are_refused(metadata, message, tmp_path):
    with pytest.raises(ImageError, match=message):
        convert_values([1, 2], metadata, tmp_path)

import numpy as np
import pytest

from shared_ops.io.reader import read_volume
from shared_ops.outputs.result_ownership import compute_voxel_checksum, read_reported_scan
from shared_ops.utils.image_errors import ImageError
from tests.helpers import save_nifti
from tests.io.test_voxel_defects import CT, OUTSIDE_FIELD


def test_a_checksum_with_the_original_padding_identifies_the_scan(tmp_path):
    array = np.where(OUTSIDE_FIELD, 0, CT).astype(np.int16)
    path = save_nifti(tmp_path / "scan.nii", array)
    report = dict.fromkeys(["source", "identity"], str(path))
    report |= {"settings": {"modality": "CT"}, "orientation": "RAS"}
    report["voxel_checksum"] = compute_voxel_checksum(read_volume(path))
    assert read_reported_scan(report).array[OUTSIDE_FIELD].max() <= -1000

    array[24, 24, 15] += 1
    save_nifti(path, array)
    with pytest.raises(ImageError, match="has changed"):
        read_reported_scan(report)

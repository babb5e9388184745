import numpy as np
import pytest

from shared_ops.bundling import Bundle
from shared_ops.bundling.shipped import HIPPOCAMPUS
from shared_ops.inferers.scans import segment_scan
from shared_ops.io.reader import read_volume
from shared_ops.utils.image_errors import ImageError
from tests.helpers import save_nifti


def test_a_rejection_by_the_postprocessing_is_an_image_error(tmp_path):
    noise = np.random.default_rng(0).random((24, 24, 24), np.float32)
    scan = read_volume(save_nifti(tmp_path / "noise.nii", noise))
    with pytest.raises(ImageError, match="found no hippocampus"):
        segment_scan(Bundle(HIPPOCAMPUS, device="cpu"), scan)

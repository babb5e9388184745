from dataclasses import replace

import numpy as np
import pytest

from shared_ops.io.checks import check_intensities, check_labels
from shared_ops.io.reader import read_labels, read_volume
from shared_ops.utils.image_errors import ImageError
from tests.helpers import REAL_DATA, needs_real_data, save_nifti

NON_HU_TRANSFORMS = {
    "0..1": lambda hu: (hu + 1100) / 2000,
    "0..255": lambda hu: np.clip((hu + 125) / 400 * 255, 0, 255),
    "z-scores": lambda hu: (hu - hu.mean()) / hu.std(),
    "shifted up": lambda hu: hu + 1024,
    "shifted down": lambda hu: hu - 1024,
    "shifted, padded": lambda hu: np.where(hu < -990, -2000, hu + 1024),
    "0..255, padded": lambda hu: np.where(hu < -990, -1024, np.clip(hu + 125, 0, 255)),
    "tenfold": lambda hu: hu * 10,
}
HU_PRESERVING_TRANSFORMS = {
    "clipped": lambda hu: np.clip(hu, -125, 275),
    "padded": lambda hu: np.where(hu < -990, -32768, hu),
    "NaN outside": lambda hu: np.where(hu < -990, np.nan, hu),
}


@pytest.fixture(params=["phantom", pytest.param("real", marks=needs_real_data)])
def scan(request, phantom):
    real_path = REAL_DATA / "pairs" / "hcc_005" / "noncontrast.nii.gz"
    return read_volume(phantom[0] if request.param == "phantom" else real_path)


@pytest.mark.parametrize("transform_name", NON_HU_TRANSFORMS)
def test_non_hounsfield_values_are_rejected(scan, transform_name):
    transformed = replace(
        scan, array=NON_HU_TRANSFORMS[transform_name](scan.array.astype(np.float32))
    )
    with pytest.raises(ImageError, match="not in Hounsfield units"):
        check_intensities(transformed, "CT")
    check_intensities(transformed, "MR")


@pytest.mark.parametrize("transform_name", HU_PRESERVING_TRANSFORMS)
def test_clipped_and_padded_scans_are_accepted(scan, transform_name):
    transformed = replace(
        scan, array=HU_PRESERVING_TRANSFORMS[transform_name](scan.array.astype(np.float32))
    )
    assert check_intensities(transformed, "CT") is None


def test_a_blank_scan_is_rejected(tmp_path):
    with pytest.raises(ImageError, match="blank"):
        check_intensities(read_volume(save_nifti(tmp_path / "a.nii", np.zeros((4, 4, 4)))), "CT")


def test_labels_must_be_known_and_on_the_grid(tmp_path):
    ones = np.ones((4, 4, 4), np.uint8)
    scan = read_volume(save_nifti(tmp_path / "scan.nii", ones))
    with pytest.raises(ImageError, match=r"ids \[7\]"):
        check_labels(read_labels(save_nifti(tmp_path / "seven.nii", 7 * ones)), scan, [1, 2])
    with pytest.raises(ImageError, match="not on the grid"):
        check_labels(
            read_labels(save_nifti(tmp_path / "b.nii", ones, np.diag([-1, 1, 1, 1]))), scan, [1]
        )

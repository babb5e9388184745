import numpy as np
import pytest
import torch
from nibabel.affines import apply_affine, from_matvec
from scipy.spatial.transform import Rotation

from shared_ops.io.reader import read_volume
from shared_ops.registration.brain_affine import BrainFit
from shared_ops.registration.brain_template import LEFT_HIPPOCAMPUS
from shared_ops.registration.head import check_head_size, find_brain
from shared_ops.transforms import ToCropsd
from shared_ops.utils.image_errors import ImageError
from tests.helpers import save_nifti
from tests.toy_mri import generate_head


@pytest.fixture(scope="module")
def head():
    image, _, affine = generate_head(2.5, skull=True)
    return image, affine


def compute_crop_grids(tmp_path, image, affine):
    scan = read_volume(save_nifti(tmp_path / "head.nii", image, affine))
    return ToCropsd([1, 1, 1], [40, 56, 42], "cpu")({"scan": scan})["grids"]


@pytest.mark.parametrize(("angles", "size"), [((5, 0, -4), 1.0), ((-38, 12, 22), 0.8)])
def test_both_sides_are_located_in_any_pose_and_the_right_is_mirrored(head, tmp_path, angles, size):
    rotation = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
    pose = from_matvec(size * rotation, (200, -90, 35))
    shading = np.linspace(0.5, 1.5, head[0].shape[1], dtype=np.float32)[:, None]
    grids = compute_crop_grids(tmp_path, head[0] * shading, pose @ head[1])
    for grid, sign in zip(grids, (1, -1), strict=True):
        centre = apply_affine(pose, LEFT_HIPPOCAMPUS * (sign, 1, 1))
        assert np.linalg.norm(grid.corners.mean(0) - centre) < 3
        assert np.allclose(grid.affine[:3, :3] / grid.spacing, rotation * (sign, 1, 1), atol=0.06)


def test_a_head_with_an_inverted_header_is_rejected(head, tmp_path):
    with pytest.raises(ImageError, match=r"head\.nii: found no hippocampi.*orientation"):
        compute_crop_grids(tmp_path, head[0][::-1, :, ::-1], head[1])


def test_a_scan_that_ends_above_the_hippocampi_is_rejected(head, tmp_path):
    with pytest.raises(ImageError, match="left hippocampus lies outside the scan"):
        compute_crop_grids(tmp_path, head[0][:, :, 40:], head[1])


@pytest.mark.parametrize("scale", [0.55, 0.9, 1.2])
def test_a_head_of_implausible_size_is_registered_and_reported(head, tmp_path, scale):
    zoom = np.diag([scale, scale, scale, 1])
    scan = read_volume(save_nifti(tmp_path / "head.nii", head[0], zoom @ head[1]))
    fit = find_brain(scan, torch.from_numpy(scan.array))
    assert np.allclose(fit.affine[:3, :3], zoom[:3, :3], atol=0.05)
    reasons = check_head_size(fit)
    assert [reason.split(":")[0] for reason in reasons] == ["implausible size"] * (scale != 0.9)


def test_a_head_that_is_stretched_along_one_axis_is_reported():
    (reason,) = check_head_size(BrainFit(np.diag([0.9, 0.9, 1.17, 1]), 0.6, 1))
    assert "1.00 to 1.30 times" in reason


@pytest.mark.parametrize(
    ("shape", "mm", "cause"),
    [
        ((54, 54, 54), 3, "found no hippocampi"),
        ((210, 20, 20), 3, "limit"),
        ((40, 40, 9), 1, "thin"),
    ],
)
def test_noise_and_invalid_extents_are_rejected(tmp_path, shape, mm, cause):
    noise = np.random.default_rng(0).random(shape, np.float32)
    with pytest.raises(ImageError, match=cause):
        compute_crop_grids(tmp_path, noise, np.diag([mm, mm, mm, 1.0]))

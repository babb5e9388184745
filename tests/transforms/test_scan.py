from dataclasses import replace

import numpy as np
import pytest
import torch

from shared_ops.images.geometry import Grid, make_working_grid
from shared_ops.io.reader import read_volume
from shared_ops.transforms import ToScanGridd, ToWorkingGridd
from shared_ops.transforms import scan as scan_transforms
from tests.helpers import save_nifti


def test_boundaries_have_sub_voxel_precision(tmp_path):
    scan = read_volume(
        save_nifti(tmp_path / "a.nii", np.zeros((40, 40, 40)), np.diag([-1, 1, 1, 1]))
    )
    grid = make_working_grid(scan.grid, (4, 4, 4))

    def compute_depth(target):
        """Return the signed distance into a sphere, which is off centre to detect a flip."""
        points = (
            np.moveaxis(np.indices(target.shape), 0, -1) @ target.affine[:3, :3].T
            + target.affine[:3, 3]
        )
        return 11 - np.linalg.norm(points - (-15, 21, 18), axis=-1)

    pred = np.stack([5 * (compute_depth(grid) > 0), np.abs(compute_depth(grid) / 6).clip(max=1)])
    item = {"pred": torch.from_numpy(pred).float(), "grid": grid, "scan": scan}
    labels = ToScanGridd()(item)["pred"][0].numpy()
    assert (labels[compute_depth(scan.grid) > 0.5] == 5).all()
    assert (labels[compute_depth(scan.grid) < -0.2] == 0).all()


def test_padding_and_nan_become_air_without_modifying_the_scan(tmp_path):
    voxels = np.full((4, 4, 4), 100, np.float32)
    voxels[0] = -32768
    voxels[2] = np.nan
    scan = read_volume(save_nifti(tmp_path / "a.nii", voxels))
    image = ToWorkingGridd((-100, 200), (2, 2, 2), "cpu")({"scan": scan})["image"]
    assert image.eq(0).all()
    np.testing.assert_array_equal(scan.array, voxels)


@pytest.mark.parametrize("spacing", [(1.5, 1.5, 1.2), (4, 4, 7)])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_a_scan_resampled_in_slabs_equals_one_resampled_whole(small, monkeypatch, spacing, order):
    grid = Grid(small.array.transpose(order).shape, small.grid.affine[:, [*order, 3]])
    scan = replace(small, array=small.array.transpose(order), grid=grid)
    arguments = (scan, make_working_grid(grid, spacing), (-115, 250), "cpu")
    expected = scan_transforms.resample_scan(*arguments)
    monkeypatch.setattr(scan_transforms, "_SLAB_VOXELS", 3000)
    assert torch.allclose(scan_transforms.resample_scan(*arguments), expected, atol=1e-3)

import tempfile
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nibabel.affines import apply_affine, from_matvec
from scipy.spatial.transform import Rotation

from shared_ops.images.geometry import Grid, make_ras_grid, remove_shear
from shared_ops.io.dicom.discovery import read_export
from shared_ops.io.reader import get_source_signature, read_volume
from shared_ops.phantom.dicom import write_series
from shared_ops.utils.image_errors import ImageError

VOXELS = np.arange(6 * 7 * 8, dtype=np.int16).reshape(6, 7, 8)
GRID = make_ras_grid(VOXELS.shape, (0.7, 0.9, 3))


@st.composite
def tilted_grids(draw):
    rotation = Rotation.from_rotvec(draw(st.tuples(*[st.floats(-3, 3)] * 3))).as_matrix()
    axes = np.diag(draw(st.tuples(*[st.floats(0.5, 5)] * 3)))
    axes[1, 2] = axes[2, 2] * draw(st.sampled_from([0, 0.2, -0.5]))
    axes[:, 2] *= draw(st.sampled_from([1, -1]))
    origin = draw(st.tuples(*[st.floats(-500, 500)] * 3))
    return Grid(VOXELS.shape, from_matvec(rotation @ axes, origin))


@given(tilted_grids())
def test_round_trip_preserves_voxel_positions(grid):
    with tempfile.TemporaryDirectory() as directory:
        write_series(VOXELS, grid, Path(directory))
        volume = read_volume(directory)
    source_indices = np.transpose(np.unravel_index(volume.array.ravel(), VOXELS.shape))
    positions = apply_affine(volume.grid.affine, np.indices(VOXELS.shape).reshape(3, -1).T)
    assert np.allclose(positions, apply_affine(grid.affine, source_indices), atol=0.01)


@given(tilted_grids())
def test_remove_shear_covers_the_sheared_grid(grid):
    orthogonal = remove_shear(grid)
    centres = np.indices(grid.shape).reshape(3, -1).T
    indices = apply_affine(np.linalg.inv(orthogonal.affine) @ grid.affine, centres)
    assert not orthogonal.is_sheared
    assert np.allclose(indices[:, 2], centres[:, 2], atol=1e-6)
    assert indices.min() > -0.501
    assert np.all(indices.max(0) < np.subtract(orthogonal.shape, 0.499))


@pytest.mark.parametrize(("index", "byte_count"), [(3, -30), (3, 200), (0, 200), (7, 0), (7, -30)])
def test_error_names_a_truncated_slice_at_any_index(tmp_path, index, byte_count):
    file = write_series(VOXELS, GRID, tmp_path)[index]
    file.write_bytes(file.read_bytes()[:byte_count])
    with pytest.raises(ImageError, match=f"{file.name}: truncated"):
        read_volume(tmp_path)


def test_error_names_the_slices_around_a_gap(tmp_path):
    files = write_series(VOXELS, GRID, tmp_path)
    files[4].unlink()
    with pytest.raises(ImageError, match=f"6 mm between {files[3].name} and {files[5].name}"):
        read_volume(tmp_path)


def test_rescale_is_applied_per_slice(tmp_path):
    file = write_series(VOXELS, GRID, tmp_path)[5]
    previous = get_source_signature(tmp_path)
    image = pydicom.dcmread(file)
    image.RescaleSlope = 0.5
    image.save_as(file)
    array = read_volume(tmp_path).array
    assert np.array_equal(array[..., 5], (VOXELS[..., 5] + 1024) / 2 - 1024)
    assert np.array_equal(array[..., :5], VOXELS[..., :5])
    assert get_source_signature(tmp_path) != previous


def test_a_zip_is_read_without_extraction_for_any_member_name(tmp_path):
    files = write_series(VOXELS, GRID, tmp_path / "series")
    archive = tmp_path / "deep" / "study.ZIP"
    archive.parent.mkdir()
    with ZipFile(archive, "w") as zip_file:
        for file in files:
            zip_file.writestr(f"../../{file.name}", file.read_bytes())
            zip_file.writestr(f"__MACOSX/._{file.name}", "resource fork")
        zip_file.writestr("README.txt", "viewer")
    previous = set(tmp_path.rglob("*"))
    assert np.array_equal(read_volume(archive).array, VOXELS)
    assert set(tmp_path.rglob("*")) == previous


def test_each_series_of_a_mixed_directory_is_read_by_its_path(tmp_path):
    for number in (2, 3):
        write_series(VOXELS + number, GRID, tmp_path, SeriesNumber=number)
    with pytest.raises(ImageError, match="contains 2 DICOM series; choose one"):
        read_volume(tmp_path)
    assert [read_volume(series.path).array.min() for series in read_export(tmp_path).series] == [
        2,
        3,
    ]

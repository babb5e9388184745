from pathlib import Path

import numpy as np
import pytest

from shared_ops.images.geometry import make_ras_grid
from shared_ops.io.field_of_view import find_field_of_view, sample_field_of_view
from shared_ops.io.volume import Volume, make_nifti_header


def sample_volume(values, labels):
    grid = make_ras_grid(values.shape, (3, 3, 3))
    scan = Volume(values, grid, Path("ct.nii"), make_nifti_header(grid))
    return sample_field_of_view(scan, labels, find_field_of_view(scan, -115))


def make_labels(positions):
    labels = np.zeros((30, 30, 30), np.uint8)
    labels[tuple(np.transpose(positions))] = range(1, len(positions) + 1)
    return labels


@pytest.fixture
def values():
    return np.random.default_rng(0).normal(40, 10, (30, 30, 30)).astype(np.float32)


@pytest.mark.parametrize("padding", [-3024, -1024, -1000, -125, 0, 3071, np.nan])
def test_faces_blank_slices_and_padding_of_any_value_are_edges(values, padding):
    values[..., 25:] = -1024
    values[20:, 20:, :25] = padding
    labels = make_labels([(0, 9, 9), (1, 9, 9), (9, 9, 24), (9, 9, 23), (19, 25, 9), (18, 25, 9)])
    field_of_view = sample_volume(values, labels)
    assert field_of_view.grid.shape == (30, 30, 25)
    assert field_of_view.find_labels_near_edge(0) == {1, 3, 5}
    assert field_of_view.find_labels_near_edge(3, axes=(2,)) == {3, 4}


def test_gas_with_the_padding_value_is_no_edge(values):
    values[20:, 20:] = -1024
    values[10:15, 10:15] = -1024
    assert sample_volume(values, make_labels([(9, 12, 9)])).find_labels_near_edge(0) == set()


def test_clipped_lung_that_reaches_a_face_is_no_edge(values):
    values[20:, 20:] = -125
    values[:15, :, 20:] = -125
    assert sample_volume(values, make_labels([(9, 9, 19)])).find_labels_near_edge(0) == set()

from itertools import product
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from nibabel.affines import apply_affine, from_matvec

from shared_ops.images.filters import apply_gaussian_blur
from shared_ops.images.geometry import make_ras_grid
from shared_ops.registration import Deformation
from shared_ops.registration.affine import fit_affine
from shared_ops.registration.deformable import enforce_inverse_consistency
from shared_ops.registration.descriptors import compute_mind_ssc
from shared_ops.registration.search import compute_displacement_costs, find_best_shifts
from shared_ops.registration.tree import build_spanning_forest, regularise_shifts


def generate_noise(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def test_descriptors_ignore_brightness_and_contrast_but_not_structure():
    image = generate_noise(12, 12, 12)
    descriptors = compute_mind_ssc(image, 2)
    assert descriptors.shape == (12, 6, 6, 6)
    torch.testing.assert_close(
        compute_mind_ssc(0.9 - 0.6 * image, 2), descriptors, atol=2e-3, rtol=0
    )
    assert (compute_mind_ssc(image.flip(0), 2) - descriptors).abs().max() > 0.1
    assert not compute_mind_ssc(torch.ones(4, 4, 4), 1).any()


@given(st.integers(1, 4), st.integers(0, 3), st.tuples(*[st.integers(1, 7)] * 3))
def test_costs_are_the_mean_squared_differences(cell_size, radius, cells):
    shape = [cell_size * n for n in cells]
    fixed = generate_noise(3, *shape)
    moving = generate_noise(3, *shape, seed=1)
    weight = generate_noise(*shape, seed=2)
    costs = compute_displacement_costs(fixed, moving, weight, cell_size, radius)
    padded = F.pad(moving, [radius] * 6, "replicate")
    expected = torch.empty_like(costs)
    for x, y, z in product(range(2 * radius + 1), repeat=3):
        shifted = padded[:, x : x + shape[0], y : y + shape[1], z : z + shape[2]]
        squares = ((fixed - shifted).square() - fixed.square()).sum(0) * weight
        expected[..., x, y, z] = F.avg_pool3d(squares[None], cell_size)[0]
    torch.testing.assert_close(costs, expected, atol=4e-3, rtol=0)


def test_the_best_shift_is_fractional_and_zero_in_air():
    steps = torch.stack(torch.meshgrid(*[torch.arange(-2.0, 3)] * 3, indexing="ij"), -1)
    expected = torch.tensor([0.3, -1.25, 0.0])
    torch.testing.assert_close(
        find_best_shifts((steps - expected).square().sum(-1)[None])[0], expected
    )
    air = torch.zeros(1, 2, 2, 2)
    assert not find_best_shifts(
        compute_displacement_costs(air, air, air[0] + 1, 2, 2).flatten(0, 2)
    ).any()


def test_each_tree_crosses_an_outline_only_once():
    images = torch.zeros(2, 8, 8, 8)
    images[0, 4:] = images[1, :, :2] = 1
    forest = build_spanning_forest(images, 2)
    roots, *descendants = forest.depth_levels
    children = forest.order[2:]
    parents = forest.order[forest.parents[2:]]
    bright = images[:, ::2, ::2, ::2].flatten()
    assert sorted(forest.order.tolist()) == list(range(128))
    assert roots == slice(0, 2)
    assert torch.equal(children // 64, parents // 64)
    assert (bright[children] != bright[parents]).sum() == 2
    assert all(forest.parents[cells].max() < cells.start for cells in descendants)


@given(st.integers(0, 1000))
def test_regularisation_finds_the_global_minimum(seed):
    tree = build_spanning_forest(generate_noise(1, 3, 1, 1, seed=seed), 1)
    costs = generate_noise(3, 3, 3, 3, seed=seed)
    shifts = torch.tensor(list(product((-1, 0, 1), repeat=3)))
    penalty = 0.2 * (shifts[:, None] - shifts).square().sum(-1)
    a, b, c = costs.flatten(1)
    energy = (a[:, None] + b + penalty)[:, :, None] + c + penalty
    with patch(
        "shared_ops.registration.tree.find_best_shifts", lambda c: find_best_shifts(c).round()
    ):
        chosen = ((regularise_shifts(costs, tree, 0.2) + 1) @ torch.tensor([9.0, 3, 1])).long()
    assert energy[tuple(chosen)] == energy.min()


def test_a_cell_with_uniform_costs_gets_its_neighbours_shift():
    costs = torch.ones(5, 3, 3, 3)
    costs[[0, 4], 2, 0, 2] = 0
    shifts = regularise_shifts(costs, build_spanning_forest(torch.zeros(1, 5, 1, 1), 1), 0.1)
    assert shifts.tolist() == [[1, -1, 1]] * 5


def test_inverse_consistency_averages_opposite_fields():
    forwards, backwards = torch.zeros(2, 3, 6, 6, 6)
    forwards[0] = 2
    backwards[0] = -1
    forwards, backwards = enforce_inverse_consistency(forwards, backwards)
    torch.testing.assert_close(forwards[0], torch.full((6, 6, 6), 1.5))
    torch.testing.assert_close(backwards, -forwards)


def test_the_affine_fit_ignores_outliers():
    rng = np.random.default_rng(0)
    affine = from_matvec(np.eye(3) + rng.normal(0, 0.05, (3, 3)), [20, -5, 9])
    source_points = rng.uniform(-150, 150, (600, 3))
    target_points = apply_affine(affine, source_points)
    target_points[:180] += rng.uniform(0, 60, (180, 3))
    fitted = fit_affine(source_points, target_points, np.ones(600))
    assert np.abs(apply_affine(fitted - affine, source_points)).max() < 1


def test_folding_is_detected_where_the_jacobian_is_negative():
    grid = make_ras_grid((20, 4, 4), (2, 3, 3))
    field = torch.zeros(3, 20, 4, 4)
    field[0, 10:] = -10
    folded = Deformation(np.eye(4), field, grid).find_folded_voxels(grid)
    assert folded.any(2).any(1).nonzero().flatten().tolist() == [9, 10]
    assert (
        not Deformation(np.eye(4), apply_gaussian_blur(field, [4, 0, 0]), grid)
        .find_folded_voxels(grid)
        .any()
    )

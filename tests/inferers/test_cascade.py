import numpy as np
import torch

from shared_ops.inferers import CoarseInferer, PatchVoting, RegionRefinement
from shared_ops.inferers.cascade import fuse_organ_maps
from shared_ops.inferers.components import keep_largest_components
from shared_ops.inferers.prediction import OrganMap


class ThresholdRefiner(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.shapes = []

    def forward(self, x):
        self.shapes.append(tuple(x.shape[2:]))
        return 20 * (x[:, :1] - 0.5)


def make_image_and_prior(prior_end):
    image = torch.zeros(60, 20, 20)
    image[10:30, 8:12, 8:12] = 1
    box = np.s_[10:prior_end, 8:12, 8:12]
    return image, OrganMap(box, image[box].clone())


def extract_mask(organ, image):
    return organ.extract_box(tuple(slice(0, n) for n in image.shape)) > 0.5


def test_a_region_that_contains_its_organ_is_refined_once():
    image, prior = make_image_and_prior(30)
    refiner = ThresholdRefiner()
    result = RegionRefinement((1, 1, 1), 4, 3)(image, prior, refiner)
    assert refiner.shapes == [(28, 12, 12)]
    assert torch.equal(extract_mask(result, image), image.bool())


def test_a_region_grows_only_where_the_organ_touches_it():
    image, prior = make_image_and_prior(20)
    refiner = ThresholdRefiner()
    result = RegionRefinement((1, 1, 1), 4, 3)(image, prior, refiner)
    assert refiner.shapes == [(18, 12, 12), (22, 12, 12), (26, 12, 12)]
    assert torch.equal(extract_mask(result, image), image.bool())


def test_a_region_does_not_grow_at_the_border_of_the_scan():
    image = torch.ones(8, 8, 8)
    refiner = ThresholdRefiner()
    RegionRefinement((1, 1, 1), 4, 3)(image, OrganMap(np.s_[0:8, 0:8, 0:8], image), refiner)
    assert len(refiner.shapes) == 1


def test_patch_voting_pads_patches_beyond_the_border():
    image, prior = make_image_and_prior(30)
    refiner = ThresholdRefiner()
    result = PatchVoting((32, 32, 8), 50, seed=0)(image, prior, refiner)
    assert refiner.shapes == [(32, 32, 8)] * 50
    assert torch.equal(extract_mask(result, image), image.bool())


def test_patch_voting_takes_the_majority():
    image, prior = make_image_and_prior(12)
    for votes, expected in (([1, -1, -1], False), ([1, 1, -1], True)):
        vote_logits = iter(votes)
        result = PatchVoting((16, 16, 16), 3, 0)(
            image, prior, lambda x, logits=vote_logits: x * 0 + next(logits)
        )
        assert extract_mask(result, image)[10, 10, 10] == expected


def test_fusion_selects_the_most_probable_organ_in_either_order():
    def make_organ_map(start, values):
        return OrganMap(np.s_[start : start + 3, 0:1, 0:1], torch.tensor(values).view(3, 1, 1))

    organs = [(1, make_organ_map(0, [0.9, 0.9, 0.6])), (2, make_organ_map(1, [0.7, 0.95, 0.4]))]
    for order in (organs, organs[::-1]):
        output = torch.empty(2, 5, 1, 1)
        fuse_organ_maps(order, output)
        assert output[0].flatten().tolist() == [1, 1, 2, 0, 0]
        np.testing.assert_allclose(output[1].flatten(), [0.8, 0.2, 0.35, 0.2, 1], atol=1e-6)


def test_only_components_beyond_the_gap_are_removed():
    labels = torch.tensor([1, 1, 1, 0, 0, 1, 0, 0, 0, 1, 2], dtype=torch.uint8).view(-1, 1, 1)
    kept = keep_largest_components(labels, (2, 2, 2))
    assert kept.flatten().tolist() == [1, 1, 1, 0, 0, 1, 0, 0, 0, 0, 2]


def test_the_coarse_stage_crops_air_and_slides_its_window():
    image = torch.full((1, 1, 60, 40, 40), -1000.0)
    shapes = []
    image[..., 5:55, 10:20, 10:20] = 200

    def network(x):
        shapes.append(tuple(x.shape[2:]))
        return torch.cat([1 - x, x], 1)

    values = CoarseInferer((-100, 200), (3, 3, 3), (32, 32, 32), 0.2, 15)(image, network)
    assert set(shapes) == {(32, 18, 18)}
    assert torch.equal(values[:, :1].bool(), image > 0)


def test_a_component_outside_the_prior_is_removed_and_does_not_grow_the_region():
    image, prior = make_image_and_prior(30)
    refiner = ThresholdRefiner()
    organ = image.bool()
    image[6, 4, 4] = 1
    result = RegionRefinement((1, 1, 1), 4, 3)(image, prior, refiner)
    assert len(refiner.shapes) == 1
    assert torch.equal(extract_mask(result, image), organ)

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shared_ops.transforms import RandDeEnhanced, RandOrganPatchd, RandPriord, RandScannerd
from shared_ops.transforms.de_enhance import remove_contrast

seeds = st.integers(0, 2**31)


def make_two_cube_case():
    """Organ 1 to the left of organ 2, in fat."""
    label = torch.zeros(40, 40, 40, dtype=torch.uint8)
    label[10:18, 14:26, 14:26] = 1
    label[22:30, 14:26, 14:26] = 2
    return {
        "image": torch.tensor([-100.0, 50, 150])[label.long()].half(),
        "label": label,
        "spacing": torch.tensor([2.0, 2, 2]),
        "centres": {organ: (label == organ).nonzero()[:1000] for organ in (1, 2)},
    }


@given(seeds)
def test_a_patch_shows_its_organ_aligned_and_unmirrored(seed):
    sampler = RandOrganPatchd((48, 40, 24), (2, 2, 3), -100, "cpu", 0, 0.1, 20, 1.25, 2)
    patch = sampler.set_random_state(seed)(make_two_cube_case())
    image = patch["image"][0]
    label = patch["label"][0]
    assert image.shape == label.shape == (48, 40, 24)
    assert (label == patch["organ"]).any()
    for organ, value in enumerate((-100, 50, 150)):
        assert image[label == organ].median() == pytest.approx(value, abs=1)
    left, right = ((label == organ).nonzero()[:, 0].float().mean() for organ in (1, 2))
    assert left < right


def test_de_enhancement_lowers_organs_and_keeps_noise_fat_and_bone():
    torch.manual_seed(0)
    tissue = torch.tensor([-100.0, 240, 40, 240]).repeat_interleave(12)[:, None, None]
    noise = 10 * torch.randn(48, 20, 20)
    organs = torch.zeros(48, 20, 20, dtype=torch.bool)
    organs[12:24] = True
    result = remove_contrast((tissue + noise)[None, None], 40.0, organs, 1.0, 1.0, 200)[0, 0]
    assert result[15:21].mean() == pytest.approx(40, abs=2)
    assert result[15:21].std() > 7
    assert torch.equal(result[:8], (tissue + noise)[:8])
    assert torch.equal(result[40:], (tissue + noise)[40:])


def test_de_enhancement_preserves_the_edge_position():
    edge_profile = torch.tensor([-100.0, -100, 50, 200, 200]).view(1, 1, 5, 1, 1)
    organs = torch.ones(5, 1, 1, dtype=torch.bool)
    result = remove_contrast(edge_profile, torch.tensor(40.0), organs, 1.0, 0.0, 200)
    np.testing.assert_allclose(result.flatten(), [-100, -100, -30, 40, 40], atol=0.01)


@pytest.mark.parametrize(("prob", "expected"), [(0, [50, 150]), (1, [30, 50])])
def test_the_unenhanced_value_is_set_per_organ(prob, expected):
    case = make_two_cube_case()
    transform = RandDeEnhanced(
        prob, ["a", "b"], (30, 30), {"b": (20, 20)}, (1, 1), (0, 0), (200, 200)
    )
    image = transform(case | {"image": case["image"].float()})["image"]
    np.testing.assert_allclose(image[[14, 26], 20, 20], expected, atol=0.5)


@given(seeds)
def test_scanner_augmentation_stays_in_range_and_keeps_air_at_zero(seed):
    image = torch.zeros(1, 24, 16, 16)
    image[:, 12:] = 0.4
    result = RandScannerd((1.5, 1.5, 3), 9, 0.06, 1.15).set_random_state(seed)({"image": image})
    assert result["image"][:, :8].eq(0).all()
    assert 0.3 < result["image"][:, 16:].mean() < 0.5
    assert not torch.equal(result["image"], image)


@pytest.mark.parametrize("soft", [True, False])
def test_priors_are_near_the_organ_but_not_equal_to_it(soft):
    case = make_two_cube_case()
    patch = {"image": case["image"][None].float(), "label": case["label"][None], "organ": 2}
    transform = RandPriord((2, 2, 2), (1.2, 5), 0.4, soft).set_random_state(0)
    overlaps = []
    for _ in range(20):
        result = transform(patch)
        assert torch.equal(result["label"].bool(), patch["label"] == 2)
        prior = result["image"][1]
        assert (len(prior.unique()) > 2) == soft
        overlaps.append(2 * (prior * result["label"]).sum() / (prior + result["label"]).sum())
    assert 0.5 < np.median(overlaps) < 0.9

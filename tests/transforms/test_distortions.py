import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shared_ops.images.intensity import PercentileScaling
from shared_ops.images.regions import center_crop_or_pad
from shared_ops.metrics.overlap import compute_binary_dice
from shared_ops.phantom.crops import generate_crop
from shared_ops.transforms import (
    DistortScand,
    RandCropPatchd,
    RandElasticd,
    RandMriScannerd,
    RandOffCentred,
    RandPowerd,
    ReadScand,
)
from shared_ops.transforms.patches import sample_organ_centres

seeds = st.integers(0, 2**31)
IMAGE, LABEL = (torch.from_numpy(array)[None] for array in generate_crop(0))
CROP = {"image": IMAGE, "label": LABEL}


@pytest.mark.parametrize("per_slice", [False, True])
def test_contrast_is_one_power_per_volume_or_per_slice(per_slice):
    image = IMAGE + 2
    result = RandPowerd(per_slice=per_slice).set_random_state(1)({"image": image})["image"]
    powers = (result.log() / image.log()).flatten(0, 2)
    assert 1 <= powers.min() <= powers.max() <= 2
    assert powers.std(0).max() < 1e-4
    assert (powers[0].std() > 0.1) == per_slice


@given(seeds)
def test_deformed_labels_match_the_deformed_image(seed):
    for transform in (RandElasticd(), RandElasticd(per_slice=True), RandOffCentred(5)):
        deformed = transform.set_random_state(seed)({"image": LABEL.sign().float(), "label": LABEL})
        # The nearest voxel has a trilinear weight of at least 1/8.
        assert (deformed["image"] - deformed["label"].sign()).abs().max() <= 7 / 8 + 1e-4
        assert deformed["label"].unique().tolist() == [0, 1, 2]


@pytest.mark.parametrize("per_slice", [False, True])
def test_the_centre_moves_by_the_splines_weight_and_the_borders_far_less(per_slice):
    ramp = torch.arange(41.0).view(1, 41, 1, 1).expand(1, 41, 41, 41)
    elastic = RandElasticd(per_slice=per_slice).set_random_state(0)
    shifts = torch.stack([elastic({"image": ramp})["image"][0] - ramp[0] for _ in range(60)]).abs()
    max_shift = 12 * (2 / 3) ** 3
    assert 0.9 * max_shift < shifts[:, 20, 20, 20].max() <= max_shift
    assert shifts[:, 20, 0, 20].max() < 0.3 * max_shift
    assert (shifts.diff(dim=3).max() > 1) == per_slice


def test_a_distortion_depends_only_on_seed_and_scan(crops):
    case = {"image": crops / "images/s0.nii", "label": crops / "labels/s0.nii"}
    case = ReadScand("MR", ["a", "b"])(case) | {"distortion": "elastic"}
    distort_seed_0, distort_seed_1 = (
        DistortScand({"elastic": RandElasticd()}, seed) for seed in (0, 1)
    )
    first, repeated, other_seed = (
        distort(case)["truth"].array for distort in (distort_seed_0, distort_seed_0, distort_seed_1)
    )
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, other_seed)


@given(seeds)
def test_augmented_labels_fit_the_image_and_are_never_stripped(seed):
    case = {"image": LABEL / 2, "label": LABEL, "centres": sample_organ_centres(LABEL[0])}
    patch = RandCropPatchd([24, 40, 24], "cpu", 5, [25, 15, 15], 1.2, 1, 0.3, 0)
    patch = patch.set_random_state(seed)(case)
    assert compute_binary_dice(patch["label"].numpy(), (patch["image"] > 0.35).byte().numpy()) > 0.9
    assert patch["image"][patch["label"] == 2].mean() > 0.8
    scanner = RandMriScannerd(1, 0.5, 0, (0.9, 1.1), 0, 1).set_random_state(seed)
    image = scanner(patch | {"image": patch["image"] / 2 + 0.5})["image"]
    assert 0 < image[patch["label"] > 0].min() <= image.max() <= 1


@given(st.floats(1e-3, 1e4), st.floats(-5, 5), st.booleans())
def test_percentile_scaling_is_invariant_to_gain_and_offset(gain, offset, per_slice):
    scale = PercentileScaling(0.1, 99, per_slice)
    assert torch.allclose(scale((IMAGE[0] + 900 * offset) * gain), scale(IMAGE[0]), atol=1e-3)


@given(st.tuples(st.integers(1, 9), st.integers(1, 9)), st.integers(9, 14))
def test_padding_then_cropping_restores_a_slice(shape, size):
    image = torch.rand(2, *shape)
    assert torch.equal(center_crop_or_pad(center_crop_or_pad(image, (size, size)), shape), image)

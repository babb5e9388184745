import pytest
import torch

from shared_ops.tasks.abdomen.random_contrast import RandContrastd
from shared_ops.tasks.hippocampus.atrophy import RandAtrophyd
from shared_ops.tasks.hippocampus.brain_contrast import RandBrainContrastd
from shared_ops.transforms import RandDiseased
from shared_ops.transforms.batch import apply_with_probability
from shared_ops.transforms.batch_filters import blur_batch, thicken_slices
from shared_ops.transforms.packed_cases import PackedCases, PatchReader


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(("probability", "batch_size"), [(0.12, 2), (0.6, 2), (0.35, 8)])
def test_each_sample_is_augmented_with_the_probability(probability, batch_size):
    zeros = torch.zeros(batch_size, 1, 1, 1, 1)
    results = [
        apply_with_probability(lambda x, y: (x + 1, y + 2), probability, zeros, zeros)
        for _ in range(1500)
    ]
    images, labels = map(torch.stack, zip(*results, strict=True))
    assert torch.equal(2 * images, labels)
    assert images.mean(0).flatten().tolist() == pytest.approx([probability] * batch_size, abs=0.04)


def test_blur_has_each_samples_standard_deviation():
    impulse = torch.zeros(2, 1, 21, 1, 1)
    impulse[:, :, 10] = 1
    blurred = blur_batch(impulse, torch.tensor([0.0, 1.5]).view(2, 1, 1, 1, 1)).flatten(1)
    variances = (blurred * (torch.arange(21) - 10).square()).sum(1)
    assert variances.sqrt().tolist() == pytest.approx([0, 1.5], abs=0.03)


def test_thick_slices_remove_detail_along_one_axis_and_keep_the_mean():
    noise = torch.randn(1, 1, 12, 60, 12).repeat(2, 1, 1, 1, 1) + 5
    unchanged, thick = thicken_slices(noise, torch.tensor([1.0, 5.0]).view(2, 1, 1, 1, 1), axis=1)
    torch.testing.assert_close(unchanged, noise[0])
    assert thick.mean() == pytest.approx(5, abs=0.05)
    assert thick.diff(dim=2).std() < 0.3 * thick.diff(dim=1).std()


def test_packed_cases_of_different_shapes_are_interpolated_separately():
    images = [torch.rand(4, 5, 6), torch.rand(7, 3, 1)]
    cases = [{"image": image, "centres": {}} for image in images]
    points = torch.tensor([[[3, 1.25, 5], [3.6, 0, 0]], [[6, 2, 0], [0.5, 0, 0]]])
    reader = PatchReader(
        PackedCases(cases, ["image"], torch.device("cpu")),
        torch.arange(2),
        points.transpose(1, 2)[..., None, None],
    )
    first, second = images
    expected = [0.75 * first[3, 1, 5] + 0.25 * first[3, 2, 5], -9, second[6, 2, 0]]
    expected.append(second[:2, 0, 0].mean())
    torch.testing.assert_close(reader.read_linear("image", -9).flatten(), torch.tensor(expected))


def make_cube(background, value, batch_size=24):
    label = torch.zeros(batch_size, 1, 24, 24, 24)
    label[..., 7:17, 7:17, 7:17] = 1
    return {"image": background + (value - background) * label, "label": label}


def test_kidney_lesions_are_labelled_as_kidney_and_some_are_exophytic():
    batch = make_cube(-90, 200)
    add_lesion = RandDiseased(["left_kidney"], (4, 4, 4), {"kidney_lesion": 1})
    result = add_lesion.transform_batch(batch)
    assert ((result["image"] < 150) & (batch["label"] == 1)).flatten(1).any(1).all()
    grown = result["label"] > batch["label"]
    assert 0.2 < grown.flatten(1).any(1).float().mean() < 0.8
    assert result["image"][grown].median() > -10


def test_a_patch_without_the_organ_gets_no_finding():
    batch = make_cube(-90, 200, 4)
    probabilities = {"liver": 1, "aorta": 1, "liver_lesion": 1}
    result = RandDiseased(["spleen", "liver", "aorta"], shares=probabilities).transform_batch(batch)
    torch.testing.assert_close(result, batch, atol=1e-2, rtol=0)


def test_random_contrast_makes_an_organ_darker_or_brighter_than_fat_and_keeps_air_dark():
    batch = make_cube(-90, 120)
    batch["image"][:, :, :4] = -1000
    image = RandContrastd(["liver"]).transform_batch(batch)["image"]
    organ = image[..., 10:14, 10:14, 10:14].flatten(1).mean(1)
    fat = image[:, :, 20:, 10:14, 10:14].flatten(1).mean(1)
    assert (organ > fat + 0.15).sum() >= 4
    assert (organ < fat - 0.15).sum() >= 4
    assert image[:, :, :2].flatten(1).mean(1).max() < 0.1


def test_brain_contrast_inverts_grey_and_white_matter_in_most_samples():
    image = RandBrainContrastd(prob=1).transform_batch(make_cube(0.9, 0.55))["image"]
    is_inverted = image[..., 9:15, 9:15, 9:15].flatten(1).mean(1) > image[:, :, :4].flatten(1).mean(
        1
    )
    assert 0.5 < is_inverted.float().mean() < 1


def test_atrophy_shrinks_image_and_label_together():
    batch = make_cube(0.9, 0.55, 8)
    result = RandAtrophyd(1, (1, 1.5)).transform_batch(batch)
    fractions = result["label"].flatten(1).sum(1) / 1000
    assert fractions.min() > 0.3
    assert fractions.max() < 0.8
    assert result["image"][result["label"] == 1].median() == pytest.approx(0.55, abs=0.01)
    vacated = result["image"][batch["label"] > result["label"]]
    assert (vacated - 0.55).abs().median() > 0.1

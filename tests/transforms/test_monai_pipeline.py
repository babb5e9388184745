"""The transforms in a plain MONAI pipeline, with their default arguments."""

import pytest
import torch
from monai.data import MetaTensor
from monai.transforms import Compose, LoadImaged, MapTransform, Orientationd

from shared_ops import transforms
from shared_ops.tasks.abdomen.random_contrast import RandContrastd
from shared_ops.tasks.hippocampus.atrophy import RandAtrophyd
from shared_ops.tasks.hippocampus.brain_contrast import RandBrainContrastd
from shared_ops.transforms.patches import sample_organ_centres

LABELS = ["spleen", "right_kidney", "left_kidney", "gallbladder", "oesophagus", "liver"]
SCALED = transforms.ScaleWindowd((-115, 250))
AUGMENTATIONS = [
    [transforms.RandDeEnhanced(prob=1)],
    [transforms.RandResectd(LABELS, shares={"liver": 1})],
    [transforms.RandDiseased(LABELS, shares={"liver": 1, "liver_lesion": 1})],
    [RandContrastd(LABELS)],
    [transforms.RandThickSlicesd(prob=1)],
    [SCALED, transforms.RandScannerd()],
    [SCALED, transforms.RandMriScannerd(prob=1)],
    [SCALED, RandBrainContrastd(prob=1)],
    [SCALED, RandAtrophyd(prob=1)],
    [transforms.ScalePercentilesd()],
    [SCALED, transforms.RandPowerd()],
    [transforms.RandElasticd()],
    [transforms.RandOffCentred()],
]


def make_pipeline(keys, *steps):
    reader = LoadImaged(keys, ensure_channel_first=True)
    return Compose([reader, Orientationd(keys, "RAS", labels=None), *steps])


@pytest.fixture
def paths(dataset):
    return {"image": dataset / "image0.nii.gz", "label": dataset / "label0.nii.gz"}


@pytest.mark.parametrize("steps", AUGMENTATIONS, ids=lambda steps: type(steps[-1]).__name__)
def test_an_augmentation_keeps_the_geometry_and_follows_the_seed(paths, steps):
    assert isinstance(steps[-1], MapTransform)
    pipeline = make_pipeline(list(paths), *steps)
    first, repeated, other = (pipeline.set_random_state(seed)(paths) for seed in (0, 0, 1))
    loaded = make_pipeline(list(paths))(paths)
    for key in paths:
        assert isinstance(first[key], MetaTensor)
        assert first[key].shape == loaded[key].shape
        assert torch.equal(first[key].affine, loaded[key].affine)
    assert first["image"].isfinite().all()
    assert torch.equal(first["image"], repeated["image"])
    assert not torch.equal(first["image"], other["image"])


@pytest.mark.parametrize(
    ("transform_class", "shape"),
    [
        (transforms.RandPowerd, (1, 40, 48, 32)),
        (transforms.RandElasticd, (1, 40, 48, 32)),
        (transforms.RandOffCentred, (1, 40, 48, 32)),
        (transforms.RandCropSliced, (1, 64, 64)),
        (transforms.RandSlicesd, (16, 64, 64, 1)),
    ],
)
def test_parameters_apply_to_all_keys_and_can_be_reused(paths, transform_class, shape):
    files = {"a": paths["image"], "b": paths["image"], "label": paths["label"]}
    transform = transform_class(keys=["a", "b"])
    assert isinstance(transform, MapTransform)
    result = make_pipeline(list(files), transform).set_random_state(0)(files)
    assert result["a"].shape == result["label"].shape == shape
    assert torch.equal(result["a"], result["b"])
    # Plain tensors with an explicit `spacing` give the same result as the files' metadata.
    loaded = make_pipeline(list(files))(files)
    case = {key: loaded[key].as_tensor() for key in files} | {"spacing": (3, 3, 3)}
    expected = transform.set_random_state(1)(case)["a"]
    assert torch.equal(transform.set_random_state(1)(loaded)["a"], expected)
    assert torch.equal(transform(loaded, randomize=False)["a"], expected)
    assert not torch.equal(transform(loaded)["a"], expected)


def test_all_keys_get_the_same_parameters_and_the_global_generator_is_untouched():
    image = torch.rand(1, 8, 8, 8)
    state = torch.get_rng_state()
    result = transforms.RandThickSlicesd(prob=1, keys=["a", "b"])({"a": image, "b": 2 * image})
    torch.testing.assert_close(2 * result["a"], result["b"])
    assert not torch.equal(result["a"], image)
    assert torch.equal(state, torch.get_rng_state())


def test_aligned_patches_are_sampled_at_the_spacing_of_the_files_and_mixed(paths):
    files = {"contrast": paths["image"], "noncontrast": paths["image"], "label": paths["label"]}
    sampler = transforms.RandAlignedPatchd()
    patch = make_pipeline(list(files), sampler).set_random_state(0)(files)
    assert patch["contrast"].shape == (1, 48, 48, 24)
    assert torch.equal(patch["contrast"], patch["noncontrast"])
    loaded = make_pipeline(list(files))(files)
    case = {key: loaded[key].as_tensor()[0] for key in files} | {"spacing": (3, 3, 3)}
    case["centres"] = sample_organ_centres(case["label"])
    assert torch.equal(sampler(case, randomize=False)["contrast"], patch["contrast"])
    mixed = make_pipeline(list(files), sampler, transforms.RandBetaMixd())(files)
    assert mixed["image"].shape == (2, 48, 48, 24)

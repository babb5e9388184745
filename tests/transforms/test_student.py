import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shared_ops.bundling import Bundle
from shared_ops.bundling.shipped import ABDOMEN
from shared_ops.transforms import (
    OnKeyd,
    RandAlignedPatchd,
    RandBetaMixd,
    RandGuessd,
    RandScannerd,
    TeacherMapd,
)
from shared_ops.transforms.targets import sharpen_probability
from tests.helpers import ROOT

SAMPLING = {
    "size": (16, 16, 12),
    "spacing": (2, 2, 2),
    "padding": -115,
    "device": "cpu",
    "anywhere": 0,
    "jitter": 0.2,
    "rotation_degrees": 20,
    "zoom": 1.2,
    "bend_mm": 3,
}


@pytest.fixture(scope="module")
def case():
    image = torch.rand(30, 30, 30, generator=torch.Generator().manual_seed(0)) * 100
    label = torch.zeros(30, 30, 30, dtype=torch.uint8)
    label[12:18, 12:18, 10:18] = 1
    label[5:9, 5:9, 24:28] = 2
    weight = torch.full_like(image, 0.7)
    weight[:, :, 20:] = 0
    volumes = {"contrast": image, "noncontrast": image.clone(), "teacher": (image + 115) / 215}
    return volumes | {
        "prior": label.float(),
        "label": label,
        "weight": weight,
        "spacing": (2, 2, 2),
    }


@given(seed=st.integers(0, 1000))
def test_all_volumes_give_the_same_patch_and_only_where_both_have_data(case, seed):
    transform = RandAlignedPatchd(map_keys=["teacher", "prior"], **SAMPLING).set_random_state(seed)
    patch = transform(case)
    assert patch["organ"] == 1
    assert (patch["label"] == 1).any()
    assert not (patch["label"] == 2).any()
    assert torch.equal(patch["contrast"], patch["noncontrast"])
    torch.testing.assert_close(patch["teacher"] * 215 - 115, patch["contrast"], atol=1e-3, rtol=0)
    assert (patch["prior"][patch["label"] == 1] >= 0.125).all()
    assert (patch["contrast"][patch["overlap"] == 0] == -115).all()
    assert torch.equal(patch["weight"], 0.7 * patch["overlap"])
    assert not torch.equal(patch["contrast"], transform(case)["contrast"])


def test_mixing_matches_reference_values():
    mix = RandBetaMixd({"x": ["s", "t"], "y": ["ys", "yt"]}, 0.5, 0.5, dominant=False)
    mix.h = np.array([0.75, 0.1])
    mix.partners = np.array([1, 0])
    batch = {"s": [[8.0, 1.0]], "t": [[4.0, 0.0]], "ys": [[1.0]], "yt": [[0.0]]}
    mixed = mix({key: torch.tensor(value) for key, value in batch.items()}, randomize=False)
    torch.testing.assert_close(mixed["x"], torch.tensor([[7.0, 0.75], [7.6, 0.9]]))
    torch.testing.assert_close(mixed["y"], torch.tensor([[0.75], [0.9]]))


@pytest.mark.parametrize(
    ("alpha", "beta", "dominant", "mean"), [(1, 3, False, 0.25), (1, 1, True, 0.75)]
)
def test_weights_follow_the_beta_distribution_and_partners_cross_phases(
    alpha, beta, dominant, mean
):
    mix = RandBetaMixd({"x": ["s", "t"]}, alpha, beta, dominant).set_random_state(0)
    mix({"s": torch.ones(2000, 1), "t": torch.zeros(2000, 1)})
    assert mix.h.mean() == pytest.approx(mean, abs=0.01)
    assert sorted(mix.partners) == list(range(4000))
    assert (mix.partners[:2000] >= 2000).mean() == pytest.approx(0.5, abs=0.05)


def test_sharpening_matches_reference_values():
    # 0.8² / (0.8² + 0.2²) = 16/17; 0.6¹⁰ / (0.6¹⁰ + 0.4¹⁰) = 59049/60073
    # and √0.8 / (√0.8 + √0.2) = 2/3.
    for p, temperature, expected in (
        (0.8, 0.5, 16 / 17),
        (0.6, 0.1, 59049 / 60073),
        (0.8, 2, 2 / 3),
    ):
        assert sharpen_probability(torch.tensor(p), temperature).item() == pytest.approx(expected)
    assert sharpen_probability(torch.tensor([0, 0.5, 1]).half(), 0.01).tolist() == [0, 0.5, 1]


def test_the_pseudo_label_is_the_sharpened_mean_over_augmentations():
    values = iter([0.7, 0.9])

    def augment_patch(item):
        return {"image": torch.full_like(item["image"], next(values))}

    weight = torch.ones((), requires_grad=True)
    transform = RandGuessd(lambda x: x[:, :1].logit() * weight, augment_patch, 2, temperature=0.5)
    contrast = torch.tensor([0.1, 0.3]).view(1, 2, 1, 1, 1)
    batch = transform({"contrast": contrast, "noncontrast": torch.zeros(1, 1, 1, 1, 1)})
    assert batch["guess"].item() == pytest.approx(16 / 17)
    assert not batch["guess"].requires_grad
    assert batch["noncontrast"].flatten().tolist() == pytest.approx([0.9, 0.3])


def test_the_teacher_reads_the_unaugmented_patch_unless_it_is_labelled():
    teacher = Bundle(ABDOMEN, device="cpu")
    organ = torch.zeros(2, 1, 24, 24, 12)
    organ[..., 6:18, 6:18, 3:9] = 1
    batch = {
        "unaugmented": organ * 200 - 100,
        "contrast": torch.cat([torch.rand_like(organ), organ], 1),
        "label": 1 - organ,
        "labelled": torch.tensor([False, True]),
    }
    predicted, ground_truth = TeacherMapd(teacher, teacher.get("spacing"))(batch)["teacher"]
    image = (batch["unaugmented"] + 115) / 365
    expected = teacher.get("network")(torch.cat([image, organ], 1)).sigmoid()[0].detach()
    torch.testing.assert_close(predicted, expected, atol=0.02, rtol=0)
    assert torch.equal(ground_truth, 1 - organ[1])
    finer = TeacherMapd(teacher, (1.0, 1.0, 3.0))(batch)["teacher"][0]
    assert ((finer > 0.5) == organ[0]).float().mean() > 0.9


def test_a_transform_runs_on_another_key_with_its_seed():
    transform = OnKeyd("contrast", [RandScannerd((1, 1, 1), 1, noise=0, contrast=1.5)], "varied")
    item = {"contrast": torch.full((1, 4, 4, 4), 0.3)}
    first, repeated, other = (transform.set_random_state(seed)(item) for seed in (0, 0, 1))
    assert set(first) == {"contrast", "varied"}
    assert (first["contrast"] == 0.3).all()
    assert torch.equal(first["varied"], repeated["varied"])
    assert not torch.equal(first["varied"], other["varied"])


def test_the_manuals_example_runs():
    code = (ROOT / "docs" / "transforms.md").read_text().split("```")[1]
    namespace = {}
    exec(code.removeprefix("python"), namespace)
    assert (
        namespace["mixed"]["image"].shape
        == namespace["mixed"]["target"].shape
        == (4, 1, 32, 32, 16)
    )

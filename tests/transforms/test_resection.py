import pytest
import torch

from shared_ops.transforms import RandDiseased, RandResectd


@pytest.mark.parametrize("seed", range(6))
def test_resection_removes_the_organ_from_image_and_label(seed):
    image = torch.full((1, 32, 32, 32), -90.0)
    label = torch.zeros(1, 32, 32, 32)
    image[:, 12:20, 12:20, 12:20] = 1000
    label[:, 12:20, 12:20, 12:20] = 2
    image[:, :9] = 100
    label[:, :9] = 1
    patch = {"image": image, "label": label}
    removed, kept = (
        RandResectd(["liver", "kidney"], [3] * 3, {"kidney": probability}).set_random_state(seed)(
            patch
        )
        for probability in (1, 0)
    )
    assert removed["label"].unique().tolist() == [0, 1]
    assert removed["image"].max() <= 100.01
    assert removed["image"][removed["label"] == 1].median() == pytest.approx(100, abs=0.01)
    assert torch.equal(kept["image"], image)
    assert kept["label"].max() == 2


@pytest.mark.parametrize("seed", range(6))
def test_disease_darkens_the_liver_and_widens_the_aorta_with_its_label(seed):
    image = torch.full((1, 64, 64, 16), -90.0)
    label = torch.zeros(1, 64, 64, 16)
    image[:, :6] = 110
    label[:, :6] = 1
    image[:, 34:46, 26:38] = 200
    label[:, 34:46, 26:38] = 2
    transform = RandDiseased(["liver", "aorta"], [1.5, 1.5, 3], {"liver": 1, "aorta": 1})
    result = transform.set_random_state(seed)({"image": image, "label": label})
    assert result["image"][result["label"] == 1].median() < 36
    assert (result["label"] == 2).sum() > 1.5 * (label == 2).sum()
    assert result["image"][result["label"] == 2].quantile(0.2) > 0

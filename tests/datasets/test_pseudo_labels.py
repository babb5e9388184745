import json

import numpy as np
import pytest
import torch

from shared_ops.bundling.bundle import read_config
from shared_ops.bundling.shipped import ABDOMEN
from shared_ops.datasets.cache import CachedCaseDataset
from shared_ops.datasets.datalist import read_datalist
from shared_ops.datasets.pseudo_labels import CompleteLabelsd, merge_partial_label
from shared_ops.images.label_ids import IGNORED_ID
from shared_ops.io.reader import read_labels
from shared_ops.losses import SparseDiceCELoss
from shared_ops.metrics.overlap import compute_dice
from shared_ops.transforms import ReadScand, ToTrainingCased
from shared_ops.utils.errors import UsageError
from shared_ops.utils.image_errors import ImageError
from tests.helpers import save_nifti

LABELS = read_config(ABDOMEN, "inference")["labels"]
LIVER = 6


def test_the_label_defines_the_interior_and_the_teacher_the_outline():
    # The teacher has a smaller liver (1), a vessel (2), misses a tumour, and has low quality for 4.
    label = torch.tensor([0, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0], dtype=torch.uint8)
    teacher = torch.tensor([0, 0, 1, 2, 0, 3, 1, 1, 1, 1, 3, 0, 0, 4, 0], dtype=torch.uint8)
    merged = merge_partial_label(
        label[None, None], teacher[None, None], (1, 1, 1), [1], [4], [2], 1, ignored_margin_mm=2
    )
    assert merged.flatten().tolist() == [0, 0, 1, 2, 1, 1, 1, 1, 1, 0, 3, *[IGNORED_ID] * 4]


def test_ignored_voxels_do_not_affect_the_loss():
    logits = torch.randn(1, 3, 2, 2, 6)
    target = torch.arange(24).view(1, 1, 2, 2, 6) % 3
    expected = SparseDiceCELoss()(logits[..., :4], target[..., :4])
    target[..., 4:] = IGNORED_ID
    torch.testing.assert_close(SparseDiceCELoss()(logits, target), expected)


@pytest.fixture
def partial_case(dataset, tmp_path):
    truth = read_labels(dataset / "label0.nii.gz")
    label = save_nifti(
        tmp_path / "liver.nii", truth.array * (truth.array == LIVER), truth.grid.affine
    )
    return {"image": str(dataset / "image0.nii.gz"), "label": str(label), "structures": ["liver"]}


def test_a_teacher_fills_in_the_other_structures(dataset, partial_case):
    completed = CompleteLabelsd(LABELS)(ReadScand("CT", LABELS)(partial_case))
    scores = compute_dice(
        completed["truth"].array, read_labels(dataset / "label0.nii.gz").array, 13
    )
    assert scores[LIVER - 1] > 0.95
    assert (scores > 0.7).sum() >= 5
    case = ToTrainingCased((-100, 200), (3, 3, 3), centre_on_pseudo_labels=False)(completed)
    assert list(case["centres"]) == [LIVER]


def test_a_partial_label_is_never_trained_on_as_complete(partial_case):
    with pytest.raises(UsageError, match=r"liver\.nii: is a partial label"):
        ToTrainingCased((-100, 200), (3, 3, 3))(ReadScand("CT", LABELS)(partial_case))


def test_structures_must_be_known_and_cover_the_label(partial_case, tmp_path):
    with pytest.raises(ImageError, match=r"liver\.nii.*ids \[6\]"):
        CompleteLabelsd(LABELS)(ReadScand("CT", LABELS)(partial_case | {"structures": ["spleen"]}))
    lists = {"training": [partial_case | {"structures": ["livre"]}], "validation": []}
    (tmp_path / "split.json").write_text(json.dumps(lists))
    with pytest.raises(UsageError, match=r"split\.json.*livre"):
        read_datalist(tmp_path, None, "training", LABELS)


def test_partial_cases_get_their_fraction_of_the_patches(partial_case, tmp_path):
    data = [{"image": partial_case["image"]}, *[partial_case] * 3]
    cases = CachedCaseDataset(data, lambda case: {}, [], tmp_path, "cpu", partial_fraction=0.2)
    assert np.mean(cases.sampling_indices > 0) == pytest.approx(0.2)

from math import log
from types import SimpleNamespace

import pytest
import torch

from shared_ops.losses import ContrastMixLoss, SliceDistanceLoss, SoftDiceCELoss


def make_batch(*samples):
    return torch.tensor(samples).view(len(samples), 1, -1, 1, 1)


LOGITS = make_batch([0.8, 0.4], [0.6, 0.2]).logit()
TEACHER = make_batch([1.0, 0.0], [0.5, 0.5])
GUESS = make_batch([0.3, 0.3], [1.0, 0.0])


def test_each_term_by_hand():
    terms = ContrastMixLoss(0.5, 10, 0)(LOGITS, TEACHER, GUESS, torch.ones_like(LOGITS))
    # Dice is 1 - (2 Σ min(p, y) + 1) / (Σ p + Σ y + 1).
    expected = {
        "dice_contrast": 1 - 2.6 / 3.2,
        "dice_noncontrast": 1 - 2.4 / 2.8,
        "cross_entropy": -(log(0.8) + log(0.6)) / 2,
        "squared_error": (0.16 + 0.04) / 2,
    }
    expected["loss"] = 3 / 16 + 1 / 7 + 0.5 * (expected["cross_entropy"] + 10 * 0.1)
    assert {name: term.item() for name, term in terms.items()} == pytest.approx(expected)


def test_a_low_weight_voxel_counts_less():
    terms = ContrastMixLoss(1, 1, 0)(LOGITS, TEACHER, GUESS, make_batch([1.0, 0.0], [0.5, 1.0]))
    assert terms["cross_entropy"].item() == pytest.approx(-log(0.8))
    assert terms["squared_error"].item() == pytest.approx((0.08 + 0.04) / 1.5)
    assert terms["dice_noncontrast"].item() == pytest.approx(1 - 1.9 / 2.25)


def test_the_pseudo_label_weight_ramps_up():
    loss = ContrastMixLoss(1, 10, ramp=0.5)
    totals = []
    for progress in (0, 0.25, 0.9):
        loss._update_ramp(SimpleNamespace(progress=progress))
        totals.append(loss(LOGITS, TEACHER, GUESS, torch.ones_like(LOGITS))["loss"].item())
    assert [total - totals[0] for total in totals] == pytest.approx([0, 0.5, 1])


def test_the_coarse_students_loss_by_hand():
    logits = torch.tensor([[0.25, 0.5], [0.75, 0.5]]).log().view(1, 2, 2, 1, 1)
    teacher = torch.tensor([[0.5, 1.0], [0.5, 0.0]]).view(1, 2, 2, 1, 1)
    terms = SoftDiceCELoss()(logits, teacher, make_batch([1.0, 0.5]))
    entropy = -((log(0.25) + log(0.75)) / 2 + 0.5 * log(0.5)) / 1.5
    expected = {"dice": 1 / 3, "cross_entropy": entropy, "loss": 1 / 3 + entropy}
    assert {name: term.item() for name, term in terms.items()} == pytest.approx(expected, abs=1e-4)


def test_slice_distances_fix_order_and_scale_but_no_origin():
    loss = SliceDistanceLoss()
    heights = torch.tensor([[0.0, 100.0]])
    assert loss(torch.tensor([[7.0, 9.0]]), heights) == 0
    # Reversed, two of the four pairs are 4 units off, less half of the loss's 0.3.
    assert loss(torch.tensor([[9.0, 7.0]]), heights).item() == pytest.approx(3.85 / 2)

import torch
from monai.losses import DiceCELoss

from shared_ops.losses import SparseDiceCELoss


def test_value_and_gradient_equal_monais():
    logits = torch.randn(2, 5, 6, 7, 8, requires_grad=True)
    target = torch.randint(4, (2, 1, 6, 7, 8)).float()
    reference = DiceCELoss(softmax=True, to_onehot_y=True, batch=True, include_background=False)
    actual = SparseDiceCELoss()(logits, target)
    expected = reference(logits, target)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, logits), torch.autograd.grad(expected, logits)
    )

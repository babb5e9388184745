import pytest
import torch

from shared_ops.optimizers.muon import Muon, orthogonalise_matrices
from shared_ops.optimizers.schedules import LinearDecay, StepDecay


@pytest.mark.parametrize("shape", [(16, 200), (200, 16)])
def test_orthogonalising_evens_out_singular_values_and_keeps_directions(shape):
    torch.manual_seed(0)
    u, _, v = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    result = u.T @ orthogonalise_matrices([u @ v, u * torch.logspace(0, -2, 16) @ v])[1] @ v.T
    assert result.diagonal().min() > 0.6
    assert result.diagonal().max() < 1.3
    torch.testing.assert_close(result, result.diagonal().diag(), atol=0.01, rtol=0)


def test_muon_fits_a_convolution_and_its_bias():
    torch.manual_seed(0)
    teacher, student = (torch.nn.Conv3d(2, 4, 3) for _ in range(2))
    optimizer = Muon(student, 0.01, 1, 0.0, 0.9)
    x = torch.randn(4, 2, 8, 8, 8)
    for _ in range(150):
        optimizer.zero_grad()
        (student(x) - teacher(x).detach()).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(student.state_dict(), teacher.state_dict(), atol=0.02, rtol=0)


@pytest.mark.parametrize("convolution", [torch.nn.Conv2d, torch.nn.Conv3d])
def test_muon_leaves_a_pointwise_output_layer_to_adam(convolution):
    layers = torch.nn.Sequential(convolution(1, 4, 3), torch.nn.Linear(5, 5), convolution(4, 2, 1))
    hidden, _ = Muon(layers, 0.01, 1, 0.0, 0.9).param_groups
    assert [weight.shape for weight in hidden["params"]] == [m.weight.shape for m in layers[:2]]


def test_schedules():
    linear = [LinearDecay(warmup=0.1, hold=0.5)(progress, 1) for progress in (0, 0.1, 0.5, 0.75, 1)]
    assert linear == pytest.approx([0.1, 1, 1, 0.5, 0])
    assert [StepDecay(5, 0.9)(0, epoch) for epoch in (5, 6, 11)] == pytest.approx([1, 0.9, 0.81])

from copy import deepcopy

import pytest
import torch
from torch import nn

from shared_ops.networks import PatchEncoder, ResidualUNet
from shared_ops.runtime.network_optimization import guard_thin_maps, prefer_onednn


def build_unet():
    return ResidualUNet(1, 2, [4, 4], [1, 1], [1], [2, 2, 1])


@pytest.mark.parametrize(
    ("optimize", "build_network", "shape"),
    [
        (prefer_onednn, build_unet, (8, 8, 8)),
        (guard_thin_maps, build_unet, (8, 8, 8)),
        (guard_thin_maps, lambda: PatchEncoder([4, 4]), (16, 16)),
    ],
)
def test_replacing_convolutions_keeps_parameters_state_and_output(optimize, build_network, shape):
    network = build_network()
    original = deepcopy(network)
    parameters = list(network.parameters())
    generator_state = torch.get_rng_state()
    optimize(network)
    assert torch.equal(torch.get_rng_state(), generator_state)
    assert repr(network) != repr(original)
    assert list(map(id, network.parameters())) == list(map(id, parameters))
    assert list(network.state_dict()) == list(original.state_dict())
    torch.testing.assert_close(network.state_dict(), original.state_dict(), atol=0, rtol=0)
    assert all(module.training for module in network.modules())
    image = torch.rand(2, 1, *shape)
    torch.testing.assert_close(network(image), original(image), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("size", "expected"), [(2, torch.float32), (3, torch.bfloat16)])
@pytest.mark.parametrize(("convolution_class", "ndim"), [(nn.Conv2d, 2), (nn.Conv3d, 3)])
def test_only_thin_maps_are_convolved_in_float32(convolution_class, ndim, size, expected):
    network = nn.Sequential(convolution_class(1, 1, 3, padding=1))
    guard_thin_maps(network)
    with torch.autocast("cpu", torch.bfloat16):
        assert network(torch.rand(1, 1, *[size] * ndim)).dtype == expected

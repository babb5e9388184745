import copy

import pytest
import torch
from torch import nn

from shared_ops.networks import CompactUNETR, RapNet, ResidualUNet
from shared_ops.runtime import device, network_optimization
from shared_ops.runtime.device import choose_device
from shared_ops.utils.errors import UsageError


def build_unetr(blocks=1):
    return CompactUNETR("abc", [8, 8, 16], [1, 1, 0], [1, 1], [2, 2, 2], blocks, heads=2)


@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 12, 5), (16, 33, 18)])
def test_any_input_size_gives_logits_of_that_size(shape):
    assert build_unetr().eval()(torch.rand(2, 1, *shape)).shape == (2, 4, *shape)
    refiner = ResidualUNet(2, 1, [8, 8], [1, 1], [1], [2, 2, 1]).eval()
    assert refiner(torch.rand(1, 2, *shape)).shape == (1, 1, *shape)


def test_every_transformer_block_receives_a_gradient():
    network = build_unetr(blocks=3)
    network(torch.rand(2, 1, 16, 16, 16)).square().mean().backward()
    assert [bool(block.project.weight.grad.any()) for block in network.bottleneck.blocks] == [
        True
    ] * 3
    with pytest.raises(UsageError, match="at least one"):
        build_unetr(blocks=0)


def test_the_papers_refiner_has_its_published_size():
    assert sum(p.numel() for p in RapNet().parameters()) == pytest.approx(19.07e6, rel=1e-3)


def test_folding_batch_norm_keeps_the_output():
    network = build_unetr()
    image = torch.rand(2, 1, 16, 16, 16)
    for _ in range(30):
        network(image)
    folded = network_optimization.fold_batch_norm(copy.deepcopy(network.eval()))
    assert not any(isinstance(module, nn.BatchNorm3d) for module in folded.modules())
    torch.testing.assert_close(folded(image), network(image), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("is_native", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_a_cpu_uses_bfloat16_only_where_it_is_native(monkeypatch, is_native, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": is_native})
    monkeypatch.setattr(device, "get_fastest_dtype", device.get_fastest_dtype.__wrapped__)
    with device.make_autocast_context(torch.device("cpu")):
        assert build_unetr()(torch.rand(2, 1, 16, 16, 16)).dtype == dtype


@pytest.mark.parametrize("name", ["gpu", "cuda:99"])
def test_an_unavailable_device_is_rejected(name):
    with pytest.raises(UsageError, match=name):
        choose_device(name)

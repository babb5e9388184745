"""A step that is replayed as a CUDA graph must not involve the host. Checked without a GPU."""

import pytest
import torch
from monai.bundle import ConfigParser
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shared_ops.engines.cuda_graph import set_capturable
from shared_ops.networks import ResidualUNet
from shared_ops.training.runner import make_config_parser
from tests.helpers import BUNDLES

CONFIGS = [
    ("coarse_unetr",),
    ("coarse_unetr", "mri"),
    ("contrastmix_refine",),
    ("unet_retrain", "any_contrast"),
]


class HostTensorGuard(TorchDispatchMode):
    """Fails on host data. The meta device itself fails on `.item()` and on dynamic shapes."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [value for value in tree_leaves((args, kwargs)) if torch.is_tensor(value)]
        assert not any(tensor.is_cpu and tensor.ndim for tensor in tensors), function
        assert "lift_fresh" not in str(function)
        return function(*args, **kwargs or {})


@pytest.fixture(params=CONFIGS, ids="+".join)
def parser(request, dataset, crops, tmp_path):
    name, *overlays = request.param
    files = [str(BUNDLES / name / "configs" / f"{file}.json") for file in ("train", *overlays)]
    overrides = {"bundle_root": BUNDLES / name, "output_dir": tmp_path, "device": "cpu"}
    overrides |= {"dataset_dir": crops if name == "unet_retrain" else dataset}
    return make_config_parser(
        ConfigParser.load_config_files(files) | overrides | {"patch_size": [24, 24, 24]}
    )


def test_sampling_augmentation_network_and_loss_use_no_host_data(parser):
    loader = parser.get_parsed_content("train#dataloader")
    loader.patch_transform.transforms[0].device = torch.device("meta")
    assert loader.pack_cases()
    network = parser.get_parsed_content("network").to("meta").train()
    compute_loss = parser.get_parsed_content("loss")
    with HostTensorGuard():
        batch = loader.sample_batch()
        compute_loss(network(batch["image"]), batch["label"]).backward()
    assert batch["label"].shape == (loader.batch_size, 1, 24, 24, 24)


def test_sampling_and_augmentation_have_no_graph_break(parser):
    loader = parser.get_parsed_content("train#dataloader")
    assert loader.pack_cases()
    torch.compiler.reset()
    batch = torch.compile(loader.sample_batch, backend="eager", fullgraph=True)()
    assert 0 <= batch["image"].min() < batch["image"].max() <= 1
    assert batch["label"].any()


def test_an_optimizer_state_from_a_cuda_graph_steps_on_the_cpu():
    weight = torch.nn.Parameter(torch.ones(1))
    optimizer = torch.optim.AdamW([weight], 0.5, weight_decay=0)
    set_capturable(optimizer, torch.device("cpu"))
    assert optimizer.param_groups[0]["capturable"]
    set_capturable(optimizer, None)
    weight.sum().backward()
    optimizer.step()
    assert weight.item() == pytest.approx(0.5)


def test_training_upsamples_like_inference():
    network = ResidualUNet(1, 3, [4, 4], [0, 0], [0], [2, 2, 1]).eval()
    image = torch.rand(2, 1, 9, 8, 5)
    expected = network(image)
    network.training = True
    torch.testing.assert_close(network(image), expected)

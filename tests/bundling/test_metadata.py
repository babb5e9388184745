"""`network_data_format` describes the network, in shipped and in newly written bundles."""

import pytest
import torch

from shared_ops.bundling import Bundle
from shared_ops.bundling.export import rewrite_bundle
from tests.helpers import BUNDLES, CT_NAMES, MRI_NAMES


def check_data_format(bundle):
    data_format = bundle.metadata["network_data_format"]
    image = data_format["inputs"]["image"]
    pred = data_format["outputs"]["pred"]
    assert (image["format"], image["value_range"]) == ("magnitude", [0, 1])
    assert len(image["channel_def"]) == image["num_channels"]
    assert len(pred["channel_def"]) == pred["num_channels"]
    shape = [size if isinstance(size, int) else 16 for size in image["spatial_shape"]]
    with torch.no_grad():
        output = bundle.get("network_def").eval()(torch.rand(1, image["num_channels"], *shape))
    assert output.shape[1] == pred["num_channels"]


@pytest.mark.parametrize("name", CT_NAMES + MRI_NAMES)
def test_a_shipped_bundle_describes_its_network(name):
    check_data_format(Bundle(BUNDLES / name))


@pytest.mark.parametrize(
    "settings",
    [{"labels": ["spleen", "right_kidney"]}, {"label_ids": list(range(130, 0, -10))}],
    ids=["fewer labels than the first stage", "label ids"],
)
def test_a_new_cascade_describes_its_network(settings, tmp_path):
    rewrite_bundle(Bundle(BUNDLES / "contrastmix_refine"), tmp_path / "new", settings)
    check_data_format(Bundle(tmp_path / "new"))

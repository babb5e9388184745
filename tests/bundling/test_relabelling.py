import shutil

import torch

from shared_ops.bundling import Bundle
from shared_ops.bundling.bundle import read_segment_codes
from shared_ops.bundling.export import rewrite_bundle
from shared_ops.bundling.output_layer import remap_output_layer
from shared_ops.bundling.shipped import HIPPOCAMPUS
from shared_ops.workflows.train import describe_label_matches, inherit_segment_codes

OLD_LABELS = ["right_kidney", "oesophagus", "liver"]
NEW_LABELS = ["esophagus", "duodenum", "kidney_right"]


def test_a_synonym_keeps_its_output():
    network = torch.nn.Sequential(torch.nn.Conv3d(1, 4, 1))
    weights = network.state_dict() | {"0.bias": torch.tensor([0.0, 1, 2, 9])}
    relabelled = remap_output_layer(weights, network, OLD_LABELS, NEW_LABELS)
    assert relabelled["0.bias"].tolist() == [0, 2, 4, 1]


def test_synonyms_and_new_labels_are_listed():
    assert describe_label_matches(NEW_LABELS, OLD_LABELS) == [
        "Labels matched by synonym: esophagus = oesophagus, kidney_right = right_kidney",
        "New labels, with untrained outputs: duodenum",
        "Unused labels of the starting bundle: liver",
    ]


def test_only_the_hippocampus_model_passes_on_its_codes(tmp_path):
    start = Bundle(shutil.copytree(HIPPOCAMPUS, tmp_path / "start"))
    assert inherit_segment_codes(["Anterior"], start)["Anterior"][1] == "Hippocampus"
    assert not inherit_segment_codes(["anterior", "tumour"], start)
    codes = inherit_segment_codes(["anterior", "posterior"], None)
    rewrite_bundle(start, tmp_path / "retrained", metadata_fields={"segment_codes": codes})
    assert read_segment_codes(tmp_path / "retrained") == {}
    rewrite_bundle(start, tmp_path / "adapted", metadata_fields=start.inherited_metadata)
    assert read_segment_codes(tmp_path / "adapted")["posterior"][1] == "Hippocampus"

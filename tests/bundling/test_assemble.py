import json
import shutil

import pytest

from shared_ops.bundling import Bundle, assemble_cascade
from shared_ops.bundling.weights import compute_weights_hash, extract_submodule_state, read_weights
from shared_ops.utils.errors import UsageError
from tests.helpers import BUNDLES, load_json, run_config

CASCADE = BUNDLES / "contrastmix_refine"


def test_assembly_joins_the_parts_and_records_their_hashes(new_coarse, tmp_path):
    target = tmp_path / "cascade"
    run_config(CASCADE, "run", "assemble", coarse=new_coarse, refiner=CASCADE, output_dir=target)
    cascade = Bundle(target)
    assert len(cascade.get("network").coarse.bottleneck.blocks) == 1
    parts = {
        "coarse": read_weights(new_coarse / "models" / "model.pt"),
        "refiner": extract_submodule_state(
            read_weights(CASCADE / "models" / "model.pt"), "refiner"
        ),
    }
    for stage, weights in parts.items():
        stored = compute_weights_hash(
            extract_submodule_state(read_weights(cascade.weights_path), stage)
        )
        assert (
            stored
            == compute_weights_hash(weights)
            == cascade.metadata["provenance"][stage]["sha256"]
        )


def test_assembly_refuses_parts_that_do_not_belong_together(new_coarse, tmp_path):
    with pytest.raises(UsageError, match="already exists"):
        assemble_cascade(new_coarse, CASCADE, tmp_path)
    with pytest.raises(UsageError, match="has no refiner"):
        assemble_cascade(CASCADE, new_coarse, tmp_path / "new")
    path = shutil.copytree(new_coarse, tmp_path / "other") / "configs" / "inference.json"
    path.write_text(path.read_text().replace("spleen", "bladder"))
    with pytest.raises(UsageError, match="are not the refiner's"):
        assemble_cascade(tmp_path / "other", CASCADE, tmp_path / "new")
    shutil.copytree(CASCADE, tmp_path / "mixed")
    shutil.copy(new_coarse / "models" / "model.pt", tmp_path / "mixed" / "models")
    with pytest.raises(UsageError, match="do not fit"):
        assemble_cascade(new_coarse, tmp_path / "mixed", tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_a_bundle_of_a_later_format_is_refused(new_coarse, tmp_path):
    path = shutil.copytree(new_coarse, tmp_path / "later") / "configs" / "metadata.json"
    path.write_text(json.dumps(load_json(path) | {"bundle_format": 3}))
    with pytest.raises(UsageError, match="bundle_format is 3"):
        Bundle(tmp_path / "later")

import shutil
from pathlib import Path
from zipfile import ZipFile

import pytest
import torch

from shared_ops.bundling import Bundle
from shared_ops.bundling.bundle import StageWeights
from shared_ops.bundling.export import rewrite_bundle
from shared_ops.bundling.shipped import ALL, CLASSIFIER, COARSE
from shared_ops.utils.errors import UsageError
from shared_ops.workflows.pack import pack
from tests.helpers import ROOT, load_json, run_abdomen


@pytest.fixture(autouse=True)
def _isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_a_zip_is_reproducible_and_holds_only_the_bundle(tmp_path):
    copy = shutil.copytree(CLASSIFIER, tmp_path / "copy")
    (copy / "patients.csv").write_text("private")
    (first,) = pack(tmp_path / "a", [CLASSIFIER])
    (second,) = pack(tmp_path / "b", [copy])
    (again,) = pack(tmp_path / "c", [first])
    assert first.read_bytes() == second.read_bytes() == again.read_bytes()
    top_level_names = {name.split("/")[1] for name in ZipFile(first).namelist()}
    assert top_level_names == {"LICENSE", "configs", "docs", "models", "shared_ops"}


def test_another_zip_is_not_replaced_and_a_damaged_one_is_detected(new_coarse, tmp_path):
    (path,) = pack(tmp_path, [new_coarse], "coarse_unetr")
    with pytest.raises(UsageError, match="would be replaced"):
        pack(tmp_path, [COARSE])
    with pytest.raises(UsageError, match="no name for a bundle"):
        pack(tmp_path, [COARSE], "../up")
    path.write_bytes(path.read_bytes() + b" ")
    with pytest.raises(UsageError, match="does not match"):
        Bundle(path)


@pytest.mark.parametrize("name", ["../../../outside", "/outside", "a\\..\\..\\outside"])
def test_a_zip_cannot_write_outside_its_directory(tmp_path, name):
    with ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(name, "text")
    with pytest.raises(UsageError, match="outside the bundle"):
        Bundle(tmp_path / "a.zip")
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["a.zip"]


def test_weights_that_hold_code_are_refused_without_running_it(small, tmp_path, capsys):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    bundle = shutil.copytree(COARSE, tmp_path / "bundle")
    torch.save({"weight": Touch()}, bundle / "models" / "model.pt")
    assert run_abdomen(small.path, "-o", tmp_path / "out", "--bundle", bundle) == 2
    assert "tensors only" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("root", ALL)
def test_the_metadata_names_the_tested_packages(root):
    metadata = load_json(root / "configs" / "metadata.json")
    named = metadata["required_packages_version"] | {"torch": metadata["pytorch_version"]}
    named |= {name: metadata[f"{name}_version"] for name in ("monai", "numpy")}
    pins = (ROOT / "requirements.txt").read_text().splitlines()[1:]
    assert named == dict(pin.split("==") for pin in pins)


def test_changed_weights_get_a_new_name(tmp_path):
    def pack_retrained(source, directory_name):
        bundle = Bundle(source)
        stage = bundle.get_all_stages()["classifier"]
        weights = {name: tensor + 1 for name, tensor in stage.weights.items()}
        stages = {"classifier": StageWeights(weights, {})}
        rewrite_bundle(bundle, tmp_path / directory_name, stages=stages)
        return pack(tmp_path / "zips", [tmp_path / directory_name])[0]

    first = pack_retrained(CLASSIFIER, "first")
    second = pack_retrained(first, "second")
    (named,) = pack(tmp_path / "zips", [second], "site")
    third = pack_retrained(named, "third")
    names = [Bundle(path).metadata["name"] for path in (first, second, third)]
    assert [name[:-9] for name in names] == ["domain_classifier", "domain_classifier", "site"]
    assert names[0] != names[1]
    assert pack(tmp_path / "again", [first])[0].read_bytes() == first.read_bytes()

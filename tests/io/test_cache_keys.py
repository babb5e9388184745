import shutil
from zipfile import ZipFile

import pytest

from shared_ops.bundling import Bundle, config_context
from shared_ops.bundling.shipped import CLASSIFIER, HIPPOCAMPUS
from shared_ops.io import cache_keys, code_hash
from shared_ops.workflows.pack import pack


def hash_copy(package_root, monkeypatch):
    monkeypatch.setattr(code_hash, "PACKAGE_ROOT", package_root)
    return code_hash.hash_bundle_code.__wrapped__()


def test_installed_and_packed_code_have_equal_hashes_until_edited(tmp_path, monkeypatch):
    expected = code_hash.hash_bundle_code()
    installed = shutil.copytree(code_hash.PACKAGE_ROOT, tmp_path / "shared_ops")
    (installed / "._ranks.py").touch()
    ZipFile(pack(tmp_path, [CLASSIFIER])[0]).extractall(tmp_path)
    assert hash_copy(tmp_path / "domain_classifier" / "shared_ops", monkeypatch) == expected
    assert hash_copy(installed, monkeypatch) == expected
    (installed / "io" / "reader.py").write_text("fixed")
    assert hash_copy(installed, monkeypatch) != expected


@pytest.mark.parametrize(
    ("module", "get_key"),
    [
        (cache_keys, lambda directory: cache_keys.get_cache_path(directory, [], {}, ".json")),
        (
            config_context,
            lambda output_directory: (
                Bundle(HIPPOCAMPUS, output_dir=output_directory).get("writer").config_hash
            ),
        ),
    ],
)
def test_a_code_change_invalidates_the_cache_key(module, get_key, tmp_path, monkeypatch):
    previous_key = get_key(tmp_path)
    assert get_key(tmp_path) == previous_key
    monkeypatch.setattr(module, "hash_bundle_code", lambda: "fixed")
    assert get_key(tmp_path) != previous_key


def test_a_code_change_resumes_interrupted_training_and_repeats_completed_training(
    tmp_path, monkeypatch
):
    def choose_directory(code):
        monkeypatch.setattr(cache_keys, "hash_all_code", lambda: code)
        return cache_keys.choose_training_directory(tmp_path, [], {"steps": 2})

    first = choose_directory("a")
    first.mkdir()
    assert choose_directory("b") == first
    cache_keys.mark_training_completed(first)
    assert choose_directory("b") == first
    second = choose_directory("c")
    assert second != first
    assert choose_directory("d") == second

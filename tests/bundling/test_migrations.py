import json
import pkgutil
import re

import pytest

from shared_ops.bundling import migrations
from shared_ops.bundling.migrations import migrate_config, migrate_stored_settings
from tests.helpers import BUNDLES, load_json


def test_each_old_target_maps_to_an_existing_one():
    for old, new in migrations.TARGETS.items():
        assert callable(pkgutil.resolve_name(f"shared_ops.{new}"))
        assert old not in migrations.TARGETS.values()


def test_shipped_configs_are_current_and_name_only_package_exports():
    for path in BUNDLES.glob("*/configs/*.json"):
        config = load_json(path)
        assert migrate_config(config) == config, path
        for target in re.findall(r'"_target_": "(shared_ops[\w.]+)"', path.read_text()):
            assert re.fullmatch(r"shared_ops\.(tasks\.)?\w+\.\w+", target), path
            assert callable(pkgutil.resolve_name(target))


@pytest.fixture
def example_tables(monkeypatch):
    monkeypatch.setattr(migrations, "TARGETS", {"old.Patch": "new.Patch"})
    monkeypatch.setattr(migrations, "ARGUMENTS", {"new.Patch": {"share": "fraction"}})
    monkeypatch.setattr(migrations, "IDS", {"sure": "confidence", "train#cut": "train#patch"})


def test_targets_arguments_ids_and_references_are_migrated(example_tables):
    old = {
        "sure": 0.9,
        "dataset_dir": "scans/@sure",
        "train": {"cut": {"_target_": "shared_ops.old.Patch", "share": "$1 - @sure"}},
        "train#cut#size": "@sure_probability",
        "steps": ["@train::cut", {"model_ids": ["sure"], "sure": 1}],
    }
    expected = {
        "confidence": 0.9,
        "dataset_dir": "scans/@sure",
        "train": {"patch": {"_target_": "shared_ops.new.Patch", "fraction": "$1 - @confidence"}},
        "train#patch#size": "@sure_probability",
        "steps": ["@train#patch", {"model_ids": ["confidence"], "sure": 1}],
    }
    assert migrate_config(old) == expected
    assert migrate_config(expected) == expected


def test_checkpoint_settings_are_migrated(example_tables):
    old = json.dumps({"_target_": "shared_ops.old.Patch", "share": 1})
    new = json.dumps({"_target_": "shared_ops.new.Patch", "fraction": 1})
    migrated = migrate_stored_settings({"train#cut": old, "pairs_dir": "0 pairs"})
    assert migrated == {"train#patch": new, "pairs_dir": "0 pairs"}

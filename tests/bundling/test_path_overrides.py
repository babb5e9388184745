import subprocess
import sys
from pathlib import Path

import pytest
from fire.parser import DefaultParseValue
from monai.bundle import ConfigParser

from shared_ops.bundling.path_overrides import restore_path_overrides
from shared_ops.bundling.shipped import CLASSIFIER
from shared_ops.utils.errors import UsageError
from tests.helpers import load_csv


def parse_override(config_id, text, arguments=None):
    parser = ConfigParser({"other": "value", config_id: DefaultParseValue(text)})
    parser.parse()
    restore_path_overrides(parser, [f"--{config_id}", text] if arguments is None else arguments)
    return parser.get_parsed_content(config_id)


@pytest.mark.parametrize(
    "config_id", ["dataset_dir", "output_dir", "coarse_bundle", "initial_weights"]
)
@pytest.mark.parametrize("text", ["site#2", "a/b#2", "2024_01_15", "1.10", "0x1f", "(a)", "True"])
def test_a_path_is_used_as_typed(config_id, text):
    assert parse_override(config_id, text) == Path(text)
    assert parse_override(config_id, text, [f"--{config_id}={text}"]) == Path(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('"1.10"', "1.10"),
        ('"site#2"', Path("site#2")),
        ("['a#1','b']", [Path("a#1"), "b"]),
        ("None", None),
        ("$@other + '#'[:0]", "value"),
    ],
)
def test_quotes_lists_and_expressions_keep_their_meaning(text, expected):
    assert parse_override("dataset_dir", text) == expected


def test_a_comma_makes_a_list_only_of_inputs_that_are_no_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert list(parse_override("dataset_dir", "a,b")) == ["a", "b"]
    assert parse_override("output_dir", "a,b") == Path("a,b")
    (tmp_path / "a,b").mkdir()
    assert parse_override("dataset_dir", "a,b") == Path("a,b")


@pytest.mark.parametrize("text", ["a,b#2", "[2024_01_15,b]"])
def test_a_list_that_fire_changes_is_refused(text):
    with pytest.raises(UsageError, match="quote each path"):
        parse_override("dataset_dir", text)


def test_the_command_line_reads_and_writes_the_named_directories(crops, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site#2").mkdir()
    (tmp_path / "site#2" / "named.nii").write_bytes((crops / "images" / "s7.nii").read_bytes())
    command = [sys.executable, "-m", "monai.bundle", "run", "--dataset_dir", "site#2"]
    command += [
        "--output_dir",
        "2024_01_15",
        "--config_file",
        CLASSIFIER / "configs/inference.json",
    ]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert {row["scan"] for row in load_csv(tmp_path / "2024_01_15" / "domains.csv")} == {"named"}

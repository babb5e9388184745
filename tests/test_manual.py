import re
from importlib import import_module

import pytest

from shared_ops.cli.main import build_parser
from tests.helpers import BUNDLES, ROOT

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *BUNDLES.glob("*/docs/README.md")]
REFERENCE = (ROOT / "docs/reference.md").read_text()


def list_command_options(parser, prefix=""):
    """Map each command to its long options, except --help and --out."""
    if not parser._subparsers:
        options = {option for action in parser._actions for option in action.option_strings}
        return {prefix.strip(): options - {"-h", "--help", "-o", "--out"}}
    (group,) = parser._subparsers._group_actions
    options_by_command = {}
    for name, subparser in group.choices.items():
        options_by_command |= list_command_options(subparser, f"{prefix} {name}")
    return options_by_command


def test_reference_lists_each_command_with_its_options_and_function():
    rows = re.findall(r"^\| \[`([a-z ]+)`\].*?\|(.*)\| `(.*)\.(\w+)` \|$", REFERENCE, re.M)
    documented = {name: set(re.findall(r"--[\w-]+", cell)) for name, cell, *_ in rows}
    assert documented == list_command_options(build_parser())
    for *_, module, function in rows:
        assert callable(getattr(import_module(f"shared_ops.workflows.{module}"), function))


def test_reference_lists_each_config():
    assert set(re.findall(r"`(\w+\.json)`", REFERENCE)) == {
        path.name for path in BUNDLES.glob("*/configs/*.json")
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles
            ]

"""Hash the source code, so that a stored result is not reused after the code has changed."""

import hashlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path

PACKAGE_ROOT = Path(__file__).parents[1]
# No config references these packages, so a packed bundle omits them.
_COMMAND_PACKAGES = {"cli", "ecosystem", "experiments", "training", "phantom", "workflows"}
_SUFFIXES = {".py", ".html", ".npz", ".json", ".md"}


def _list_code() -> dict[str, Path]:
    files = {
        path.relative_to(PACKAGE_ROOT.parent).as_posix(): path
        for path in PACKAGE_ROOT.rglob("*")
        if path.suffix in _SUFFIXES
    }
    # Editors and file managers create hidden files, which an installed package lacks.
    return {name: files[name] for name in sorted(files) if "/." not in name}


def list_bundle_code() -> dict[str, Path]:
    """Return the files that configs can use, by their relative path in a packed bundle."""
    files = _list_code().items()
    return {name: path for name, path in files if name.split("/")[1] not in _COMMAND_PACKAGES}


def _hash_files(files: Mapping[str, Path]) -> str:
    digest = hashlib.sha256()
    for name, path in files.items():
        digest.update(name.encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]


@cache
def hash_bundle_code() -> str:
    """Return a hash of `list_bundle_code`, equal for installed, editable and packed copies."""
    return _hash_files(list_bundle_code())


@cache
def hash_all_code() -> str:
    """Return a hash of the whole package, including the commands and workflows."""
    return _hash_files(_list_code())

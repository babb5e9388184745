"""Replace the path components that identify a patient, and find the original path again.

A pseudonym is a hash of the component, so no output has to hold a mapping: the original is the
entry of the parent directory that has the same hash.
"""

import hashlib
import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from shared_ops.io.dicom.archives import Archive, split_member_path
from shared_ops.io.dicom.discovery import get_container_path, split_key
from shared_ops.io.files import get_stem, is_zip
from shared_ops.utils.image_errors import ImageError

_PSEUDONYM = re.compile(r"patient-[0-9a-f]{12}(\.[\w.]+)?")
# What de-identification tools write into PatientName and PatientID.
_PLACEHOLDER = re.compile(r"anon(ymous|ymi[sz]ed)?|unknown|none|na|patient|removed")
_UMLAUTS = str.maketrans({"ä": "ae", "ö": "oe", "ü": "ue", "ø": "oe", "å": "aa"})
# About 10 ms, which slows down an enumeration of patient ids.
_SCRYPT_COST = 2**12
_MIN_NUMBER_LENGTH = 3
_MIN_AFFIX_LENGTH = 4


def _split_words(text: str) -> list[str]:
    """Return the runs of letters and of digits, without case, accents and leading zeros."""
    decomposed = unicodedata.normalize("NFKD", text.casefold())
    unaccented = "".join(char for char in decomposed if not unicodedata.combining(char))
    return [word.lstrip("0") or "0" for word in re.findall(r"\d+|[^\W\d_]+", unaccented)]


def normalize_tokens(tokens: Iterable[str]) -> frozenset[str]:
    """Return the spellings of a header's `patient_tokens` that `matches_patient` compares."""
    spellings = (text for token in tokens for text in (token, token.translate(_UMLAUTS)))
    joined = ("".join(_split_words(text)) for text in spellings)
    return frozenset(text for text in joined if text and not _PLACEHOLDER.fullmatch(text))


def matches_patient(component: str, tokens: Collection[str]) -> bool:
    """Return whether a path `component` contains one of the normalized `tokens`.

    An initial or a number below 100 matches only the complete component, since SE1 and the like
    would otherwise match the patient id 1.
    """
    words = _split_words(get_stem(Path(component)))
    if "".join(words) in tokens:
        return True
    for start, word in enumerate(words):
        for stop in range(start + 1, len(words) + 1):
            text = "".join(words[start:stop])
            if text in tokens and len(text) >= (_MIN_NUMBER_LENGTH if text.isdigit() else 2):
                return True
        if word.isalpha() and _is_concatenated_name(word, tokens):
            return True
    return False


def _is_concatenated_name(word: str, tokens: Collection[str]) -> bool:
    """Match names without a separator, such as DoeJane, JDOE and MuellerCT."""
    for index in range(1, len(word)):
        halves = word[:index], word[index:]
        for name, rest in (halves, halves[::-1]):
            is_initial = len(rest) == 1 and len(name) > 2
            if name in tokens and (len(name) >= _MIN_AFFIX_LENGTH or rest in tokens or is_initial):
                return True
    return False


@cache
def compute_pseudonym(stored_parent: Path, component: str) -> str:
    """Return the pseudonym of `component`, with its file extension. The parent is the salt."""
    digest = hashlib.scrypt(
        os.fsencode(component), salt=bytes(stored_parent), n=_SCRYPT_COST, r=8, p=1, dklen=6
    )
    return f"patient-{digest.hex()}{component.removeprefix(get_stem(Path(component)))}"


def has_pseudonym(stored: str | Path) -> bool:
    return any(map(_PSEUDONYM.fullmatch, Path(stored).parts))


def is_stored_form(stored: str | Path, path: str | Path) -> bool:
    """Return whether `stored` is `path`, with any of its components as pseudonyms."""
    stored_parts = Path(stored).parts
    parts = Path(path).parts
    return len(stored_parts) == len(parts) and all(
        _is_stored_component(Path(*stored_parts[: index + 1]), part)
        for index, part in enumerate(parts)
        if part != stored_parts[index]
    )


def _is_stored_component(stored: Path, component: str) -> bool:
    is_pseudonym = bool(_PSEUDONYM.fullmatch(stored.name))
    return is_pseudonym and compute_pseudonym(stored.parent, component) == stored.name


def resolve_path(stored: str | Path) -> Path:
    """Return the original of a `stored` path. A pseudonym without an original stays as it is."""
    path = Path()
    prefix = Path()
    for part in Path(stored).parts:
        prefix /= part
        is_pseudonym = _PSEUDONYM.fullmatch(part) and not os.path.lexists(path / part)
        entries = _list_entries(path) if is_pseudonym else ()
        path /= next((name for name in entries if _is_stored_component(prefix, name)), part)
    return path


def _list_entries(directory: Path) -> Collection[str]:
    """List a directory, which may be inside a zip; empty if it cannot be listed."""
    try:
        container = get_container_path(directory)
        if not is_zip(container):
            return [entry.name for entry in directory.iterdir()]
        prefix = list(directory.relative_to(container).parts)
        members = map(split_member_path, Archive(container).list_members())
        depth = len(prefix)
        return {parts[depth] for parts in members if parts[:depth] == prefix and parts[depth:]}
    except (OSError, ImageError):
        return ()


class PathRedactor:
    """Converts paths to their stored form, with pseudonyms for identifying components.

    Args:
        stored_paths: from earlier runs. Their pseudonyms apply even if no header is readable.
    """

    def __init__(self, stored_paths: Iterable[str] = ()) -> None:
        self._identifying: set[Path] = set()
        prefixes = (prefix for path in map(Path, stored_paths) for prefix in (path, *path.parents))
        self._stored = {prefix for prefix in prefixes if _PSEUDONYM.fullmatch(prefix.name)}
        self._stored_parents = {prefix.parent for prefix in self._stored}

    def register_path(self, path: Path, tokens: Collection[str]) -> None:
        """Mark the components of `path` that match the normalized `tokens`, for all paths."""
        location = split_key(path)[0]
        for prefix in (location, *location.parents) if tokens else ():
            if matches_patient(prefix.name, tokens):
                self._identifying.add(prefix)

    def redact_path(self, path: Path) -> Path:
        """Return `path` with a pseudonym for each registered or previously redacted component."""
        prefix = Path()
        stored = Path()
        for part in path.parts:
            prefix /= part
            was_redacted = (
                stored in self._stored_parents
                and stored / compute_pseudonym(stored, part) in self._stored
            )
            is_identifying = was_redacted or prefix in self._identifying
            stored /= compute_pseudonym(stored, part) if is_identifying else part
        return stored

    def get_replacements(self, paths: Iterable[Path]) -> dict[str, str]:
        """Map each identifying prefix of `paths` to its stored form, for `redact_strings`."""
        replacements: dict[str, str] = {}
        for path in paths:
            stored = self.redact_path(path)
            pairs = zip((path, *path.parents), (stored, *stored.parents), strict=True)
            replacements |= {str(old): str(new) for old, new in pairs if old.name != new.name}
        return replacements


def redact_strings(value: Any, replacements: Mapping[str, str]) -> Any:
    """Apply `replacements`, the longest first, to a string or to those in a JSON value."""
    if not replacements:
        return value
    if isinstance(value, dict):
        return dict(redact_strings(list(value.items()), replacements))
    if isinstance(value, list | tuple):
        return [redact_strings(item, replacements) for item in value]
    if not isinstance(value, str):
        return value
    present = sorted((text for text in replacements if text in value), key=len, reverse=True)
    pattern = rf"(?<!\w)(?:{'|'.join(map(re.escape, present))})(?!\w)"
    return re.sub(pattern, lambda match: replacements[match[0]], value) if present else value

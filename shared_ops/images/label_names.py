"""Compare label names across the spellings of common data sets."""

import re
from collections.abc import Sequence

_SIDES = {"left": "left", "lt": "left", "l": "left", "right": "right", "rt": "right", "r": "right"}
_IGNORED_WORDS = {"and", "gland", "of", "the"}
# By the sorted words of a name. `arota` and `postcava` are the spellings of AMOS.
_SYNONYMS = {
    "arota": "aorta",
    "bladder gall": "gallbladder",
    "esophagus": "oesophagus",
    "ivc": "cava inferior vena",
    "postcava": "cava inferior vena",
    "portal splenic veins": "portal splenic vein",
    "suprarenal": "adrenal",
}
# BTCV's abbreviations. They are ambiguous alone: `lad` is also a coronary artery.
_BTCV_ABBREVIATIONS = {
    "rkid": "right kidney",
    "lkid": "left kidney",
    "gall": "gallbladder",
    "eso": "oesophagus",
    "sto": "stomach",
    "veins": "portal splenic vein",
    "rad": "right adrenal",
    "lad": "left adrenal",
}


def parse_label_name(name: str) -> tuple[str, str]:
    """Return the side ("left", "right" or "") and a key of the anatomy in `name`.

    The key is independent of case, separators, word order and common synonyms.
    """
    words = set(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))
    sides = {_SIDES[word] for word in words & _SIDES.keys()}
    anatomy = " ".join(sorted(words - _SIDES.keys() - _IGNORED_WORDS))
    return sides.pop() if len(sides) == 1 else "", _SYNONYMS.get(anatomy, anatomy)


def match_label_names(names: Sequence[str], known_names: Sequence[str]) -> list[str | None]:
    """Return for each of `names` the one of `known_names` for the same structure, or None."""

    def parse_all(label_set: Sequence[str]) -> list[tuple[str, str]]:
        is_btcv = any(name.casefold() in ("rkid", "lkid") for name in label_set)
        expansions = _BTCV_ABBREVIATIONS if is_btcv else {}
        return [parse_label_name(expansions.get(name.casefold(), name)) for name in label_set]

    known = dict(zip(parse_all(known_names), known_names, strict=True))
    return [
        name if name in known_names else known.get(key)
        for name, key in zip(names, parse_all(names), strict=True)
    ]

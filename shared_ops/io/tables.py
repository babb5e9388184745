"""Read and write CSV tables that are safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from shared_ops.io.layout import atomic_directory
from shared_ops.utils.errors import UsageError

_NUMBER = re.compile(r"[+-]\d*[.,]?\d+")
LIST_PREFIX = "list_"
Rows = Iterable[Mapping[str, Any]]


def _escape_cell(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula and not _NUMBER.fullmatch(value) else value


def prefix_reserved_columns(cells: Mapping[str, str], reserved: Collection[str]) -> dict[str, str]:
    """Return `cells` with `LIST_PREFIX` before each column name that is in `reserved`."""

    def find_unused_name(name: str) -> str:
        return find_unused_name(LIST_PREFIX + name) if name in cells or name in reserved else name

    return {
        find_unused_name(name) if name in reserved else name: cell for name, cell in cells.items()
    }


def check_replaceable(path: Path, *headers: Sequence[str]) -> None:
    """Raise UsageError if `path` exists and its first line is none of `headers`."""
    expected_lines = [_encode_csv(columns, ()).splitlines()[:1] for columns in headers]
    if path.exists() and path.read_bytes().splitlines()[:1] not in expected_lines:
        raise UsageError(f"{path}: not written by shiftseg; move it or choose another directory")


def _encode_csv(columns: Sequence[str], rows: Rows) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_escape_cell, columns))
    writer.writerows([_escape_cell(row.get(column)) for column in columns] for row in rows)
    return text.getvalue().encode(errors="replace")


def read_table(path: Path) -> list[dict[str, Any]]:
    """Return the rows of a table from `write_table`; an empty list if `path` does not exist."""
    if not path.exists():
        return []
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_table(path: Path, columns: Sequence[str], rows: Rows) -> None:
    """Write the `columns` of `rows` to `path` atomically, as UTF-8 CSV."""
    with atomic_directory(path.parent, path.parent) as staging_directory:
        (staging_directory / path.name).write_bytes(_encode_csv(columns, rows))


def write_editable_table(path: Path, columns: Sequence[str], rows: Rows) -> Path:
    """Write a table without overwriting a user's edits, and return its path.

    If `path` has different content, a number is appended to its stem.
    """
    rows = list(rows)
    content = _encode_csv(columns, rows)
    candidates = (
        path.with_stem(f"{path.stem}-{number}") if number > 1 else path for number in count(1)
    )
    target = next(file for file in candidates if not file.exists() or file.read_bytes() == content)
    write_table(target, columns, rows)
    return target

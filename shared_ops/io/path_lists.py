"""Read CSV lists of paths, with any common delimiter and encoding."""

import csv
import io
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PureWindowsPath

import charset_normalizer

from shared_ops.io.files import get_canonical_path
from shared_ops.utils.errors import UsageError

LIST_SUFFIXES = (".csv", ".tsv", ".txt")
MAX_LIST_BYTES = 2**28
USE_COLUMN = "use"
_TRUE_VALUES = ("yes", "y", "true", "1", "x")
_FALSE_VALUES = ("no", "n", "false", "0", "")
_DELIMITERS = ",;\t"
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
Row = list[str]


@dataclass
class _Table:
    """The non-blank `rows` parsed with `delimiter`, up to the first syntax `error`."""

    delimiter: str
    rows: list[Row]
    error: str = ""


def read_list(path: Path, is_header: Callable[[Row], bool]) -> tuple[Row | None, list[Row]]:
    """Return the header of the list `path` (None if it has none) and the rows below it.

    Blank rows are omitted, and so are rows whose `USE_COLUMN` is false or empty.

    Args:
        is_header: called with the lower-case cells of each row, until it returns True.

    Raises:
        UsageError: the file is too large or not text, or has an unclosed quote or an invalid
            value in `USE_COLUMN`.
    """
    if path.stat().st_size > MAX_LIST_BYTES:
        raise UsageError(f"{path}: exceeds the size limit of {MAX_LIST_BYTES:,} bytes for a list")
    text = _read_text(path)
    # The blank line makes a quote that is still open at the end span several lines.
    lines = [*io.StringIO(text, newline=""), "\n"]
    tables = [_parse_table(lines, delimiter) for delimiter in _DELIMITERS]
    for table in sorted(tables, key=lambda table: -max(map(len, table.rows[:1]), default=0)):
        for index, row in enumerate(table.rows):
            if is_header(header := [cell.lower() for cell in row]):
                # Rows above the header are titles.
                rows = _get_valid_rows(table, path)[index + 1 :]
                return row, [data_row for data_row in rows if _is_used(data_row, header, path)]
    return None, _get_valid_rows(max(tables, key=lambda table: text.count(table.delimiter)), path)


def _read_text(path: Path) -> str:
    matches = charset_normalizer.from_bytes(
        path.read_bytes(), cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    # charset_normalizer ranks by language statistics; prefer any valid Unicode decoding.
    match = min(matches, key=lambda match: match.encoding == "cp1252", default=None)
    if match is None or "\0" in str(match):
        raise UsageError(
            f"{path}: neither a directory nor a text list (UTF-8, Windows-1252, or UTF-16 with a "
            "byte order mark)"
        )
    return str(match)


def _parse_table(lines: list[str], delimiter: str) -> _Table:
    parse = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
    reader = parse(lines)
    table = _Table(delimiter, [])
    start = 0
    try:
        for row in reader:
            if reader.line_num > start + 1:
                # Only a well-formed quoted cell may span lines; a stray quote would merge rows.
                next(parse(lines[start : reader.line_num], strict=True))
            if any(map(str.strip, row)):
                table.rows.append([cell.strip() for cell in row])
            start = reader.line_num
    except csv.Error:
        table.error = (
            f"the row at line {start + 1} has an unclosed quote or an oversized cell: "
            f"{lines[start].strip()[:80]}"
        )
    return table


def _get_valid_rows(table: _Table, path: Path) -> list[Row]:
    if table.error:
        raise UsageError(f"{path}: {table.error}")
    return table.rows


def _is_used(row: Row, header: Row, path: Path) -> bool:
    default = "" if USE_COLUMN in header else "yes"
    value = dict(zip(header, row, strict=False)).get(USE_COLUMN, default).lower()
    if value not in _TRUE_VALUES + _FALSE_VALUES:
        raise UsageError(f"{path}: the column {USE_COLUMN} must be yes or no, not {value!r}")
    return value in _TRUE_VALUES


def make_absolute(path: Path) -> Path:
    """Resolve the directories in `path`, but keep the name of a symbolic link to a file.

    The .img file of a pair is replaced by its .hdr file.
    """
    return (
        path.resolve() if path.is_dir() else get_canonical_path(path.parent.resolve() / path.name)
    )


def resolve_listed_path(cell: str, list_path: Path) -> Path:
    """Return the absolute path for `cell`, which is relative to the directory of `list_path`.

    Raises:
        UsageError: `cell` has a Windows drive letter, and this system is not Windows.
    """
    if PureWindowsPath(cell).drive and not Path(cell).drive and not cell.startswith("/"):
        raise UsageError(f"{list_path}: {cell} is on a Windows drive; use its path on this machine")
    return make_absolute(list_path.parent / os.path.expanduser(cell.replace("\\", "/")))  # noqa: PTH111

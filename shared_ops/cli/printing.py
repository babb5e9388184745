"""Console output that several commands have in common."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from shared_ops.io.layout import VOLUMES_FILE


def print_dry_run_summary(path: Path, used_count: int, refused_count: int) -> None:
    print(
        f"Would use {used_count}, and refuse {refused_count}. "
        f"Edit this list, and pass it as input: {path}"
    )


def print_review_count(scan_count: int) -> None:
    if scan_count:
        subject = "1 scan needs" if scan_count == 1 else f"{scan_count} scans need"
        print(f"{subject} review: see the status review and its cause in {VOLUMES_FILE}.")


def print_table(columns: Sequence[str], records: Iterable[dict[str, Any]]) -> None:
    """Print `columns` of `records`, the first left-aligned and the others right-aligned."""
    rows = [columns, *([_format_cell(record.get(name)) for name in columns] for record in records)]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    for name, *cells in rows:
        print(name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="  ")


def _format_cell(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.3f}" if isinstance(value, float) else str(value)

"""Render the templates in `templates/` to self-contained HTML pages. All values are escaped."""

import base64
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from PIL import Image

PAGE_FILE = "report.html"
PAGE_PREFIX = (
    '<!doctype html><html lang="en"><meta charset="utf-8"><meta name=generator content=shiftseg>'
)


@dataclass(frozen=True)
class Table:
    """Column titles and rows of cells. Floats are shown with three decimals."""

    columns: Sequence[str]
    rows: Iterable[Sequence[Any]]


@dataclass(frozen=True)
class Section:
    """A part of a report. The fields that are set are rendered in this order."""

    title: str = ""
    text: str = ""
    table: Table | None = None
    image: Image.Image | None = None


def write_report_page(
    directory: Path, title: str, summary: Iterable[str], sections: Iterable[Section]
) -> None:
    """Write `directory / PAGE_FILE`: the lines of `summary` in bold, then the `sections`."""
    write_template(
        directory / PAGE_FILE, "report.html", title=title, summary=summary, sections=sections
    )


def write_template(path: Path, template_name: str, **variables: Any) -> None:
    """Render `templates/<template_name>` with `variables`, and write the page to `path`."""
    template = _create_environment().get_template(template_name)
    page = template.render(variables, page_prefix=PAGE_PREFIX)
    # A file name that is not valid UTF-8 contains surrogates, which cannot be encoded.
    path.write_text(page, encoding="utf-8", errors="replace")


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(data_url=_encode_data_url, thousands="{:,}".format)
    return environment


def _encode_data_url(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"

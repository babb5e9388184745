"""Write the report of an adaptation, as JSON and as an HTML page."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shared_ops import __version__
from shared_ops.adaptation.acceptance import AcceptanceResult
from shared_ops.io.layout import write_report
from shared_ops.visualization.page import Section, Table, write_report_page


@dataclass(frozen=True)
class AdaptationReport:
    """A strategy's comparison of two models: `fields` for report.json, the rest for the page.

    `fields` includes the strategy's format version.
    """

    acceptance: AcceptanceResult
    fields: dict[str, Any]
    title: str
    sections: list[Section]


def write_adaptation_report(
    directory: Path, report: AdaptationReport, failures: Mapping[str, str]
) -> None:
    """Write report.json and report.html. `failures` has the cause for each unusable input."""
    summary = report.acceptance.format_lines()
    common_fields = {
        "shiftseg": __version__,
        "weights": "adapted" if report.acceptance.is_accepted else "starting",
        "verified": report.acceptance.is_verified,
        "summary": summary,
    }
    write_report(directory, common_fields | report.fields | {"failures": failures})
    sections = list(report.sections)
    if failures:
        sections.insert(0, Section("Not used", table=Table(["Input", "Cause"], failures.items())))
    write_report_page(directory, report.title, summary, sections)

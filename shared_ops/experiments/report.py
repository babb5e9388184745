"""The tables, plots and HTML report of a comparison of methods."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from pathlib import Path

from PIL import Image

from shared_ops.experiments.statistics import (
    CASE_COLUMNS,
    MEAN,
    SUMMARY_COLUMNS,
    TEST_COLUMNS,
    MethodInfo,
    Row,
    average_by_subject,
)
from shared_ops.io.tables import write_table
from shared_ops.visualization.page import PAGE_FILE, Section, Table, write_report_page

CASES_FILE = "cases.csv"
SUMMARY_FILE = "summary.csv"
TESTS_FILE = "tests.csv"
BOX_PLOT_FILE = "boxes.png"
GRID_FILE = "grid.png"
FILES = (PAGE_FILE, CASES_FILE, SUMMARY_FILE, TESTS_FILE, BOX_PLOT_FILE, GRID_FILE)
_METRIC_TITLES = {"dice": "Dice", "msd_mm": "mean surface distance, mm"}
_METRIC_TITLES |= {"volume_agreement": "volume agreement", "accuracy": "balanced accuracy"}
_LEGEND = (
    "Scores are means over subjects, with 95% bootstrap intervals. Published scores, of full-size "
    "networks, are in square brackets. * marks a method that is not known to have converged, and "
    "is therefore not ranked. A structure that one mask lacks has Dice 0 and no distance."
)


@dataclass(frozen=True)
class Comparison:
    """The rows of the three CSV files, and a `grid` image of each method's mask on one case."""

    title: str
    methods: Mapping[str, MethodInfo]
    cases: list[Row]
    summary: list[Row]
    tests: list[Row]
    grid: Image.Image
    notes: list[str] = field(default_factory=list)

    def get_method_title(self, method: str) -> str:
        return self.methods[method].title + " *" * bool(self.methods[method].unconverged)

    @property
    def mean_rows(self) -> list[Row]:
        """Per method and cohort, the mean over structures of every metric except the distance."""
        return [
            row for row in self.summary if row["structure"] == MEAN and row["metric"] != "msd_mm"
        ]

    def get_metrics(self) -> dict[str, float]:
        return {f"{row['cohort']}/{row['method']}": row["mean"] for row in self.mean_rows}


@dataclass(frozen=True)
class PublishedResults:
    """A paper's `scores` by (cohort, metric, method, structure), and a `note` on comparability."""

    note: str
    scores: Mapping[tuple[str, ...], float]

    def get_value(self, row: Row) -> float | None:
        return self.scores.get(tuple(row[key] for key in SUMMARY_COLUMNS[:4]))


def write_comparison(directory: Path, comparison: Comparison, published: PublishedResults) -> None:
    """Write `FILES` into the existing `directory`."""
    summary = [row | {"published": published.get_value(row)} for row in comparison.summary]
    write_table(directory / CASES_FILE, CASE_COLUMNS, comparison.cases)
    write_table(directory / SUMMARY_FILE, (*SUMMARY_COLUMNS, "published"), summary)
    write_table(directory / TESTS_FILE, TEST_COLUMNS, comparison.tests)
    comparison.grid.save(directory / GRID_FILE)
    _draw_box_plots(comparison, directory / BOX_PLOT_FILE)
    sections = [
        Section(text=_LEGEND),
        Section(text=published.note),
        Section(
            table=_build_score_table(comparison, published, comparison.mean_rows, _format_heading)
        ),
        Section(table=_build_method_table(comparison)),
        *_build_detail_sections(comparison, published),
        Section(
            "Wilcoxon signed-rank tests, with Holm's correction",
            table=_build_test_table(comparison),
        ),
        Section("Subjects", image=Image.open(directory / BOX_PLOT_FILE).convert("RGB")),
        Section("One case", image=comparison.grid.convert("RGB")),
    ]
    write_report_page(directory, f"The {comparison.title} experiment", comparison.notes, sections)


def _build_score_table(
    comparison: Comparison,
    published: PublishedResults,
    rows: Sequence[Row],
    get_column: Callable[[Row], str],
    with_interval: bool = True,
) -> Table:
    """Pivot summary `rows` into one table row per method."""
    cells = {
        (row["method"], get_column(row)): _format_cell(row, published.get_value(row), with_interval)
        for row in rows
    }
    columns = list(dict.fromkeys(map(get_column, rows)))
    table_rows = [
        [comparison.get_method_title(method), *(cells.get((method, name), "") for name in columns)]
        for method in comparison.methods
    ]
    return Table(["Method", *columns], table_rows)


def _build_method_table(comparison: Comparison) -> Table:
    methods = comparison.methods.values()
    rows = [[method.title, method.labels, ", ".join(method.unconverged)] for method in methods]
    return Table(["Method", "Training data", "Not known to have converged"], rows)


def _build_detail_sections(
    comparison: Comparison, published: PublishedResults
) -> Iterator[Section]:
    build_table = partial(_build_score_table, comparison, published)
    summary = comparison.summary
    for cohort, metric in dict.fromkeys((row["cohort"], row["metric"]) for row in summary):
        rows = [row for row in summary if (row["cohort"], row["metric"]) == (cohort, metric)]
        structure_rows = [row for row in rows if row["structure"] != MEAN]
        structure_count = len({row["structure"] for row in structure_rows})
        if structure_count > 1 or any(map(published.get_value, structure_rows)):
            table = build_table(rows, lambda row: row["structure"].replace("_", " "), False)
            yield Section(f"{cohort}: {_METRIC_TITLES[metric]}", table=table)
    rows = [row for row in summary if (row["metric"], row["structure"]) == ("msd_mm", MEAN)]
    if rows:
        yield Section("Mean surface distance, mm", table=build_table(rows, itemgetter("cohort")))


def _build_test_table(comparison: Comparison) -> Table:
    rows = [
        [
            _format_heading(test),
            *(comparison.get_method_title(test[key]) for key in ("method", "reference")),
            test["difference"],
            *(f"{test[key]:.2g}" for key in ("p", "holm_p")),
        ]
        for test in comparison.tests
        if test["metric"] != "msd_mm"
    ]
    return Table(["Cohort", "Method", "Reference", "Difference", "p", "Corrected p"], rows)


def _format_heading(row: Row) -> str:
    count = "" if row["metric"] == "accuracy" else f", n = {row['subjects']}"
    return f"{row['cohort']}: {_METRIC_TITLES[row['metric']]}{count}"


def _format_cell(row: Row, published: float | None, with_interval: bool) -> str:
    text = f"{row['mean']:.3f}"
    if with_interval and row["low"] is not None:
        text += f" ({row['low']:.3f} to {row['high']:.3f})"
    return text if published is None else f"{text} [{published:.3f}]"


def _draw_box_plots(comparison: Comparison, path: Path) -> None:
    from matplotlib.figure import Figure

    values = average_by_subject(comparison.cases)
    methods = list(comparison.methods)
    panels = {
        (row["cohort"], row["metric"]): row
        for row in comparison.mean_rows
        if row["metric"] != "accuracy"
    }
    column_count = min(len(panels), 4)
    row_count = math.ceil(len(panels) / column_count)
    figure = Figure(
        (2 + 3.2 * column_count, row_count * (1 + 0.28 * len(methods))), layout="constrained"
    )
    for index, (key, row) in enumerate(panels.items()):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        subjects = [list(values.get((*key, method, MEAN), {}).values()) for method in methods]
        names = [
            comparison.get_method_title(method) * (index % column_count == 0) for method in methods
        ]
        axes.boxplot(subjects, orientation="horizontal", tick_labels=names)
        axes.invert_yaxis()
        axes.set_title(_format_heading(row).replace(": ", "\n"), size=10, parse_math=False)
    figure.savefig(path)

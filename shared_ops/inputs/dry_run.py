"""Write the result of a dry run as CSV lists, which the user can edit and pass as input."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shared_ops.inputs.discovery import Inputs, find_row, read_listed_rows
from shared_ops.inputs.redaction import build_redactor, get_replacements
from shared_ops.inputs.series_selection import SeriesSelection
from shared_ops.inputs.studies import DiscoveredStudies
from shared_ops.inputs.study_redaction import find_study_replacements
from shared_ops.io.dicom.series import Series
from shared_ops.io.layout import SELECTION_COLUMNS, SELECTION_FILE, SERIES_COLUMNS
from shared_ops.io.path_lists import USE_COLUMN
from shared_ops.io.pseudonyms import redact_strings
from shared_ops.io.tables import prefix_reserved_columns, write_editable_table
from shared_ops.utils.types import PHASES

PAIRS_FILE = "pairs.csv"


def write_scan_plan(
    selections: Sequence[SeriesSelection], inputs: Inputs, output_directory: Path
) -> Path:
    """Write `selections` as a list, with the columns of any list in `inputs`; return its path."""
    listed_rows = read_listed_rows(inputs)
    redactor = build_redactor(selections)
    rows = []
    replacements: dict[str, str] = {}
    for selection in selections:
        path = Path(selection.source)
        # The other series of a study come after its representative, and reuse its replacements.
        if selection.is_representative:
            replacements = get_replacements(selection, redactor)
        reason = redact_strings(selection.reason, replacements | redactor.get_replacements([path]))
        row = prefix_reserved_columns(find_row(path, listed_rows), SELECTION_COLUMNS)
        row |= {
            USE_COLUMN: "yes" if selection.used else "no",
            "path": str(redactor.redact_path(path)),
            "reason": reason,
        }
        rows.append(row | _describe_series(selection.source))
    columns = dict.fromkeys([*SELECTION_COLUMNS, *(key for row in rows for key in row)])
    return write_editable_table(output_directory / SELECTION_FILE, list(columns), rows)


def _describe_series(source: Path | Series) -> dict[str, Any]:
    if not isinstance(source, Series):
        return {}
    metadata = source.metadata
    acquisition = (len(source), round(source.step_mm, 2), metadata.kernel)
    cells = (metadata.number, metadata.description, metadata.modality, *acquisition)
    return dict(zip(SERIES_COLUMNS, cells, strict=True))


def write_pair_plan(
    studies: DiscoveredStudies, inputs: Sequence[Path], output_directory: Path
) -> Path:
    """Write the `studies` found in `inputs` as a list, with pseudonyms for patients' names."""
    rows = [
        {USE_COLUMN: "yes", "study": case["name"], "reason": "given"} | case
        for case in studies.cases
    ]
    rows += [
        {USE_COLUMN: "no", "study": name, "reason": reason}
        for name, reason in studies.failures.items()
    ]
    patient_column = ["patient"] if any("patient" in row for row in rows) else []
    columns = (USE_COLUMN, "study", *patient_column, *PHASES, "reason")
    rows = redact_strings(rows, find_study_replacements(inputs, studies))
    return write_editable_table(output_directory / PAIRS_FILE, columns, rows)

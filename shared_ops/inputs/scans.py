"""Build the datalist of the scans to segment."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shared_ops import ranks
from shared_ops.inputs.discovery import Inputs, find_row, read_listed_rows
from shared_ops.inputs.redaction import build_redactor, get_replacements
from shared_ops.inputs.series_selection import Scan, SeriesSelection, SeriesSelector
from shared_ops.io.dicom.discovery import get_scan_identity
from shared_ops.io.dicom.series import Series
from shared_ops.io.protocol import PROTOCOL_COLUMNS, read_file_metadata
from shared_ops.utils.errors import UsageError


def find_scans(
    inputs: Inputs | None, output_dir: str | Path, chooser: SeriesSelector | None = None
) -> list[dict[str, Any]]:
    """Return an entry for each file and DICOM study in `inputs`; see `build_entries`.

    Raises:
        UsageError: `inputs` is empty, or a list in it is invalid.
    """
    if not inputs:
        raise UsageError("no scans: pass --dataset_dir, a scan, a directory or a CSV list")
    selections = (chooser or SeriesSelector())(inputs)
    return build_entries(selections, inputs, Path(str(output_dir)))


def build_entries(
    selections: Sequence[SeriesSelection], inputs: Inputs, output_dir: Path
) -> list[dict[str, Any]]:
    """Return a datalist entry for each of `selections` that represents a file or a study.

    An entry has these keys:
        image, name: the scan, and the name of its result.
        reason, refused or skipped: why it is used, or why not.
        source, identity, study_sources: its path, its `identity` and the paths of its study's
            series, all as outputs store them. `redactions` does the same for messages.
        facts, listed: the columns from its header, and from its row in a list.
        alternatives, rejected: entries for `SeriesSelection.alternatives`, and
            `SeriesSelection.rejected`.
    """
    # Deferred: `outputs` imports MONAI, which `register` does not need and which takes seconds.
    from shared_ops.outputs.manifest import CohortManifest
    from shared_ops.outputs.result_names import assign_names

    redactor = build_redactor(selections, CohortManifest.read(output_dir).facts)
    rows = read_listed_rows(inputs)

    def build_entry(scan: Scan) -> dict[str, Any]:
        return {
            "image": scan,
            "source": str(redactor.redact_path(Path(scan))),
            "identity": str(redactor.redact_path(Path(get_scan_identity(scan)))),
            "facts": _get_metadata_columns(scan),
            "listed": find_row(Path(scan), rows),
        }

    entries = []
    representatives = (selection for selection in selections if selection.is_representative)
    for selection in sorted(representatives, key=lambda selection: selection.used):
        common_fields: dict[str, Any] = {
            "redactions": get_replacements(selection, redactor),
            "study_sources": [str(redactor.redact_path(series.path)) for series in selection.study],
            "rejected": list(selection.rejected),
        }
        outcome = "reason" if selection.used else "skipped" if selection.skipped else "refused"
        entry = build_entry(selection.source) | common_fields | {outcome: selection.reason}
        entry["alternatives"] = [
            build_entry(scan) | common_fields | {"reason": "the next eligible series"}
            for scan in selection.alternatives
        ]
        entries.append(entry)
    return ranks.run_on_main_process(lambda: assign_names(entries, output_dir))


def _get_metadata_columns(source: Scan) -> dict[str, str]:
    if isinstance(source, Series):
        return dict(zip(PROTOCOL_COLUMNS, source.metadata.protocol, strict=True))
    return read_file_metadata(source)

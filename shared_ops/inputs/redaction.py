"""Apply the patient tokens in the DICOM headers of a run to all of its paths."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from shared_ops.inputs.series_selection import Scan, SeriesSelection, SeriesSelector
from shared_ops.io.dicom.series import Series
from shared_ops.io.pseudonyms import PathRedactor, matches_patient, normalize_tokens

_REDACTED_FILE = "[redacted]"


def build_redactor(
    selections: Sequence[SeriesSelection], stored_paths: Iterable[str] = ()
) -> PathRedactor:
    """Return the redactor for the sources of `selections`; `stored_paths` as in `PathRedactor`."""
    redactor = PathRedactor(stored_paths)
    all_tokens: set[str] = set()
    scans = dict.fromkeys(
        scan for selection in selections for scan in (selection.source, *selection.study)
    )
    for scan in scans:
        if isinstance(scan, Series):
            tokens = normalize_tokens(scan.metadata.patient_tokens)
            all_tokens |= tokens
            for path in _get_paths(scan):
                redactor.register_path(path, tokens)
    # A damaged or converted file has no header, and may be of any patient of the run.
    for scan in scans:
        if not isinstance(scan, Series):
            redactor.register_path(scan, all_tokens)
    return redactor


def _get_paths(scan: Scan) -> list[Path]:
    if isinstance(scan, Series) and scan.file_error:
        return [scan.path, Path(scan.file_error.path)]
    return [Path(scan)]


def get_replacements(selection: SeriesSelection, redactor: PathRedactor) -> dict[str, str]:
    """Return the replacements for the paths and file names in messages about `selection`."""
    replacements: dict[str, str] = {}
    for scan in selection.study or (selection.source,):
        replacements |= redactor.get_replacements(_get_paths(scan))
        if isinstance(scan, Series) and (tokens := normalize_tokens(scan.metadata.patient_tokens)):
            components = {part for file in scan.files for part in file.split("/")}
            # A shorter name would also replace the numbers in a message.
            names = (name for name in components if len(name) > 2 and matches_patient(name, tokens))
            replacements |= dict.fromkeys(names, _REDACTED_FILE)
    return replacements


def find_replacements(paths: Sequence[str | Path]) -> dict[str, str]:
    """Read the DICOM headers below `paths`, and return the replacements for `redact_strings`."""
    selections = SeriesSelector()(list(paths))
    redactor = build_redactor(selections)
    replacements: dict[str, str] = {}
    for selection in selections:
        replacements |= get_replacements(selection, redactor)
    return replacements

"""Write the optional key file, which maps scan names to patient identifiers and paths."""

from collections.abc import Sequence
from pathlib import Path

from shared_ops.io.dicom.archives import Archive
from shared_ops.io.dicom.headers import read_dataset
from shared_ops.io.dicom.series import Series
from shared_ops.io.tables import check_replaceable, read_table, write_table
from shared_ops.utils.image_errors import wrap_read_errors
from shared_ops.utils.types import DataDict

_KEYWORDS = ("PatientID", "AccessionNumber", "StudyDate", "StudyInstanceUID", "SeriesInstanceUID")
_COLUMNS = ("scan", "source", *_KEYWORDS)


def write_key_file(scans: Sequence[DataDict], path: Path) -> None:
    """Add a row for each of the `scans` of `find_scans` that is DICOM or has a redacted path."""
    check_replaceable(path, _COLUMNS)
    rows = {row["source"]: row for row in read_table(path)}
    for scan in scans:
        source = str(Path(scan["image"]))
        if source != scan["source"]:
            rows[source] = rows.get(source, {}) | {"scan": scan["name"], "source": source}
        # A rejected series may have had the name that its replacement now uses.
        for rejected_series, _ in scan["rejected"]:
            if rows.get(str(Path(rejected_series)), {}).get("scan") == scan["name"]:
                del rows[str(Path(rejected_series))]
        if isinstance(series := scan["image"], Series):
            with wrap_read_errors(series.path):
                header = read_dataset(Archive(series.root), series.files[0])
            identifiers = {key: header.get(key) for key in _KEYWORDS} if header else {}
            rows[source] = {"scan": scan["name"], "source": source, **identifiers}
    write_table(path, _COLUMNS, rows.values())
    path.chmod(0o600)

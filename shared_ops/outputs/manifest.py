"""Read and write `cohort.json`: the state of an output directory beyond its scans' reports."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from shared_ops.io import layout
from shared_ops.io.pseudonyms import redact_strings
from shared_ops.utils.errors import UsageError
from shared_ops.utils.files import read_json
from shared_ops.utils.types import DataDict

# Format 2 adds `skipped`, and its sources may contain pseudonyms.
COHORT_FORMAT = 2


@dataclass
class CohortManifest:
    """The content of `cohort.json`.

    Attributes:
        facts: by source, the metadata columns from its image header.
        listed: by source, the user's columns from its row in a CSV input list.
        excluded: by scan identity, the reason in the list of `measure --exclude`.
        headers: all header rows written to `volumes.csv`; they identify it as shiftseg's.
        skipped: by source, the reason why the options of its latest run excluded it.
    """

    facts: dict[str, dict[str, str]] = field(default_factory=dict)
    listed: dict[str, dict[str, str]] = field(default_factory=dict)
    excluded: dict[str, str] = field(default_factory=dict)
    headers: list[list[str]] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, output_directory: Path) -> "CohortManifest":
        """Read any format up to `COHORT_FORMAT`; raise UsageError for any other file."""
        if not (path := output_directory / layout.MANIFEST_FILE).exists():
            return cls()
        stored = read_json(path)
        version = stored.pop("cohort_format", None) if isinstance(stored, dict) else None
        if not isinstance(version, int):
            raise UsageError(
                f"{path}: not written by shiftseg; move it or choose another output directory"
            )
        if version > COHORT_FORMAT:
            raise UsageError(
                f"{path}: has cohort_format {version}, but this version of shiftseg reads up to "
                f"{COHORT_FORMAT}; upgrade shiftseg"
            )
        return cls(**stored)

    def write(self, output_directory: Path) -> None:
        with layout.atomic_directory(output_directory, output_directory) as staging_directory:
            text = json.dumps({"cohort_format": COHORT_FORMAT, **asdict(self)})
            (staging_directory / layout.MANIFEST_FILE).write_text(text)

    def rename_sources(self, renamed: Mapping[str, str]) -> None:
        """Replace each source or identity that is a key of `renamed` by its value."""
        for table in (self.facts, self.listed, self.excluded, self.skipped):
            for source in renamed.keys() & table.keys():
                table[renamed[source]] = table.pop(source)  # type: ignore[assignment]

    def add_scans(self, scans: Sequence[DataDict], weights_sha256: str) -> None:
        """Merge the entries of `find_scans`. Columns from previous input lists are retained."""
        for scan in scans:
            source = scan["source"]
            self.facts[source] = scan["facts"] | {"weights_sha256": weights_sha256}
            self.facts[source]["scan"] = scan["name"]
            if scan["listed"]:
                self.listed[source] = self.listed.get(source, {}) | scan["listed"]
            for study_source in (source, *scan["study_sources"]):
                self.skipped.pop(study_source, None)
        for scan in scans:
            if "skipped" in scan:
                self.skipped[scan["source"]] = redact_strings(scan["skipped"], scan["redactions"])

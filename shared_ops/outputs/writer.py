"""The interface through which `InferenceEngine` writes predictions."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from shared_ops.utils.types import DataDict


class Writer:
    """Base class of result writers. Subclasses implement `write`."""

    def find_existing_result(self, item: DataDict) -> Path | None:
        """Return the path of an up-to-date result for `item`, whose scan is not loaded yet."""
        return None

    def write(self, item: DataDict, seconds: Mapping[str, float]) -> Path:
        """Write the prediction in `item` and return its path. `seconds` is the time per stage."""
        raise NotImplementedError

    def finalize_outputs(
        self, scans: Sequence[DataDict], results: Collection[Path], failures: Mapping[Path, str]
    ) -> None:
        """Called on every rank after the last scan, with the merged outcomes of all `scans`."""

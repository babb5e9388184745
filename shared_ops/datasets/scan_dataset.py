"""The dataset of `inference.json`, which also accepts the model zoo's `datalist` format."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from monai.data import Dataset

from shared_ops.inputs.scans import find_scans
from shared_ops.inputs.series_selection import SeriesSelector
from shared_ops.utils.errors import UsageError


class ScanDataset(Dataset):
    """The scans to segment, each with the keys that `find_scans` documents.

    Args:
        data: the result of `find_scans`, or a list of paths or of `{"image": path}`. Those paths
            are searched, selected and named like the ones in `dataset_dir`.
        transform: the preprocessing.
        output_dir: the output directory, in which the result names must be unique.
        chooser: selects the series of a DICOM study.

    Raises:
        UsageError: `data` is empty, or an entry has no path.
    """

    def __init__(
        self,
        data: Sequence[Any],
        transform: Callable[..., Any],
        output_dir: str | Path,
        chooser: SeriesSelector | None = None,
    ) -> None:
        if not isinstance(data, list | tuple) or not data:
            raise UsageError(f"datalist must be a list like [{{'image': PATH}}], not {data!r}")
        if not all(isinstance(entry, Mapping) and "facts" in entry for entry in data):
            data = find_scans([_get_image_path(entry) for entry in data], output_dir, chooser)
        super().__init__(data, transform)


def _get_image_path(entry: Any) -> Path:
    path = entry.get("image") if isinstance(entry, Mapping) else entry
    if not isinstance(path, str | Path):
        raise UsageError(f"a datalist entry must be a path or {{'image': PATH}}, not {entry!r}")
    return Path(path)

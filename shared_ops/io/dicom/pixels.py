"""Read the pixels of a series' slices, and convert them to the modality's unit."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from shared_ops.images.padding import AIR_HU, PADDING_HU, find_border_runs
from shared_ops.io.dicom.archives import Archive
from shared_ops.io.dicom.decoder import Decoder
from shared_ops.io.dicom.headers import read_dataset
from shared_ops.utils.image_errors import ImageError, wrap_read_errors

if TYPE_CHECKING:
    from pydicom import Dataset

RESCALE_KEYWORDS = {"slope": "RescaleSlope", "intercept": "RescaleIntercept"}
_IDENTITY = {"slope": 1.0, "intercept": 0.0}


def group_by_file(files: Sequence[str]) -> dict[str, list[int]]:
    """Return the indices in `files` of each distinct file name."""
    indices = defaultdict(list)
    for index, file in enumerate(files):
        indices[file].append(index)
    return dict(indices)


def complete_rescale(frames: np.ndarray, path: Path) -> np.ndarray:
    """Return a copy of `frames` in which a missing slope or intercept is that of the others.

    Raises:
        ImageError: some frames of the series `path` lack a value that varies among the others.
    """
    completed = frames.copy()
    for name, keyword in RESCALE_KEYWORDS.items():
        is_missing = np.isnan(frames[name])
        stated = np.unique(frames[name][~is_missing])
        if is_missing.any() and len(stated) > 1:
            raise ImageError(
                path,
                f"{is_missing.sum()} of {len(frames)} slices lack {keyword}, "
                "which varies among the others",
            )
        completed[name][is_missing] = stated[0] if len(stated) else _IDENTITY[name]
    return completed


def check_inferred_rescale(
    slices: np.ndarray, frames: np.ndarray, completed: np.ndarray, path: Path
) -> list[str]:
    """Return a warning if `complete_rescale` changed the values of any of `slices` (Z, Y, X).

    Raises:
        ImageError: such a slice matches its neighbour better without the inferred rescale.
    """
    applied = {
        name: np.isnan(frames[name]) & (completed[name] != _IDENTITY[name]) for name in _IDENTITY
    }
    is_inferred = applied["slope"] | applied["intercept"]
    if not is_inferred.any():
        return []
    keywords = " and ".join(RESCALE_KEYWORDS[name] for name in applied if applied[name].any())
    defect = f"{is_inferred.sum()} of {len(frames)} slices lack {keywords}"
    for lower in np.flatnonzero(np.diff(is_inferred)):
        index, neighbour = (lower, lower + 1) if is_inferred[lower] else (lower + 1, lower)
        values = slices[index].astype(np.float32)
        stored = (values - completed["intercept"][index]) / completed["slope"][index]
        if np.abs(stored - slices[neighbour]).mean() < np.abs(values - slices[neighbour]).mean():
            raise ImageError(path, f"{defect}, and the rescale of the others does not fit them")
    return [f"{defect}: the rescale of the other slices is applied"]


def find_rescale_jumps(slices: np.ndarray, frames: np.ndarray, min_jump: float) -> list[int]:
    """Return the indices of `slices` (Z, Y, X) at which the rescale and the values both change.

    Args:
        min_jump: the threshold on the median difference from the previous slice.
    """
    has_changed = (np.diff(frames["slope"]) != 0) | (np.diff(frames["intercept"]) != 0)
    return [
        int(index)
        for index in np.flatnonzero(has_changed) + 1
        if abs(np.median(slices[index].astype(np.float32) - slices[index - 1])) > min_jump
    ]


def read_slices(
    root: Path, files: Sequence[str], frames: np.ndarray, decode: Decoder
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the index and the rescaled pixels of each of `frames`, which are in `files`.

    Raises:
        ImageError: a file under `root` is damaged, or not a greyscale image.
    """
    archive = Archive(root)
    for file, indices in group_by_file(files).items():
        with wrap_read_errors(archive.get_display_path(file)):
            dataset = read_dataset(archive, file, include_pixels=True)
            if dataset is None or "PixelData" not in dataset:
                raise ValueError("its pixel data is missing")
            if dataset.PhotometricInterpretation != "MONOCHROME2":
                raise ImageError(
                    archive.get_display_path(file),
                    "a colour or inverted image: PhotometricInterpretation is "
                    f"{dataset.PhotometricInterpretation}; expected MONOCHROME2",
                )
            images = decode(dataset, frames["index"][indices].tolist())
            for index, frame, stored in zip(indices, frames[indices], images, strict=True):
                values = _apply_rescale(stored, frame["slope"], frame["intercept"])
                _replace_declared_padding(values, stored, dataset, frame)
                yield index, values


def _apply_rescale(stored: np.ndarray, slope: float, intercept: float) -> np.ndarray:
    # pydicom's `apply_modality_lut` returns float64, and ignores the rescale of enhanced frames.
    if slope == 1 and intercept.is_integer() and stored.itemsize < 4:
        return np.add(stored, int(intercept), dtype=np.int32)
    return stored * np.float32(slope) + np.float32(intercept)


def _replace_declared_padding(
    values: np.ndarray, stored: np.ndarray, dataset: "Dataset", frame: np.void
) -> None:
    declared = [dataset.get("PixelPaddingValue"), dataset.get("PixelPaddingRangeLimit")]
    limits = [limit for limit in declared if isinstance(limit, int)]
    if not limits:
        return
    if dataset.get("Modality") == "CT":
        is_background = max(limits) * frame["slope"] + frame["intercept"] <= AIR_HU
        replacement = PADDING_HU
    else:
        is_background = max(limits) <= 0
        replacement = 0
    if not is_background:
        values[find_border_runs((stored >= min(limits)) & (stored <= max(limits)))] = replacement

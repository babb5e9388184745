"""The geometry of a stack of parallel DICOM images, from their headers alone."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from nibabel.affines import from_matvec

from shared_ops.images.geometry import LPS_TO_RAS, Grid
from shared_ops.io.dicom.archives import Archive
from shared_ops.io.dicom.headers import Frame, SeriesMetadata
from shared_ops.io.dicom.slice_positions import (
    SAME_POSITION_MM,
    STEP_TOLERANCE,
    count_resampled_slices,
    find_irregular_steps,
    get_median_step,
    is_evenly_spaced,
)
from shared_ops.io.grid_validation import check_shape, make_checked_grid
from shared_ops.utils.image_errors import ImageError, wrap_read_errors

_FRAME_DTYPE = np.dtype(
    [("position", "f8", 3), ("index", "i4"), ("slope", "f8"), ("intercept", "f8")]
)


def compute_slice_normal(metadata: SeriesMetadata) -> np.ndarray:
    """Return the unit normal of the image plane in LPS coordinates; zeros if it is unknown."""
    axes = metadata.plane_axes
    normal = np.cross(axes[:3], axes[3:]) if axes else np.zeros(3)
    return normal / (np.linalg.norm(normal) or 1)


def compute_slice_locations(frames: Sequence[Frame]) -> np.ndarray:
    """Return the position of each of the parallel `frames` along their normal, in mm."""
    return np.array([frame.position for frame in frames]) @ compute_slice_normal(frames[0].metadata)


def get_mr_contrast_key(metadata: SeriesMetadata) -> tuple[object, ...]:
    """Return the attributes that distinguish MR images of one acquisition at one position."""
    return tuple(sorted(metadata.image_kinds)), metadata.echo_time_ms, metadata.inversion_time_ms


def _get_base_identifier(metadata: SeriesMetadata) -> tuple[object, ...]:
    # Adding 0 converts -0.0 to 0.0.
    axes = tuple(round(step, 3) + 0 for step in metadata.plane_axes)
    uids = metadata.study_uid, metadata.series_uid
    return metadata.patient_hash, *uids, metadata.image_type, metadata.size, axes


def build_series_keys(stacks: Sequence[Sequence[Frame]]) -> list[str]:
    """Return a key per stack, which does not change when slices are added.

    A key includes the acquisition and the MR contrast only if they are needed to make it unique.
    """
    first_frames = [stack[int(compute_slice_locations(stack).argmin())] for stack in stacks]
    base_identifiers = [_get_base_identifier(frame.metadata) for frame in first_frames]
    stack_counts = Counter(base_identifiers)
    identifiers = [
        (base, frame.acquisition if stack_counts[base] > 1 else ())
        for base, frame in zip(base_identifiers, first_frames, strict=True)
    ]
    contrasts = defaultdict(set)
    for identifier, frame in zip(identifiers, first_frames, strict=True):
        contrasts[identifier].add(get_mr_contrast_key(frame.metadata))
    keys = []
    for identifier, frame in zip(identifiers, first_frames, strict=True):
        is_ambiguous = len(contrasts[identifier]) > 1
        hashed = (identifier, get_mr_contrast_key(frame.metadata)) if is_ambiguous else identifier
        digest = hashlib.sha256(ascii(hashed).encode()).hexdigest()
        keys.append(f"series-{abs(frame.metadata.number)}-{digest[:8]}")
    return keys


def build_frame_table(frames: Sequence[Frame]) -> np.ndarray:
    """Return a structured array with the `position`, `index`, `slope` and `intercept` of frames."""
    rows = [(frame.position, frame.index, frame.slope, frame.intercept) for frame in frames]
    return np.array(rows, _FRAME_DTYPE)


@dataclass(frozen=True, eq=False)
class Series:
    """A stack of parallel slices, sorted by location; `read_series` reads its voxels.

    Attributes:
        path: identifies the series in messages, lists and reports.
        root: the directory or zip file that `files` are relative to.
        key: distinguishes it from other series in the same directory.
        files, frames: per slice, its file name and its row of `build_frame_table`.
        file_error: the error of an unreadable file that may be one of its slices.
        repeated_frames: additional frames at the position of a slice, with that slice's index.
    """

    path: Path
    root: Path
    key: str
    metadata: SeriesMetadata
    acquisition: tuple[str, ...]
    files: tuple[str, ...]
    frames: np.ndarray
    file_error: ImageError | None = None
    repeated_frames: tuple[tuple[int, Frame], ...] = ()

    @classmethod
    def from_frames(cls, root: Path, frames: Sequence[Frame], key: str) -> "Series":
        """Sort `frames` by location. Of several at one location, the first acquired is used."""
        locations = compute_slice_locations(frames)
        order = np.argsort(locations, kind="stable")
        is_new_location = np.diff(locations[order]) > SAME_POSITION_MM
        is_new_location |= not frames[0].metadata.plane_axes
        groups = [
            sorted((frames[index] for index in indices), key=_get_acquisition_order)
            for indices in np.split(order, np.flatnonzero(is_new_location) + 1)
        ]
        slices = [group[0] for group in groups]
        repeats = tuple((index, frame) for index, group in enumerate(groups) for frame in group[1:])
        files = tuple(frame.file for frame in slices)
        first = slices[0]
        table = build_frame_table(slices)
        return cls(root, root, key, first.metadata, first.acquisition, files, table, None, repeats)

    def __fspath__(self) -> str:
        return str(self.path)

    def __len__(self) -> int:
        return len(self.files)

    @property
    def slice_locations(self) -> np.ndarray:
        """The position of each slice along the slice normal, in mm."""
        return self.frames["position"] @ compute_slice_normal(self.metadata)

    @property
    def step_mm(self) -> float:
        """The median distance between adjacent slices."""
        return get_median_step(self.slice_locations)

    @property
    def is_localizer(self) -> bool:
        return "LOCALIZER" in self.metadata.image_type

    @property
    def has_even_steps(self) -> bool:
        return is_evenly_spaced(self.slice_locations, self._pixel_mm / 2)

    @property
    def _pixel_mm(self) -> float:
        return float(np.linalg.norm(np.reshape(self.metadata.plane_axes, (2, 3)), axis=1).min())

    def is_continued_by(self, other: "Series") -> bool:
        """Return whether `other` is a parallel, non-overlapping stack with the same series UID."""
        uid = self.metadata.series_uid
        if other is self or not uid or other.metadata.series_uid != uid:
            return False
        normal = compute_slice_normal(self.metadata)
        start, end = self.slice_locations[[0, -1]]
        other_locations = other.frames["position"] @ normal
        overlap_count = np.count_nonzero((other_locations >= start) & (other_locations <= end))
        is_parallel = abs(normal @ compute_slice_normal(other.metadata)) > 0.999
        is_same_type = other.metadata.image_type == self.metadata.image_type
        return bool(is_parallel and is_same_type and overlap_count < 2)

    def get_file_signatures(self) -> list[tuple[int, ...]]:
        """Return `Archive.get_file_signature` of each file; raise ImageError if one is missing."""
        files = dict.fromkeys([*self.files, *(frame.file for _, frame in self.repeated_frames)])
        with wrap_read_errors(self.path):
            return list(map(Archive(self.root).get_file_signature, files))

    def compute_grid(self) -> Grid:
        """Return the grid: sheared for a tilted gantry, and with the smallest of uneven steps.

        Raises:
            ImageError: a slice is missing, damaged or displaced from the stack's axis.
        """
        if self.file_error:
            raise ImageError(self.path, f"may lack a slice: {self.file_error}")
        normal = compute_slice_normal(self.metadata)
        if not normal.any():
            raise ImageError(self.path, "its DICOM images have no position or orientation")
        check_shape(self.path, (*self.metadata.size, len(self)))
        locations = self.slice_locations
        slice_count = len(self)
        if not self.has_even_steps:
            self._check_steps()
            slice_count = count_resampled_slices(locations)
        shape = (*self.metadata.size, slice_count)
        check_shape(self.path, shape)
        positions = self.frames["position"]
        span = positions[-1] - positions[0]
        if np.linalg.norm(np.cross(span, normal)) < 0.1 * self._pixel_mm:
            span = normal * (span @ normal)
        expected = positions[0] + np.outer((locations - locations[0]) / np.ptp(locations), span)
        offsets = np.linalg.norm(positions - expected, axis=1)
        if offsets.max() > max(STEP_TOLERANCE * self.step_mm, self._pixel_mm / 2):
            name = self.format_slice_name(offsets.argmax())
            raise self.build_error(f"{name} is {offsets.max():.1f} mm off the axis of the stack")
        in_plane_axes = np.reshape(self.metadata.plane_axes, (2, 3))
        axes = np.transpose([*in_plane_axes, span / (slice_count - 1)])
        return make_checked_grid(self.path, shape, LPS_TO_RAS @ from_matvec(axes, positions[0]))

    def _check_steps(self) -> None:
        indices = find_irregular_steps(self.slice_locations)
        if not indices.size:
            return
        index = indices[0]
        step = np.diff(self.slice_locations)[index]
        defect = "a slice is missing" if step > self.step_mm else "uneven slices"
        raise self.build_error(
            f"{defect}: a gap of {step:.3g} mm between {self.format_slice_name(index)} and "
            f"{self.format_slice_name(index + 1)}, but the median step is {self.step_mm:.3g} mm"
            + (f" ({len(indices)} such gaps)" if indices.size > 1 else "")
        )

    def build_error(self, cause: str) -> ImageError:
        """Return an error with `cause`, followed by `describe_merged_uids`."""
        return ImageError(self.path, "; ".join([cause, *self.describe_merged_uids()]))

    def describe_merged_uids(self) -> list[str]:
        """Return a warning if files with different UIDs were merged into this series."""
        uids = " and ".join(self.metadata.merged_uids)
        return [f"its files differ in {uids}, and are grouped by their geometry"] if uids else []

    def format_slice_name(self, slice_index: int | np.integer) -> str:
        """Return a slice's file name, and its frame number if that file has several slices."""
        file = self.files[slice_index]
        frame_number = self.frames["index"][slice_index] + 1
        return f"{file} frame {frame_number}" if self.files.count(file) > 1 else file


def _get_acquisition_order(frame: Frame) -> tuple[object, ...]:
    # By length first, so that 9 precedes 10, and a file precedes its copy.
    return [(len(text), text) for text in (*frame.acquisition, frame.file)], frame.index

"""Group DICOM frames into stacks of parallel slices that each form one volume."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from shared_ops.io.dicom.headers import Frame
from shared_ops.io.dicom.series import compute_slice_locations, get_mr_contrast_key
from shared_ops.io.dicom.slice_positions import SAME_POSITION_MM, is_evenly_spaced

# The keys, tried in order, that separate two stacks with the same series UID.
_SPLIT_KEYS: tuple[Callable[[Frame], Hashable], ...] = (
    lambda frame: _get_directory(frame),
    lambda frame: frame.metadata.image_type,
    lambda frame: frame.acquisition,
    lambda frame: get_mr_contrast_key(frame.metadata),
)
# The keys, tried in order, that merge slices to which an anonymiser gave distinct UIDs.
_MERGE_KEYS: tuple[Callable[[Frame], Hashable], ...] = (
    lambda frame: (frame.metadata.study_uid, frame.metadata.number),
    lambda frame: (_get_directory(frame), frame.metadata.number),
    lambda frame: (_get_directory(frame), frame.metadata.description),
    lambda frame: (frame.metadata.number, frame.metadata.description),
)
_MIN_MERGED_POSITION_COUNT = 5
_UID_KEYWORDS = {"study_uid": "StudyInstanceUID", "series_uid": "SeriesInstanceUID"}


def group_into_stacks(frames: Iterable[Frame]) -> list[list[Frame]]:
    """Group `frames` by UID and plane, then merge fragments and split overlapping stacks."""
    stacks = _group_by_plane(
        frames, lambda frame: (frame.metadata.study_uid, frame.metadata.series_uid)
    )
    for get_key in _MERGE_KEYS:
        stacks = _merge_single_slices(stacks, get_key)
    stacks = _merge_sections(stacks)
    for get_key in _SPLIT_KEYS:
        stacks = [part for stack in stacks for part in _split_interleaved_stack(stack, get_key)]
    return stacks


def _get_directory(frame: Frame) -> str:
    return frame.file.rpartition("/")[0]


def _group_by_plane(
    frames: Iterable[Frame], get_key: Callable[[Frame], Hashable]
) -> list[list[Frame]]:
    stacks_by_key: dict[Hashable, list[list[Frame]]] = defaultdict(list)
    for frame in frames:
        metadata = frame.metadata
        key = metadata.patient_hash, get_key(frame), metadata.size, len(metadata.plane_axes)
        for stack in stacks_by_key[key]:
            if _is_same_plane(stack[0].metadata.plane_axes, metadata.plane_axes):
                stack.append(frame)
                break
        else:
            stacks_by_key[key].append([frame])
    return [stack for stacks in stacks_by_key.values() for stack in stacks]


def _count_positions(stack: list[Frame]) -> int:
    return len({frame.position for frame in stack})


def _get_protocol_key(frame: Frame) -> Hashable:
    return frame.metadata.modality, frame.metadata.image_type, frame.metadata.kernel


def _merge_single_slices(
    stacks: list[list[Frame]], get_key: Callable[[Frame], Hashable]
) -> list[list[Frame]]:
    """Merge the stacks of one position that share `get_key`, a plane and a protocol."""
    singles = [frame for stack in stacks if _count_positions(stack) == 1 for frame in stack]
    groups = _group_by_plane(singles, lambda frame: (get_key(frame), _get_protocol_key(frame)))
    merged = [group for group in groups if _count_positions(group) >= _MIN_MERGED_POSITION_COUNT]
    return _replace_stacks(stacks, merged)


def _merge_sections(stacks: list[list[Frame]]) -> list[list[Frame]]:
    """Merge stacks that differ in SeriesInstanceUID alone and form one evenly spaced stack."""
    frames = (frame for stack in stacks for frame in stack)
    groups = _group_by_plane(
        (frame for frame in frames if frame.metadata.plane_axes and frame.metadata.study_uid),
        lambda frame: (
            frame.metadata.study_uid,
            frame.metadata.number,
            _get_directory(frame),
            _get_protocol_key(frame),
        ),
    )
    merged = []
    for group in groups:
        if len({frame.metadata.series_uid for frame in group}) > 1:
            locations = compute_slice_locations(group)
            series_uids = [group[index].metadata.series_uid for index in np.argsort(locations)]
            locations.sort()
            is_consecutive = len(list(groupby(series_uids))) == len(set(series_uids))
            has_overlap = np.diff(locations).min() <= SAME_POSITION_MM
            if is_consecutive and not has_overlap and is_evenly_spaced(locations):
                merged.append(group)
    return _replace_stacks(stacks, merged)


def _replace_stacks(stacks: list[list[Frame]], merged: list[list[Frame]]) -> list[list[Frame]]:
    """Move frames from `stacks` to `merged`, and clear the UIDs that differ within those."""
    if not merged:
        return stacks
    moved = {id(frame) for stack in merged for frame in stack}
    result = [[frame for frame in stack if id(frame) not in moved] for stack in stacks]
    for stack in merged:
        uids = {name: {getattr(frame.metadata, name) for frame in stack} for name in _UID_KEYWORDS}
        names = [name for name in uids if len(uids[name]) > 1]
        changes: dict[str, Any] = dict.fromkeys(names, "")
        changes["merged_uids"] = tuple(_UID_KEYWORDS[name] for name in names)
        result.append(
            [replace(frame, metadata=replace(frame.metadata, **changes)) for frame in stack]
        )
    return [stack for stack in result if stack]


def _is_same_plane(axes: tuple[float, ...], other_axes: tuple[float, ...]) -> bool:
    return axes == other_axes or np.allclose(axes, other_axes, rtol=0, atol=1e-3)


def _split_interleaved_stack(
    stack: list[Frame], get_key: Callable[[Frame], Hashable]
) -> list[list[Frame]]:
    """Split `stack` by `get_key` if the parts are separate scans of the same anatomy."""
    groups: dict[Hashable, list[Frame]] = defaultdict(list)
    for frame in stack:
        groups[get_key(frame)].append(frame)
    parts = list(groups.values())
    if len(parts) == 1 or min(map(len, parts)) < 2:
        return [stack]
    locations = [np.unique(compute_slice_locations(part)) for part in parts]
    all_locations = np.sort(np.concatenate(locations))
    # Consecutive acquisitions of one scan may repeat a few slices at their boundary.
    repeat_count = np.count_nonzero(np.diff(all_locations) <= SAME_POSITION_MM)
    is_repeated = repeat_count > min(map(len, locations)) / 2
    # An MRI may acquire odd and even slices separately; an interleaved CT has two phases.
    is_ct = stack[0].metadata.modality == "CT"
    is_interleaved = is_ct and sum(map(np.ptp, locations)) > 1.5 * np.ptp(all_locations)
    return parts if is_repeated or is_interleaved else [stack]

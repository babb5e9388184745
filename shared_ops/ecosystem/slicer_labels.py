"""Translate label names and ids to and from the conventions of 3D Slicer's MONAI Label plugin."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from shared_ops.images.label_ids import remap_labels
from shared_ops.images.label_names import match_label_names
from shared_ops.io.checks import find_present_ids
from shared_ops.io.reader import read_labels_like
from shared_ops.io.volume import Volume
from shared_ops.utils.image_errors import ImageError

# The plugin does not export `background` and its two scribble segments, but `idx` counts them.
_MAX_UNEXPORTED_SEGMENT_COUNT = 3


def format_label_names(ids_by_name: Mapping[str, int]) -> dict[str, int] | list[str]:
    """Return the `label_names` field of an inference result.

    The plugin assigns voxel value N to the Nth name. It discards the ids of a dict and skips
    empty names in a list, so non-consecutive ids need a list with "" for each unused id.
    """
    names_by_id = {label_id: name for name, label_id in ids_by_name.items()}
    names = [names_by_id.get(label_id, "") for label_id in range(1, max(names_by_id) + 1)]
    if "" in names:
        return names
    return {name: label_id for label_id, name in enumerate(names, start=1)}


def read_submitted_mask(
    path: Path, metadata: Mapping[str, Any], scan: Volume
) -> tuple[Volume, dict[int, str] | None]:
    """Read a submitted mask in the axis order of `scan`.

    Args:
        metadata: the `params` of the submission, as the datastore holds them.

    Returns:
        The mask, and the segment name of each voxel value; None if the client named none.

    Raises:
        ImageError: the mask is unreadable or not on the grid of `scan`, or `label_info` is invalid.
    """
    if path.name.endswith(".seg.nrrd"):
        # Imported here because only MONAI Label's environment has pynrrd.
        from shared_ops.ecosystem.slicer_nrrd import read_segmentation

        return read_segmentation(path, scan)
    mask = read_labels_like(path, scan)
    try:
        return mask, _get_segment_names(metadata, find_present_ids(mask.array))
    except (KeyError, TypeError, ValueError) as error:
        raise ImageError(path, "each entry of label_info needs a name and an idx") from error


def _get_segment_names(
    metadata: Mapping[str, Any], voxel_values: Collection[int]
) -> dict[int, str] | None:
    if label_names := metadata.get("label_names"):
        return {int(label_id): name for name, label_id in dict(label_names).items()}
    if not (segments := metadata.get("label_info")):
        return None
    names = [str(segment["name"]) for segment in segments]
    indices = [int(segment["idx"]) for segment in segments]
    # The plugin always sends `model`, and numbers voxels by the order of `label_info`.
    is_from_slicer = (
        "model" in metadata
        and indices == sorted(indices)
        and indices[-1] <= len(names) + _MAX_UNEXPORTED_SEGMENT_COUNT
        and max(voxel_values, default=0) <= len(names)
    )
    if is_from_slicer:
        return dict(enumerate(names, start=1))
    return dict(zip(indices, names, strict=True))


def convert_to_model_ids(
    mask: Volume, segment_names: Mapping[int, str], ids_by_name: Mapping[str, int]
) -> Volume:
    """Give each segment of `mask` the id of its name. Common spellings and synonyms match.

    Raises:
        ImageError: a voxel value has no name, or its name is not in `ids_by_name`.
    """
    known_ids = {"background": 0, **ids_by_name}
    matches = match_label_names(list(segment_names.values()), list(known_ids))
    matches_by_value = dict(zip(segment_names, matches, strict=True))
    new_ids = {}
    for value in sorted(find_present_ids(mask.array)):
        if value not in segment_names:
            raise ImageError(mask.path, f"has the voxel value {value}, which label_info lacks")
        if not (match := matches_by_value[value]):
            raise ImageError(
                mask.path,
                f"has the segment {segment_names[value]!r}, "
                f"but the model's labels are {', '.join(ids_by_name)}",
            )
        new_ids[value] = known_ids[match]
    return replace(mask, array=remap_labels(mask.array, new_ids))

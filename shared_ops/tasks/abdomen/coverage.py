"""Predict each abdominal organ's position, and test whether the field of view covers it."""

from collections.abc import Mapping

import numpy as np

from shared_ops.io.field_of_view import FieldOfView
from shared_ops.tasks.abdomen.atlas import ORGANS

# The predicted centre must lie this far inside the field of view, along right, anterior and
# superior. Among patients, a face of an organ has a standard deviation of 10 to 27 mm.
COVERAGE_MARGIN_MM = (20, 20, 40)
# A face of a bounding box that is nearer to the edge of the field of view may be a truncation.
_FACE_CLEARANCE_MM = 10
_OPPOSITE_SIDES = {"left": "right", "right": "left"}


def predict_organ_centres(
    field: FieldOfView, organ_names: Mapping[int, str], is_mirrored: bool
) -> dict[int, np.ndarray]:
    """Return by label id the expected world position in mm; empty if no organ locates the atlas.

    The atlas is translated by the median offset of the bounding-box faces that are not truncated.

    Args:
        organ_names: by label id, a key of `ORGANS`.
        is_mirrored: the patient has situs inversus.
    """
    atlas_boxes = {label: _get_atlas_box(name, is_mirrored) for label, name in organ_names.items()}
    offsets = []
    is_intact = []
    for label, name in organ_names.items():
        if label in field.label_indices and not ORGANS[name].is_tubular:
            points = field.grid.affine[:3, :3] @ field.label_indices[label]
            box = np.stack([points.min(1), points.max(1)]) + field.grid.affine[:3, 3]
            offsets.append(box - atlas_boxes[label])
            probes = _get_face_centres(box.mean(0), np.ptp(box, axis=0) / 2 + _FACE_CLEARANCE_MM)
            is_intact.append(field.contains_points(probes).reshape(2, 3))
    if not offsets:
        return {}
    is_used = np.concatenate(is_intact)
    # Where every face is truncated, their median centres the atlas on the visible parts.
    is_used |= ~is_used.any(0)
    translation = np.nanmedian(np.where(is_used, np.concatenate(offsets), np.nan), axis=0)
    return {label: box.mean(0) + translation for label, box in atlas_boxes.items()}


def is_position_covered(field: FieldOfView, centre: np.ndarray) -> bool:
    """Return whether `field` contains the world position `centre` with `COVERAGE_MARGIN_MM`."""
    probes = _get_face_centres(centre, np.array(COVERAGE_MARGIN_MM))
    return bool(field.contains_points(probes).all())


def _get_atlas_box(name: str, is_mirrored: bool) -> np.ndarray:
    """Return the minimum and the maximum corner, (2, 3)."""
    if not is_mirrored:
        return np.reshape(ORGANS[name].box_mm, (3, 2)).T
    counterpart = "_".join(_OPPOSITE_SIDES.get(word, word) for word in name.split("_"))
    return np.sort(_get_atlas_box(counterpart, False) * (-1, 1, 1), axis=0)


def _get_face_centres(centre: np.ndarray, half_extent: np.ndarray) -> np.ndarray:
    """Return the centres of a box's three lower faces, then of its upper ones, (6, 3)."""
    return centre + np.concatenate([-np.diag(half_extent), np.diag(half_extent)])

"""Detect a body or organs of a size that the abdomen's networks were not trained on."""

import math
from collections.abc import Collection, Mapping

import numpy as np

from shared_ops.io.field_of_view import FieldOfView
from shared_ops.quality_control.status import IMPLAUSIBLE_VOLUME
from shared_ops.tasks.abdomen.atlas import ORGANS

# The cube root of the median ratio of organ volume to typical volume.
ORGAN_SCALE_RANGE = (0.76, 1.25)
# Of the circle with the area of the body's cross-section at the liver's centre.
BODY_DIAMETER_RANGE_MM = (190, 480)
_MIN_ORGAN_COUNT = 3
# The volumes of the gallbladder and the stomach depend on their filling.
_SCALE_ORGANS = ("liver", "spleen", "right_kidney", "left_kidney", "pancreas")
_MIN_BODY_HU = -120
_LIKELY_CAUSE = "the voxel sizes may be wrong"


def check_organ_volume(name: str, volume_ml: float, is_cut_off: bool) -> str | None:
    """Return a review reason if `volume_ml` is implausible for the organ `name` of `ORGANS`."""
    minimum, maximum = ORGANS[name].volume_range_ml
    if volume_ml <= maximum and (is_cut_off or volume_ml >= minimum):
        return None
    return f"{IMPLAUSIBLE_VOLUME}: {volume_ml:.4g} ml, expected {minimum:g} to {maximum:g} ml"


def check_organ_scale(volumes_ml: Mapping[str, float], cut_off: Collection[str]) -> str | None:
    """Return a review reason if the organs are jointly too large or too small for an adult.

    Args:
        volumes_ml: of the detected organs, by key of `ORGANS`.
        cut_off: the organs whose volume is only a lower bound.
    """
    scales = {
        name: (volumes_ml[name] / ORGANS[name].volume_ml) ** (1 / 3)
        for name in _SCALE_ORGANS
        if name in volumes_ml
    }
    complete_scales = [scale for name, scale in scales.items() if name not in cut_off]
    if len(complete_scales) >= _MIN_ORGAN_COUNT:
        scale = float(np.median(complete_scales))
    elif len(scales) >= _MIN_ORGAN_COUNT:
        # A lower bound can only show that the organs are too large.
        scale = max(1.0, float(np.median(list(scales.values()))))
    else:
        return None
    if ORGAN_SCALE_RANGE[0] <= scale <= ORGAN_SCALE_RANGE[1]:
        return None
    return (
        f"implausible size: organs are {scale:.1f} times a typical adult's in length, "
        f"so {_LIKELY_CAUSE}"
    )


def check_body_diameter(field: FieldOfView, liver_label: int) -> str | None:
    """Return a review reason if the body in a CT is too thin or too wide for an adult."""
    if liver_label not in field.label_indices:
        return None
    slice_index = int(field.label_indices[liver_label][2].mean())
    is_body = (field.values[..., slice_index] > _MIN_BODY_HU) & ~field.is_padding[..., slice_index]
    diameter_mm = 2 * math.sqrt(is_body.sum() * field.grid.spacing[:2].prod() / math.pi)
    minimum, maximum = BODY_DIAMETER_RANGE_MM
    if minimum <= diameter_mm <= maximum:
        return None
    # A field of view that truncates organs in the plane shows only a part of the body.
    if diameter_mm < minimum and field.find_labels_near_edge(0, axes=(0, 1)):
        return None
    return (
        f"implausible size: the body's diameter is {diameter_mm:.0f} mm, expected {minimum} to "
        f"{maximum} mm for an adult, so {_LIKELY_CAUSE}"
    )

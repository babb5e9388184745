"""Typical positions, volumes and quality scores of the abdominal organs."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class OrganReference:
    """Boxes and volumes are medians of the 22 BTCV training cases.

    Attributes:
        box_mm: minimum and maximum along right, anterior and superior, from a common origin.
        volume_range_ml: a whole organ outside it is implausible.
        min_quality: a mask with a lower quality score has low confidence.
        is_removable: surgery commonly removes it, and the network was trained on such scans.
        is_tubular: it continues beyond the abdomen, so its length depends on the scan's.
    """

    box_mm: tuple[int, int, int, int, int, int]
    volume_ml: float
    volume_range_ml: tuple[float, float]
    min_quality: float
    is_removable: bool = False
    is_tubular: bool = False


MIN_LIVER_QUALITY = 0.92
MIN_SPLEEN_QUALITY = 0.85
MIN_KIDNEY_QUALITY = 0.83
MIN_GALLBLADDER_QUALITY = 0.74
MIN_MEDIUM_ORGAN_QUALITY = 0.72
MIN_THIN_ORGAN_QUALITY = 0.55
_ANY_VOLUME = (0, math.inf)

# Their thoracic part is outside the scans that the networks were trained on.
ALWAYS_PARTIAL_ORGANS = ("aorta", "oesophagus")

ORGANS = {
    "spleen": OrganReference(
        (-124, -28, -62, 39, -16, 75), 219, (30, 1500), MIN_SPLEEN_QUALITY, is_removable=True
    ),
    "right_kidney": OrganReference(
        (47, 110, -50, 18, -93, 17), 147, (55, 450), MIN_KIDNEY_QUALITY, is_removable=True
    ),
    "left_kidney": OrganReference(
        (-91, -22, -51, 15, -80, 26), 160, (55, 450), MIN_KIDNEY_QUALITY, is_removable=True
    ),
    "gallbladder": OrganReference(
        (56, 107, 33, 82, -36, 15), 18, (2, 250), MIN_GALLBLADDER_QUALITY, is_removable=True
    ),
    "oesophagus": OrganReference(
        (-13, 17, -10, 29, 63, 128), 12, _ANY_VOLUME, MIN_THIN_ORGAN_QUALITY, is_tubular=True
    ),
    "liver": OrganReference((-63, 153, -63, 120, -78, 100), 1641, (700, 3300), MIN_LIVER_QUALITY),
    "stomach": OrganReference(
        (-87, 59, -18, 108, -33, 80), 446, (60, 2500), MIN_MEDIUM_ORGAN_QUALITY
    ),
    "aorta": OrganReference(
        (-23, 20, -30, 36, -102, 128), 83, _ANY_VOLUME, MIN_MEDIUM_ORGAN_QUALITY, is_tubular=True
    ),
    "inferior_vena_cava": OrganReference(
        (7, 54, -3, 40, -108, 115), 84, _ANY_VOLUME, MIN_MEDIUM_ORGAN_QUALITY, is_tubular=True
    ),
    "portal_and_splenic_vein": OrganReference(
        (-86, 96, -16, 85, -11, 51), 30, (5, 200), MIN_THIN_ORGAN_QUALITY
    ),
    "pancreas": OrganReference((-80, 57, -7, 65, -57, 31), 80, (20, 250), MIN_MEDIUM_ORGAN_QUALITY),
    "right_adrenal": OrganReference((32, 55, -30, 7, 1, 40), 4, (0.7, 20), MIN_THIN_ORGAN_QUALITY),
    "left_adrenal": OrganReference(
        (-38, -10, -20, 19, -7, 38), 5, (0.7, 20), MIN_THIN_ORGAN_QUALITY
    ),
}

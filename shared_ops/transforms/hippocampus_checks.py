"""Decide whether a hippocampus is present, and whether its volume needs review."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage

from shared_ops.images.geometry import Grid
from shared_ops.images.resolution import estimate_slice_thickness

# Axial slices of 2 mm lose 2% of the volume, and of 3 mm 5%.
MAX_RELIABLE_SLICE_MM = 2
# The labelled hippocampi of Task04 and OASIS have 2.4 to 4.4 ml.
PLAUSIBLE_VOLUME_ML = (1.6, 5.8)
DARK_REGION = "artefact: a signal void or a cavity lies over the hippocampus"

# Intensities are means over a cube of this size, relative to the hippocampus's median.
_CUBE_MM = 7
# Darker than cerebrospinal fluid.
_MAX_VOID_INTENSITY = 0.15
_MAX_VOID_DISTANCE_MM = 5
_MIN_INTERIOR_INTENSITY = 0.5
_MAX_FLUID_INTENSITY = 0.6
# Limits of the intensity along the centreline, relative to that of the other side.
_MIN_SIDE_RATIO = 0.65
_MAX_CAVITY_RATIO = 0.8
# Fluid fills a cavity evenly, whereas a signal void deepens towards its centre.
_MIN_CAVITY_UNIFORMITY = 0.7


@dataclass(frozen=True)
class Candidate:
    """The network's result for one crop.

    Attributes:
        image: the crop (X, Y, Z), in which 0 means no signal.
        mask: the predicted hippocampus, as booleans.
        grid: that of `image` and `mask`.
        probability: the mean probability within `mask`.
        centreline: for a head, the world points (N, 3) at which the template has the hippocampus.
    """

    image: np.ndarray
    mask: np.ndarray
    grid: Grid
    probability: float
    centreline: np.ndarray | None = None

    @property
    def volume_ml(self) -> float:
        return int(np.count_nonzero(self.mask)) * self.grid.voxel_ml

    @cached_property
    def median_intensity(self) -> float:
        return float(np.median(self.image[self.mask])) if self.mask.any() else 0.0

    @cached_property
    def local_mean(self) -> np.ndarray:
        sizes = 2 * np.round((_CUBE_MM / self.grid.spacing - 1) / 2).astype(int) + 1
        return ndimage.uniform_filter(self.image, sizes)

    @cached_property
    def profile(self) -> np.ndarray:
        """`local_mean` at each point of `centreline`."""
        indices = apply_affine(np.linalg.inv(self.grid.affine), self.centreline)
        return ndimage.map_coordinates(self.local_mean, indices.T, order=1, mode="nearest")


def check_slice_thickness(voxels: np.ndarray, grid: Grid) -> list[str]:
    """Return the review reason, if any, for the scan's unresampled `voxels` on `grid`."""
    if (header_mm := grid.spacing.max().round(1)) > MAX_RELIABLE_SLICE_MM:
        finding = f"the slices are {header_mm:g} mm thick"
    elif (
        estimated_mm := estimate_slice_thickness(voxels, grid.spacing).max().round(1)
    ) > header_mm:
        finding = f"the image has only the detail of slices of {estimated_mm:g} mm or more"
    else:
        return []
    return [f"thick slices: {finding}, and volumes are reliable up to {MAX_RELIABLE_SLICE_MM} mm"]


def check_volume(volume_ml: float) -> list[str]:
    """Return the review reason, if any, for a whole hippocampus of `volume_ml`."""
    low, high = PLAUSIBLE_VOLUME_ML
    if low <= volume_ml <= high:
        return []
    return [
        f"implausible size of the structure: the hippocampus has {volume_ml:.1f} ml, "
        f"and {low} to {high} ml are expected"
    ]


def check_slope(candidate: Candidate) -> list[str]:
    """Return the review reason, if any, for a crop whose front and back may be swapped.

    Every labelled hippocampus of Task04 and OASIS descends towards the front, by 4 to 38 degrees.
    """
    _, anterior, superior = apply_affine(candidate.grid.affine, np.argwhere(candidate.mask)).T
    if len(anterior) < 2 or np.cov(anterior, superior)[0, 1] <= 0:
        return []
    return [
        "conflicting header: the hippocampus rises towards the front, so front and back may be "
        "swapped"
    ]


def is_resected(candidate: Candidate, opposite: Candidate, is_detected: bool) -> bool:
    """Return whether fluid has replaced the hippocampus of `candidate`.

    Args:
        candidate, opposite: the two sides of a head.
        is_detected: the mask of `candidate` is large and confident. The network can outline a
            cavity, so such a mask counts only if it is brighter than fluid.
    """
    reference = np.median(opposite.profile)
    if is_detected and candidate.median_intensity > _MAX_FLUID_INTENSITY * reference:
        return False
    minimum = candidate.profile.min()
    median = np.median(candidate.profile)
    return bool(
        median < _MAX_CAVITY_RATIO * reference
        and minimum > _MIN_CAVITY_UNIFORMITY * median
        and minimum > _MAX_VOID_INTENSITY * reference
    )


def has_dark_region(candidate: Candidate, opposite: Candidate | None) -> bool:
    """Return whether a signal void or a cavity lies in or beside the hippocampus.

    Args:
        opposite: the other side, if the scan is a head and covers it.
    """
    if opposite and (candidate.profile < _MIN_SIDE_RATIO * opposite.profile).any():
        return True
    if not candidate.mask.any():
        return False
    reference = candidate.median_intensity
    interior = ndimage.binary_erosion(candidate.mask, iterations=2)
    if (candidate.local_mean[interior] < _MIN_INTERIOR_INTENSITY * reference).any():
        return True
    voids = _find_enclosed(candidate.local_mean < _MAX_VOID_INTENSITY * reference)
    return _is_within_distance(voids, candidate.mask, candidate.grid.spacing.tolist())


def _find_enclosed(mask: np.ndarray) -> np.ndarray:
    """Drop the components that reach the border: bone, air and a stripped skull are dark too."""
    components = ndimage.label(np.pad(mask, 1, constant_values=True))[0]
    return (components > components[0, 0, 0])[1:-1, 1:-1, 1:-1]


def _is_within_distance(voids: np.ndarray, mask: np.ndarray, spacing: Sequence[float]) -> bool:
    if not voids.any():
        return False
    return ndimage.distance_transform_edt(~mask, spacing)[voids].min() <= _MAX_VOID_DISTANCE_MM

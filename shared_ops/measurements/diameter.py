"""A vessel's largest diameter, perpendicular to its centreline."""

from dataclasses import dataclass

import numpy as np
import torch
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage

from shared_ops.images.geometry import Grid
from shared_ops.images.regions import find_padded_box
from shared_ops.io.field_of_view import find_longitudinal_axis

_STEP_MM = 2.5
_FIT_LENGTH_MM = 40
_PIXEL_MM = 1.0
# Side lengths of a cross-section in pixels. The small one fits a normal aorta at a fifth of the
# cost. Both are odd, so their pixels coincide.
_SMALL_SECTION_SIZE = 49
_SECTION_SIZE = 111
_MIN_SECTION_COUNT = 7
# A more elongated section is at a bifurcation or a bend.
_MAX_ELONGATION = 1.6
# Of a slice's largest connected component; a smaller one is a branch or noise.
_MIN_COMPONENT_FRACTION = 0.15
# The 2D mask of one connected component, by slice index.
VesselSegment = dict[int, np.ndarray]


@dataclass(frozen=True)
class Diameter:
    """A length along the first axis of the one-slice grid `section`, through its centre.

    `is_uncertain` means that it is far above the median and adjacent to an invalid section.
    """

    mm: float
    section: Grid
    is_uncertain: bool = False


def measure_largest_diameter(mask: np.ndarray, grid: Grid) -> Diameter | None:
    """Return the major axis of the widest cross-section; None if the vessel is too short.

    Each section is fitted with the ellipse of its second moments, which, unlike a caliper, is not
    biased by voxel steps. The vessel in `mask` must run mainly along the body's longitudinal axis.
    """
    box = find_padded_box(torch.from_numpy(mask.T), (1, 1, 1))[::-1]
    axis = find_longitudinal_axis(grid)
    grid = grid.crop(box)
    slices = np.moveaxis(mask[box], axis, 0)
    measured_indices: set[int] = set()
    diameters = []
    # A shorter segment in the same slices is the ascending aorta, an iliac artery or an error.
    for segment in sorted(_find_vessel_segments(slices), key=len, reverse=True):
        if measured_indices.isdisjoint(segment):
            measured_indices |= segment.keys()
            segment_mask = np.zeros(slices.shape, np.float32)
            segment_mask[list(segment)] = list(segment.values())
            centroids = [
                np.insert(np.argwhere(component).mean(0), axis, index)
                for index, component in segment.items()
            ]
            centres = apply_affine(grid.affine, centroids)
            diameters.append(_measure_segment(np.moveaxis(segment_mask, 0, axis), grid, centres))
    return max(filter(None, diameters), key=lambda diameter: diameter.mm, default=None)


def _find_vessel_segments(slices: np.ndarray) -> list[VesselSegment]:
    """Chain the components that overlap in consecutive slices, up to a gap or a bifurcation."""
    segments: list[VesselSegment] = []
    for index, plane in enumerate(slices):
        component_ids, count = ndimage.label(ndimage.binary_fill_holes(plane))
        components = [component_ids == number for number in range(1, count + 1)]
        min_area = _MIN_COMPONENT_FRACTION * max(map(np.sum, components), default=0)
        components = [component for component in components if component.sum() >= min_area]
        open_segments = [segment for segment in segments if index - 1 in segment]
        previous = [segment[index - 1] for segment in open_segments]
        overlaps = np.array([[(new & old).any() for old in previous] for new in components])
        for component, row in zip(components, overlaps, strict=True):
            if row.sum() == 1 and overlaps[:, row.argmax()].sum() == 1:
                open_segments[row.argmax()][index] = component
            else:
                segments.append({index: component})
    return segments


def _measure_segment(mask: np.ndarray, grid: Grid, centres: np.ndarray) -> Diameter | None:
    # A section near an end leaves the mask, which biases its centre. The first pass trims those
    # sections, and the second follows the centres of the others.
    for trim_fraction in (0.5, 0):
        if len(centres) < 2 or len(line := _resample_centreline(centres)) < _MIN_SECTION_COUNT:
            return None
        diameters = [
            _measure_section(mask, grid, *_fit_point_and_tangent(line, index))
            for index in range(len(line))
        ]
        median_mm = np.median([diameter.mm for diameter in diameters if diameter] or [0])
        trim_count = round(trim_fraction * median_mm / _STEP_MM)
        diameters = diameters[trim_count : len(diameters) - trim_count]
        valid = {index: diameter for index, diameter in enumerate(diameters) if diameter}
        centres = np.array([diameter.section.corners.mean(0) for diameter in valid.values()])
    if not valid:
        return None
    smoothed_mm = ndimage.uniform_filter1d([diameter.mm for diameter in valid.values()], 3)
    index = list(valid)[smoothed_mm.argmax()]
    is_at_edge = not {index - 2, index + 2} <= valid.keys()
    is_uncertain = bool(is_at_edge and smoothed_mm.max() > 1.25 * median_mm)
    return Diameter(float(smoothed_mm.max()), valid[index].section, is_uncertain)


def _resample_centreline(points: np.ndarray) -> np.ndarray:
    arc_lengths = np.r_[0, np.linalg.norm(np.diff(points, axis=0), axis=1).cumsum()]
    positions = np.arange(0, arc_lengths[-1], _STEP_MM)
    return np.transpose([np.interp(positions, arc_lengths, values) for values in points.T])


def _fit_point_and_tangent(line: np.ndarray, index: int) -> np.ndarray:
    """Return the point and the tangent at `index` of a parabola fitted to its neighbours."""
    radius = round(_FIT_LENGTH_MM / _STEP_MM / 2)
    neighbours = np.arange(max(index - radius, 0), min(index + radius + 1, len(line)))
    return np.polynomial.polynomial.polyfit(neighbours - index, line[neighbours], 2)[:2]


def _make_section_grid(centre: np.ndarray, axes: np.ndarray, size: int = _SECTION_SIZE) -> Grid:
    axes = axes * _PIXEL_MM
    centre_index = ((size - 1) / 2,) * 2 + (0,)
    return Grid((size, size, 1), from_matvec(axes, centre - axes @ centre_index))


def _measure_section(
    mask: np.ndarray, grid: Grid, point: np.ndarray, tangent: np.ndarray
) -> Diameter | None:
    axes = np.linalg.svd(tangent[None])[2][::-1].T
    for size in (_SMALL_SECTION_SIZE, _SECTION_SIZE):
        plane = _make_section_grid(point, axes, size)
        to_mask = np.linalg.inv(grid.affine) @ plane.affine
        section = ndimage.affine_transform(mask, to_mask, output_shape=plane.shape, order=1)
        component_ids = ndimage.label(section[..., 0] > 0.5)[0]
        central_id = component_ids[size // 2, size // 2]
        pixels = np.argwhere(component_ids == central_id)
        if not central_id or 0 < pixels.min() <= pixels.max() < size - 1:
            break
    if not central_id or len(pixels) < 3:
        return None
    variances, rotation = np.linalg.eigh(np.cov(pixels.T))
    if variances[1] > _MAX_ELONGATION**2 * variances[0]:
        return None
    centre = apply_affine(plane.affine, [*pixels.mean(0), 0])
    axes = np.column_stack([axes[:, :2] @ rotation[:, ::-1], axes[:, 2]])
    return Diameter(4 * _PIXEL_MM * float(np.sqrt(variances[1])), _make_section_grid(centre, axes))

"""Draw scans with label overlays in three orthogonal planes."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps

from shared_ops.images.filters import scale_window
from shared_ops.images.geometry import Grid, make_working_grid
from shared_ops.images.regions import expand_box
from shared_ops.images.resample import resample_volume
from shared_ops.io.checks import sample_finite_values
from shared_ops.io.volume import Volume
from shared_ops.measurements.diameter import Diameter
from shared_ops.measurements.structures import format_volume
from shared_ops.quality_control.status import ABSENT, NOT_FOUND, OK, OUTSIDE_SCAN
from shared_ops.visualization.colours import get_colour

Row = list[np.ndarray]

# Sizes in pixels.
_PANEL_SIZE = 480
_HEADER_HEIGHT = 34
_LEGEND_ROW_HEIGHT = 24
_LEGEND_WIDTH = 360
_MAX_BATCH_SAMPLES = 6
# For hippocampus crops, a full-size preview would take longer than the segmentation.
_SMALL_PANEL_SIZE = 176
_MAX_CROP_EXTENT_MM = 100
# Each plane's normal axis, and the orientation markers at its left, right and top. In
# radiological convention, the patient's right is on the left.
_PLANES = ((2, "RLA"), (1, "RLS"), (0, "APS"))


class OrthogonalPlanes:
    """The axial, coronal and sagittal planes that show most `labels`, or the central ones."""

    def __init__(self, grid: Grid, labels: np.ndarray | None = None) -> None:
        extent = grid.spacing * grid.shape
        self.panel_size = _PANEL_SIZE if extent.max() > _MAX_CROP_EXTENT_MM else _SMALL_PANEL_SIZE
        view = make_working_grid(grid, [1.001 * extent.max() / self.panel_size] * 3)
        coarse_labels = np.zeros((1, 1, 1), np.uint8)
        if labels is not None:
            coarse_grid = make_working_grid(grid, np.maximum(view.spacing * 4, grid.spacing.min()))
            coarse_labels = resample_volume(
                torch.from_numpy(labels), grid, coarse_grid, nearest=True
            ).numpy()
        self.grids = []
        for axis, _ in _PLANES:
            box = [slice(0, size) for size in view.shape]
            index = int(_select_preview_slice(coarse_labels, axis) * view.shape[axis])
            box[axis] = slice(index, index + 1)
            self.grids.append(view.crop(tuple(box)))

    def extract_slices(
        self, array: np.ndarray, grid: Grid, nearest: bool = False
    ) -> list[np.ndarray]:
        """Resample `array`, defined on `grid`, to one 2D image per plane."""
        views = (
            resample_volume(torch.from_numpy(array), grid, plane, nearest) for plane in self.grids
        )
        return [
            view.numpy().squeeze(axis).T[::-1, ::-1]
            for view, (axis, _) in zip(views, _PLANES, strict=True)
        ]

    def render_greyscale(
        self, array: np.ndarray, grid: Grid, window: Sequence[float]
    ) -> list[np.ndarray]:
        """Return the slices of `array` with `window` mapped to 0..255."""
        views = self.extract_slices(array, grid)
        return [
            255 * scale_window(torch.from_numpy(view.copy()), window).nan_to_num_(0).numpy()
            for view in views
        ]

    def render_overlay(
        self, scan: Volume, labels: np.ndarray, window: Sequence[float] | None
    ) -> Row:
        """Return an RGB panel per plane. `window` defaults to percentiles of the scan."""
        window = window or np.percentile(sample_finite_values(scan), (0.1, 99.5)).tolist()
        greyscale_slices = self.render_greyscale(scan.array, scan.grid, window)
        return list(
            map(
                _draw_outlines,
                greyscale_slices,
                self.extract_slices(labels, scan.grid, nearest=True),
            )
        )


def draw_rows(
    rows: Mapping[str, Row], footer_height: int = 0, size: int = _PANEL_SIZE
) -> Image.Image:
    """Draw each row of three RGB panels under its title, with orientation markers."""
    image = Image.new("RGB", (3 * size, len(rows) * (_HEADER_HEIGHT + size) + footer_height))
    draw = _create_image_draw(image)
    for row, (title, panels) in enumerate(rows.items()):
        top = row * (_HEADER_HEIGHT + size)
        draw.text((12, top + 8), title)
        for column, (pixels, (_, markers)) in enumerate(zip(panels, _PLANES, strict=True)):
            panel = Image.fromarray(pixels.astype(np.uint8))
            panel.thumbnail((size, size))
            x = column * size + size // 2
            y = top + _HEADER_HEIGHT + size // 2
            image.paste(panel, (x - panel.width // 2, y - panel.height // 2))
            offset = size // 2 - 16
            positions = ((x - offset, y), (x + offset, y), (x, y - offset))
            for marker, position in zip(markers, positions, strict=True):
                draw.text(
                    position, marker, "yellow", anchor="mm", stroke_width=2, stroke_fill="black"
                )
    return image


def draw_preview(
    scan: Volume,
    labels: np.ndarray,
    structures: Sequence[Mapping[str, Any]],
    window: Sequence[float] | None,
    title: str,
) -> Image.Image:
    """Draw `labels` over `scan`, with a legend of the `structures` rows of its report."""
    planes = OrthogonalPlanes(scan.grid, labels)
    row_count = math.ceil(len(structures) / (3 * planes.panel_size // _LEGEND_WIDTH))
    panels = planes.render_overlay(scan, labels, window)
    image = draw_rows({title: panels}, (row_count + 1) * _LEGEND_ROW_HEIGHT, planes.panel_size)
    _draw_legend(
        _create_image_draw(image), structures, row_count, _HEADER_HEIGHT + planes.panel_size
    )
    return image


def draw_diameter(
    preview: Image.Image, scan: Volume, diameter: Diameter, window: Sequence[float]
) -> None:
    """Inset the cross-section of `diameter` into the upper left corner of `preview`."""
    section = diameter.section
    size = preview.width // 12
    box = scan.grid.compute_bounding_box(section.corners)
    crop = scan.crop(expand_box(box, (1, 1, 1), scan.grid.shape))
    pixels = scale_window(resample_volume(torch.from_numpy(crop.array), crop.grid, section), window)
    inset = Image.fromarray((255 * pixels.nan_to_num(0)[..., 0].T).byte().numpy())
    preview.paste(inset.resize((size, size)), (4, _HEADER_HEIGHT))
    radius = size * diameter.mm / (section.shape[0] * section.spacing[0]) / 2
    x = 4 + size / 2
    y = _HEADER_HEIGHT + size / 2
    draw = _create_image_draw(preview)
    draw.line((x - radius, y, x + radius, y), "red", 2)
    text = f"aorta {diameter.mm:.0f} mm"
    draw.text((x, y + size / 2 - 2), text, anchor="md", stroke_width=2, stroke_fill="black")


def draw_comparison(
    scan: Volume, masks: Mapping[str, np.ndarray], window: Sequence[float] | None
) -> Image.Image:
    """Draw one row per mask over `scan`; the first nonempty mask selects the planes."""
    planes = OrthogonalPlanes(scan.grid, next(filter(np.any, masks.values()), None))
    rows = {title: planes.render_overlay(scan, mask, window) for title, mask in masks.items()}
    return draw_rows(rows, size=planes.panel_size)


def draw_methods(
    scan: Volume, masks: Mapping[str, np.ndarray], window: Sequence[float] | None
) -> Image.Image:
    """Draw one axial panel per mask over `scan`; the first mask selects the slice."""
    planes = OrthogonalPlanes(scan.grid, next(iter(masks.values())))
    panels = [
        (title, planes.render_overlay(scan, mask, window)[0]) for title, mask in masks.items()
    ]
    return _tile_panels(panels, min(len(masks), 4), _PANEL_SIZE * 2 // 3)


def draw_grid(rows: Mapping[str, Row], columns: Sequence[str]) -> Image.Image:
    """Tile axial slices (X, Y) in 0..1, each titled with its row and column names."""
    panels = [
        (f"{name}: {title}", (255 * pixels.T[::-1, ::-1]).astype(np.uint8))
        for name, slices in rows.items()
        for title, pixels in zip(columns, slices, strict=True)
    ]
    return _tile_panels(panels, len(columns), _PANEL_SIZE // 2).convert("L")


def _tile_panels(
    panels: Sequence[tuple[str, np.ndarray]], column_count: int, size: int
) -> Image.Image:
    row_count = math.ceil(len(panels) / column_count)
    image = Image.new("RGB", (column_count * size, row_count * (_HEADER_HEIGHT + size)))
    for index, (title, pixels) in enumerate(panels):
        x = index % column_count * size
        y = index // column_count * (_HEADER_HEIGHT + size)
        image.paste(ImageOps.pad(Image.fromarray(pixels), (size, size)), (x, y + _HEADER_HEIGHT))
        _create_image_draw(image).text((x + 12, y + 8), title)
    return image


def draw_batch(images: torch.Tensor) -> Image.Image:
    """Draw the central slice of channel 0 for the first samples of `images` (B, C, X, Y[, Z])."""
    samples = images[:_MAX_BATCH_SAMPLES, 0].float().clamp(0, 1).cpu().numpy()
    slices = samples[..., samples.shape[3] // 2] if samples.ndim == 4 else samples
    return draw_grid({"sample": list(slices)}, [str(index + 1) for index in range(len(slices))])


_load_font = cache(ImageFont.load_default)


def _create_image_draw(image: Image.Image) -> ImageDraw.ImageDraw:
    draw = ImageDraw.Draw(image)
    draw.font = _load_font(16)
    return draw


def _select_preview_slice(labels: np.ndarray, axis: int) -> float:
    """Return a position in 0..1. Summed square roots of areas favour many structures."""
    slices = np.moveaxis(labels, axis, 0)
    scores = np.array([np.sqrt(np.bincount(plane.ravel())[1:]).sum() for plane in slices])
    return float((scores.argmax() + 0.5) / len(slices)) if scores.any() else 0.5


def _draw_outlines(grey: np.ndarray, labels: np.ndarray) -> np.ndarray:
    padded = np.pad(labels, 1, mode="edge")
    neighbours = (padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:])
    outline = np.any([labels != neighbour for neighbour in neighbours], axis=0)
    pixels = grey.astype(np.uint8)[..., None].repeat(3, 2)
    inside = labels > 0
    opacity = np.where(outline[inside], 1.0, 0.25)[:, None]
    pixels[inside] = pixels[inside] * (1 - opacity) + get_colour(labels[inside]) * opacity
    return pixels


def _draw_legend(
    draw: ImageDraw.ImageDraw, structures: Sequence[Mapping[str, Any]], row_count: int, top: int
) -> None:
    for index, row in enumerate(structures):
        x = 12 + index // row_count * _LEGEND_WIDTH
        y = top + _LEGEND_ROW_HEIGHT // 2 + index % row_count * _LEGEND_ROW_HEIGHT
        draw.rectangle((x, y + 2, x + 14, y + 16), tuple(get_colour(row["label"]).tolist()))
        volume = format_volume(row["volume_ml"])
        notes = {OK: volume, ABSENT: NOT_FOUND, OUTSIDE_SCAN: OUTSIDE_SCAN}
        note = notes.get(row["status"], f"{volume}, {row['status']}")
        draw.text((x + 22, y), f"{row['structure'].replace('_', ' ')}: {note}")

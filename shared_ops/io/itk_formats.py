"""Read NRRD and MetaImage files."""

import re
from pathlib import Path

import numpy as np
from nibabel.affines import from_matvec, voxel_sizes

from shared_ops.images.geometry import LPS_TO_RAS, Grid
from shared_ops.io.grid_validation import (
    check_shape,
    get_mm_per_named_unit,
    make_affine_from_orientation,
    make_checked_grid,
)
from shared_ops.io.volume import Volume, build_file_header
from shared_ops.utils.image_errors import wrap_read_errors

_HEADER_BYTES = 2**16
# If these header lines are missing, ITK silently assumes LPS.
_ORIENTATION_LINES = {
    "NrrdImageIO": (rb"space: *(left|right|LPS|LAS|RAS)", rb"space directions:"),
    "MetaImageIO": (rb" *(TransformMatrix|Rotation|Orientation) *=",),
}


def read_with_itk(path: Path, orientation: str | None) -> Volume:
    """Read an NRRD or MetaImage file. See `read_volume` for arguments and errors."""
    import itk

    io_class_name = "NrrdImageIO" if path.suffix.lower() in (".nrrd", ".nhdr") else "MetaImageIO"
    with wrap_read_errors(path):
        with path.open("rb") as file:
            header_bytes = file.read(_HEADER_BYTES)
        image_io = getattr(itk, io_class_name).New(FileName=str(path))
        image_io.ReadImageInformation()
        shape = [image_io.GetDimensions(axis) for axis in range(image_io.GetNumberOfDimensions())]
        check_shape(path, shape + [n for n in [image_io.GetNumberOfComponents()] if n > 1])
        spacing = list(map(image_io.GetSpacing, range(3)))
        origin = list(map(image_io.GetOrigin, range(3)))
        axes = np.transpose([image_io.GetDirection(axis)[:3] for axis in range(3)]) * spacing
        world_scale, axis_scale = _read_unit_scales(path, header_bytes)
        to_mm = np.diag([*world_scale, 1])
        header_affine = LPS_TO_RAS @ to_mm @ from_matvec(axes * axis_scale, origin)
        affine = header_affine
        required_lines = _ORIENTATION_LINES[io_class_name]
        if not all(re.search(rb"(?im)^" + line, header_bytes) for line in required_lines):
            defect = "no orientation in the header"
            spacing_mm = voxel_sizes(header_affine)
            affine = make_affine_from_orientation(path, defect, spacing_mm, orientation)
        grid = make_checked_grid(path, shape, affine)
        stored_type = image_io.GetComponentTypeAsString(image_io.GetComponentType())
        pixel_type = {"unsigned_char": itk.UC, "short": itk.SS}.get(stored_type, itk.F)
        image_type = itk.Image[pixel_type, 3]
        reader = itk.ImageFileReader[image_type].New(FileName=str(path), ImageIO=image_io)
        reader.Update()
        array = itk.array_from_image(reader.GetOutput()).T
    return Volume(array, grid, path, build_file_header(Grid(grid.shape, header_affine)))


def _read_unit_scales(path: Path, header_bytes: bytes) -> tuple[list[float], list[float]]:
    """Return the mm per unit of each world axis and of each array axis. ITK ignores both."""
    header_bytes = re.split(rb"\n\r?\n|ElementDataFile", header_bytes, maxsplit=1)[0]
    header = header_bytes.decode(errors="replace")

    def get_scales(field: str) -> list[float]:
        line = re.search(rf"(?im)^ *(?:{field})(?!=)(.*)", header)
        value = line[1] if line else ""
        units = re.findall(r'"([^"]*)"', value) or [value.strip()] * 3
        return [get_mm_per_named_unit(path, unit) for unit in units[:3]]

    world_scale = get_scales("space ?units:|DistanceUnits *=")
    # NRRD's per-axis `units` belong to `spacings`, which exclude `space directions`.
    has_spacings = re.search(r"(?im)^spacings:", header)
    return world_scale, get_scales("units:") if has_spacings else [1.0] * 3

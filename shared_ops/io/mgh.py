"""Read FreeSurfer's MGH and MGZ files."""

from pathlib import Path
from typing import Any

import numpy as np
from nibabel.freesurfer import mghformat

from shared_ops.io.grid_validation import (
    check_shape,
    make_affine_from_orientation,
    make_checked_grid,
)
from shared_ops.io.volume import Volume, build_file_header, build_unoriented_header
from shared_ops.io.voxel_data import open_image_file, read_voxels
from shared_ops.utils.image_errors import wrap_read_errors

_RAS_FLAG_BYTES = slice(28, 30)


def read_mgh(path: Path, orientation: str | None) -> Volume:
    """Read `path` in scanner RAS coordinates. See `read_volume` for arguments and errors."""
    with wrap_read_errors(path), open_image_file(path) as file:
        block = file.read(mghformat.header_dtype.itemsize)
        header: Any = mghformat.MGHHeader(block)
        shape = tuple(map(int, header.get_data_shape()))
        check_shape(path, shape)
        # nibabel substitutes a default geometry where goodRASFlag is 0.
        if any(block[_RAS_FLAG_BYTES]):
            grid = make_checked_grid(path, shape, header.get_affine().astype(float))
            nifti_header = build_file_header(grid)
        else:
            defect = "no orientation in the header (goodRASFlag is 0)"
            stored_spacing = np.frombuffer(block, mghformat.header_dtype)["delta"][0]
            affine = make_affine_from_orientation(path, defect, stored_spacing, orientation)
            grid = make_checked_grid(path, shape, affine)
            nifti_header = build_unoriented_header(grid)
        array = read_voxels(path, file, header, header.get_data_offset())
    return Volume(array, grid, path, nifti_header)

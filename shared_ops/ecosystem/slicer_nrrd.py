"""The NRRD files that 3D Slicer's MONAI Label plugin requests and submits."""

from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path

import nrrd
import numpy as np
import SimpleITK
import torch
from nibabel.affines import from_matvec

from shared_ops.images.geometry import LPS_TO_RAS, Grid
from shared_ops.images.resample import resample_volume
from shared_ops.io.reader import read_volume
from shared_ops.io.volume import Volume
from shared_ops.utils.image_errors import ImageError, wrap_read_errors

_LPS = "left-posterior-superior"
_SPACE_TO_RAS = {_LPS: LPS_TO_RAS, "right-anterior-superior": np.eye(4)}


def convert_to_nrrd(nifti_path: Path, nrrd_path: Path) -> None:
    """Write the NIfTI file at `nifti_path` as a compressed NRRD file."""
    volume = read_volume(nifti_path)
    if not volume.grid.is_sheared:
        # Slicer reads the scan with ITK, so ITK must also choose between qform and sform here.
        SimpleITK.WriteImage(SimpleITK.ReadImage(nifti_path), nrrd_path, useCompression=True)
        return
    # ITK rejects the sheared affine of a tilted gantry in NIfTI, but not in NRRD.
    affine = LPS_TO_RAS @ volume.grid.affine
    header = {"space": _LPS, "space directions": affine[:3, :3].T, "space origin": affine[:3, 3]}
    nrrd.write(str(nrrd_path), volume.array, header, compression_level=1)


def read_segmentation(path: Path, scan: Volume) -> tuple[Volume, dict[int, str]]:
    """Read a `.seg.nrrd` file as a label map on the grid of `scan`, with each value's name.

    Where segments overlap, the later one takes precedence, as in Slicer's label map export.

    Raises:
        ImageError: the file is damaged or lacks a segment's header fields.
    """
    with wrap_read_errors(path):
        array, header = nrrd.read(str(path))
    # Overlapping segments are stored in layers along an additional first axis.
    layers = array.reshape(-1, *array.shape[-3:])
    labels = np.zeros(layers.shape[1:], np.uint8)
    names = {}
    try:
        for index in takewhile(lambda index: f"Segment{index}_Name" in header, count()):
            layer = layers[int(header[f"Segment{index}_Layer"])]
            labels[layer == int(header[f"Segment{index}_LabelValue"])] = index + 1
            names[index + 1] = header[f"Segment{index}_Name"]
        affine = from_matvec(header["space directions"][-3:].T, header["space origin"])
        grid = Grid(labels.shape, _SPACE_TO_RAS[header["space"]] @ affine)
    except KeyError as error:
        raise ImageError(path, f"its header lacks a valid value for {error}") from error
    if not names:
        raise ImageError(path, "not a 3D Slicer segmentation: its header lists no segment")
    # Slicer may crop the file to its segments, and resampling repeats the edge voxels outwards.
    padded_grid = grid.crop(tuple(slice(-1, size + 1) for size in grid.shape))
    resampled = resample_volume(
        torch.from_numpy(np.pad(labels, 1)), padded_grid, scan.grid, nearest=True
    )
    return replace(scan, array=resampled.numpy(), path=path), names

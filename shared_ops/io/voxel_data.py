"""Read the uncompressed or gzip-compressed voxel block of NIfTI, Analyze and MGH files."""

import math
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip

from shared_ops.utils.image_errors import ImageError

_CHUNK_BYTES = 2**20


def open_image_file(path: Path) -> Any:
    """Open `path` for binary reading, and decompress it if its extension implies gzip."""
    # ISA-L decompresses twice as fast as zlib.
    return igzip.open(path, "rb") if path.suffix.lower() in (".gz", ".mgz") else path.open("rb")


def read_voxels(path: Path, file: BufferedIOBase, header: Any, offset: int) -> np.ndarray:
    """Return the scaled 3D array that the nibabel `header` describes, from byte `offset`.

    Unscaled uint8 and int16 keep their type, to save memory; all else becomes float32.

    Raises:
        ImageError: the voxels of `path` are not real numbers.
        EOFError: `file` is truncated.
    """
    dtype = header.get_data_dtype()
    if dtype.kind not in "iuf":
        raise ImageError(path, f"has the data type {dtype}; expected one real number per voxel")
    shape = tuple(map(int, header.get_data_shape()[:3]))
    file.seek(offset)
    stored = _read_bytes(file, math.prod(shape) * dtype.itemsize).view(dtype)
    stored = stored.reshape(shape, order="F")
    slope, intercept = header.get_slope_inter()
    slope = 1 if slope is None else slope
    intercept = intercept or 0
    native_dtype = dtype.newbyteorder("=")
    if (slope, intercept) == (1, 0) and native_dtype in (np.uint8, np.int16):
        return stored.astype(native_dtype, copy=False)
    array = stored.astype(np.float32, copy=False)
    array *= slope
    array += intercept
    return array


def _read_bytes(file: BufferedIOBase, byte_count: int) -> np.ndarray:
    """Read in chunks, since decompressing in one call would double the peak memory."""
    content = np.empty(byte_count, np.uint8)
    for chunk in np.split(content, range(_CHUNK_BYTES, byte_count, _CHUNK_BYTES)):
        if file.readinto(chunk.data) < len(chunk):
            raise EOFError(f"its header declares {byte_count:,} bytes of voxels")
    # gzip verifies its checksum only at the end of the stream, after MGH's optional tags.
    file.read(_CHUNK_BYTES)
    return content

"""Register two scans and write the result."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from shared_ops import __version__
from shared_ops.images.geometry import Grid, rescale_grid
from shared_ops.images.resample import split_into_slabs
from shared_ops.inputs.redaction import find_replacements
from shared_ops.io import layout
from shared_ops.io.checks import check_same_grid, normalize_padding
from shared_ops.io.nifti import write_displacements, write_volume
from shared_ops.io.pseudonyms import redact_strings
from shared_ops.io.reader import Source, read_labels, read_volume
from shared_ops.io.volume import Volume
from shared_ops.registration import Deformation, Registration, register_volumes
from shared_ops.registration.deeds import compute_intensity_windows
from shared_ops.runtime.device import choose_device
from shared_ops.utils.errors import UsageError
from shared_ops.utils.files import compute_file_hash
from shared_ops.visualization.preview import OrthogonalPlanes, draw_rows

REGISTRATION_FORMAT = 2
WARPED_FILE = "warped.nii.gz"
WARPED_LABELS_FILE = "warped_labels.nii.gz"
FIELD_FILE = "field.nii.gz"
_OUTPUT_FILES = (
    WARPED_FILE,
    WARPED_LABELS_FILE,
    FIELD_FILE,
    layout.PREVIEW_FILE,
    layout.REPORT_FILE,
)


def register(
    fixed: str | Path,
    moving: str | Path,
    output_dir: str | Path,
    labels: str | Path | None = None,
    device: str = "auto",
) -> Registration:
    """Warp `moving`, and its `labels`, onto the grid of `fixed`, and write them with the field.

    Raises:
        ImageError: a scan cannot be used, or the two show no common anatomy. Nothing is written.
        UsageError: the device or the output directory is invalid.
    """
    start_time = time.perf_counter()
    output_directory = Path(output_dir)
    torch_device = choose_device(device)
    input_paths = [Path(path) for path in (fixed, moving, labels) if path]
    _check_output_directory(output_directory, input_paths)
    with ThreadPoolExecutor() as pool:
        fixed_scan, moving_scan = pool.map(_read_without_padding, (fixed, moving))
    moving_labels = read_labels(labels) if labels else None
    if moving_labels:
        check_same_grid(moving_labels, moving_scan)
    read_time = time.perf_counter()
    registration = register_volumes(fixed_scan, moving_scan, torch_device)
    registration_time = time.perf_counter()
    with layout.atomic_directory(output_directory, output_directory) as staging_directory:
        _write_images(registration, fixed_scan, moving_scan, moving_labels, staging_directory)
        durations = np.diff([start_time, read_time, registration_time, time.perf_counter()])
        report = {
            "registration_format": REGISTRATION_FORMAT,
            "similarity": {key: round(value, 4) for key, value in registration.similarity.items()},
            "folded_share": round(registration.folded, 6),
            "affine_ras_mm": registration.deformation.affine.round(6).tolist(),
            "versions": {"shiftseg": __version__, "torch": torch.__version__},
            "device": str(torch_device),
            "files": {
                path.name: compute_file_hash(path) for path in sorted(staging_directory.iterdir())
            },
            "seconds": dict(zip(("read", "register", "write"), durations.round(3), strict=True)),
        }
        layout.write_report(staging_directory, report | _get_stored_paths(fixed_scan, moving_scan))
    if not moving_labels:
        # The warped labels of a previous run do not match the new displacement field.
        (output_directory / WARPED_LABELS_FILE).unlink(missing_ok=True)
    return registration


def _write_images(
    registration: Registration,
    fixed: Volume,
    moving: Volume,
    labels: Volume | None,
    directory: Path,
) -> None:
    # ISA-L releases the GIL, so the threads compress the files in parallel.
    with ThreadPoolExecutor() as pool:
        slabs = registration.deformation.iterate_displacements(fixed.grid)
        field = ((axis, slab.cpu().numpy()) for axis, slab in slabs)
        futures = [pool.submit(write_displacements, field, fixed.grid, directory / FIELD_FILE)]
        for name, volume in ((WARPED_FILE, moving), (WARPED_LABELS_FILE, labels)):
            if volume:
                array = _warp_volume(registration.deformation, volume, fixed.grid, volume is labels)
                futures.append(pool.submit(write_volume, array, fixed, directory / name))
        preview = _draw_preview(fixed, moving, registration)
        preview.save(directory / layout.PREVIEW_FILE, compress_level=2)
        for future in futures:
            future.result()


def _read_without_padding(source: Source) -> Volume:
    # "CT" is valid for MRI too: a scan without fat and air intensities is treated as MRI.
    return normalize_padding(read_volume(source), "CT")


def _get_stored_paths(fixed: Volume, moving: Volume) -> dict[str, str]:
    """Return the report's paths, without components that name a DICOM patient."""
    paths = {"fixed": str(fixed.path), "moving": str(moving.path)}
    absolute_paths = {key: str(Path(path).resolve()) for key, path in paths.items()}
    replacements = find_replacements(list(absolute_paths.values()))
    return redact_strings(absolute_paths, replacements) if replacements else paths


def _check_output_directory(output_directory: Path, inputs: list[Path]) -> None:
    layout.check_writable(output_directory)
    for path in filter(Path.exists, (output_directory / name for name in _OUTPUT_FILES)):
        if any(input_path.exists() and path.samefile(input_path) for input_path in inputs):
            raise UsageError(
                f"{path}: is an input and would be replaced; choose another output directory"
            )
        if not (report := layout.read_report(output_directory, "registration_format")):
            raise UsageError(
                f"{path}: not from an earlier registration; choose another output directory"
            )
        if (digest := report.get("files", {}).get(path.name)) and digest != compute_file_hash(path):
            raise UsageError(f"{path}: was edited and would be replaced; move it")


def _warp_volume(
    deformation: Deformation, volume: Volume, target: Grid, is_labels: bool = False
) -> np.ndarray:
    """Warp in the dtype of `volume`; outside it, fill with 0 (labels) or its minimum."""
    voxels = torch.from_numpy(volume.array).to(deformation.field.device).float()
    fill_value = 0 if is_labels else volume.array.min().item()
    start = 0
    result = np.empty(target.shape, volume.array.dtype, order="F")
    for slab in split_into_slabs(target, 2):
        warped, inside = deformation.warp_volume(voxels, volume.grid, slab, nearest=is_labels)
        warped.masked_fill_(~inside, fill_value)
        values = warped if result.dtype.kind == "f" else warped.round_()
        result[..., start : start + slab.shape[2]] = values.cpu().numpy()
        start += slab.shape[2]
    return result


def _draw_preview(fixed: Volume, moving: Volume, registration: Registration) -> Image.Image:
    grid = rescale_grid(fixed.grid, np.maximum(min(fixed.grid.spacing), [2.5] * 3))
    planes = OrthogonalPlanes(grid)
    windows = compute_intensity_windows(fixed, moving)
    magenta = planes.render_greyscale(fixed.array, fixed.grid, windows[0])
    rows = {}
    for title, stage in (("Before", "none"), ("After", "deformable")):
        green = planes.render_greyscale(
            _warp_volume(registration.deformations[stage], moving, grid), grid, windows[1]
        )
        caption = f"{title}: fixed in magenta, moving in green; grey where they agree"
        rows[caption] = [
            np.stack([fixed_slice, moving_slice, fixed_slice], -1)
            for fixed_slice, moving_slice in zip(magenta, green, strict=True)
        ]
    return draw_rows(rows)

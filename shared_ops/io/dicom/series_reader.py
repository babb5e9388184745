"""Read the voxels of a DICOM series into a `Volume`."""

import numpy as np

from shared_ops.io.dicom.decoder import Decoder, start_decoder
from shared_ops.io.dicom.pixels import (
    RESCALE_KEYWORDS,
    check_inferred_rescale,
    complete_rescale,
    find_rescale_jumps,
    read_slices,
)
from shared_ops.io.dicom.series import Series, build_frame_table
from shared_ops.io.dicom.slice_positions import resample_slices
from shared_ops.io.volume import Volume, make_nifti_header

# If a larger fraction of the positions has several different images, a stack holds two scans.
_MAX_REPEATED_FRACTION = 0.25
# Mean absolute difference of two images of the same anatomy, relative to the standard deviation.
_MAX_REPEAT_DIFFERENCE = 0.15
_MAX_RESCALE_JUMP_HU = 100
_MAX_INTERPOLATED_STEP_MM = 8


def read_series(series: Series) -> Volume:
    """Return the rescaled voxels of `series` on its `compute_grid()`.

    Warnings and review reasons name slices by index, since a file name can identify the patient.

    Raises:
        ImageError: the grid, pixel data, rescale parameters or repeated slices are invalid.
    """
    grid = series.compute_grid()
    frames = complete_rescale(series.frames, series.path)
    array = np.empty((len(series), *grid.shape[1::-1]), np.int16)
    with start_decoder() as decode:
        for index, values in read_slices(series.root, series.files, frames, decode):
            if array.dtype == np.int16 and not _is_int16_range(values):
                array = array.astype(np.float32)
            array[index] = values
        warnings, reasons = _check_repeated_frames(series, array, frames, decode)
    warnings += series.describe_merged_uids()
    warnings += check_inferred_rescale(array, series.frames, frames, series.path)
    is_ct = series.metadata.modality == "CT"
    if is_ct and (jumps := find_rescale_jumps(array, frames, _MAX_RESCALE_JUMP_HU)):
        reasons.append(
            "conflicting header: the values jump where RescaleSlope or RescaleIntercept "
            f"changes, first at slice index {jumps[0]}"
        )
    if not series.has_even_steps:
        array = resample_slices(array, series.slice_locations, grid.shape[2])
        steps = np.diff(series.slice_locations)
        warnings.append(
            f"uneven slice steps of {steps.min():.3g} to {steps.max():.3g} mm are resampled "
            f"to {np.ptp(series.slice_locations) / (len(array) - 1):.3g} mm"
        )
        if steps.max() > _MAX_INTERPOLATED_STEP_MM:
            reasons.append(f"thick slices: steps of up to {steps.max():.3g} mm are interpolated")
    header = make_nifti_header(grid)
    return Volume(array.T, grid, series.path, header, series, tuple(warnings), tuple(reasons))


def _check_repeated_frames(
    series: Series, slices: np.ndarray, frames: np.ndarray, decode: Decoder
) -> tuple[list[str], list[str]]:
    """Compare `series.repeated_frames` with `slices`; return warnings and review reasons."""
    if not series.repeated_frames:
        return [], []
    indices = [index for index, _ in series.repeated_frames]
    files = [frame.file for _, frame in series.repeated_frames]
    table = build_frame_table([frame for _, frame in series.repeated_frames])
    for name in RESCALE_KEYWORDS:
        table[name] = np.where(np.isnan(table[name]), frames[name][indices], table[name])
    differences = {}
    for repeat_index, values in read_slices(series.root, files, table, decode):
        reference = slices[indices[repeat_index]].astype(np.float32)
        if not np.array_equal(reference, values):
            differences[repeat_index] = np.abs(reference - values).mean() / (reference.std() or 1)
    if not differences:
        return [f"{len(files)} duplicate images with identical pixels are ignored"], []
    repeated = sorted({indices[repeat_index] for repeat_index in differences})
    if len(repeated) > max(1, _MAX_REPEATED_FRACTION * len(series)):
        first = min(differences)
        raise series.build_error(
            f"{len(repeated)} slices are repeated with different pixels: "
            f"{series.format_slice_name(indices[first])} and {files[first]} have the same position"
        )
    summary = f"{len(repeated)} repeated slice position(s), from slice index {repeated[0]}"
    if max(differences.values()) > _MAX_REPEAT_DIFFERENCE:
        return [], [f"artefact: the images differ strongly at {summary}"]
    return [f"{summary}: the first image at each is used"], []


def _is_int16_range(values: np.ndarray) -> bool:
    return values.dtype.kind == "i" and -(2**15) <= values.min() <= values.max() < 2**15

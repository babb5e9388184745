"""Write files derived from a mask: per-structure masks, an unsheared copy and a DICOM SEG."""

import sys
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from tqdm import tqdm

from shared_ops.images.geometry import Grid, remove_shear
from shared_ops.io.dicom.seg import Segment, write_seg
from shared_ops.io.dicom.segment_codes import (
    LEGACY_HIPPOCAMPUS_CODES,
    SegmentCodes,
    find_segment_code,
)
from shared_ops.io.layout import MASK_SUFFIX, Report, get_mask_filename, get_report_files
from shared_ops.io.nifti import write_labels
from shared_ops.io.volume import Volume, make_nifti_header
from shared_ops.outputs.result_ownership import is_edited
from shared_ops.utils.files import compute_file_hash
from shared_ops.utils.image_errors import ImageError
from shared_ops.visualization.colours import get_colour, sanitize_name


def get_split_mask_name(scan_name: str, structure: str) -> str:
    return f"{scan_name}_{sanitize_name(structure)}_mask.nii.gz"


def get_upright_stem(scan_name: str) -> str:
    return f"{scan_name}_upright"


def get_seg_name(scan_name: str) -> str:
    return f"{scan_name}{MASK_SUFFIX}.dcm"


def write_mask_exports(
    scan: Volume,
    scan_name: str,
    labels: np.ndarray,
    structure_names: Mapping[int, str],
    segment_codes: SegmentCodes,
    file_names: Collection[str],
    directory: Path,
) -> list[str]:
    """Write those exports of `labels` that are among `file_names`.

    Args:
        structure_names: by label id in `labels`.
        segment_codes: the DICOM codes in the bundle's metadata.

    Returns:
        The cause, if the DICOM SEG could not be written; the other files are usable without it.
    """
    for label, structure in structure_names.items():
        if (file_name := get_split_mask_name(scan_name, structure)) in file_names:
            write_labels((labels == label).view(np.uint8), scan, directory / file_name)
    if (file_name := get_mask_filename(get_upright_stem(scan_name))) in file_names:
        upright_labels, grid = _remove_shear(labels, scan.grid)
        write_labels(
            upright_labels, replace(scan, header=make_nifti_header(grid)), directory / file_name
        )
    if (file_name := get_seg_name(scan_name)) not in file_names:
        return []
    segments = [
        Segment(label, name, get_colour(label).tolist(), find_segment_code(name, segment_codes))
        for label, name in structure_names.items()
    ]
    try:
        if not scan.series:
            raise ImageError(scan.path, "has no DICOM SEG, as it is not DICOM")
        # Readers such as dcmqi stack the frames along their normal, whatever their positions.
        write_seg(*_remove_shear(labels, scan.grid), segments, scan.series, directory / file_name)
    except ImageError as error:
        tqdm.write(f"warning: {error}", file=sys.stderr)
        return [error.cause]
    return []


def refresh_mask_exports(
    scan: Volume,
    labels: np.ndarray,
    report: Report,
    result_directory: Path,
    staging_directory: Path,
) -> dict[str, str]:
    """Regenerate the exports that `report` lists from `labels`, in `staging_directory`.

    Returns:
        Their hashes by file name.

    Raises:
        ImageError: an export in `result_directory` was edited, or cannot be regenerated.
    """
    scan_name = report["scan"]
    structure_names = {row["label"]: row["structure"] for row in report["structures"]}
    candidate_names = {
        get_split_mask_name(scan_name, structure) for structure in structure_names.values()
    }
    candidate_names |= {get_mask_filename(get_upright_stem(scan_name)), get_seg_name(scan_name)}
    file_names = sorted(candidate_names & get_report_files(report).keys())
    for path in (result_directory / file_name for file_name in file_names):
        if path.exists() and is_edited(path, report):
            raise ImageError(path, "was edited and would be replaced; move it")
    legacy_codes = {} if report["settings"]["modality"] == "CT" else LEGACY_HIPPOCAMPUS_CODES
    codes = report.get("segment_codes", legacy_codes)
    if causes := write_mask_exports(
        scan, scan_name, labels, structure_names, codes, file_names, staging_directory
    ):
        raise ImageError(scan.path, causes[0])
    return {file_name: compute_file_hash(staging_directory / file_name) for file_name in file_names}


def _remove_shear(labels: np.ndarray, grid: Grid) -> tuple[np.ndarray, Grid]:
    """Shift each slice by whole voxels, which preserves every structure's volume."""
    if not grid.is_sheared:
        return labels, grid
    upright_grid = remove_shear(grid)
    upright_labels = np.zeros(upright_grid.shape, labels.dtype, order="F")
    to_upright = np.linalg.solve(upright_grid.affine, grid.affine)
    for index in range(grid.shape[2]):
        x, y = (to_upright @ (0, 0, index, 1))[:2].round().astype(int)
        upright_labels[x : x + grid.shape[0], y : y + grid.shape[1], index] = labels[:, :, index]
    return upright_labels, upright_grid

"""Write a scan's label map and its optional per-structure outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from shared_ops.bundling.overrides import parse_bool
from shared_ops.images.geometry import Grid, remove_shear
from shared_ops.images.label_names import parse_label_name
from shared_ops.images.resample import resample_volume
from shared_ops.io.dicom.segment_codes import SegmentCodes
from shared_ops.io.layout import get_mask_filename
from shared_ops.io.nifti import write_labels, write_volume
from shared_ops.io.volume import Volume, make_nifti_header
from shared_ops.outputs.mask_exports import (
    get_seg_name,
    get_split_mask_name,
    get_upright_stem,
    write_mask_exports,
)
from shared_ops.transforms.scan import get_file_label_ids, to_finite_tensor
from shared_ops.utils.errors import UsageError
from shared_ops.utils.image_errors import ImageError
from shared_ops.utils.types import DataDict
from shared_ops.visualization.colours import sanitize_name, write_colour_tables

_MAX_LEVEL = 255


def _is_selected_by(name: str, selection: str) -> bool:
    """A `selection` without a side selects both sides."""
    side, anatomy = parse_label_name(name)
    return parse_label_name(selection) in ((side, anatomy), ("", anatomy))


def _find_unknown_selection(selections: Sequence[str], names: Sequence[str]) -> str | None:
    unknown = (
        selection
        for selection in selections
        if not any(_is_selected_by(name, selection) for name in names)
    )
    return next(unknown, None)


def get_probability_filename(scan_name: str, structure: str) -> str:
    return f"{scan_name}_{sanitize_name(structure)}_probability.nii.gz"


class MaskWriter:
    """Writes the label map, its colour tables and the optional outputs.

    Args:
        structures: the names in `labels` to output, as a list or comma-separated. "kidney"
            selects both kidneys; in a whole head, "left_anterior" is one side of "anterior".
        split: write a binary mask per structure.
        probabilities: write a probability map per structure.
        dicom_seg: write a DICOM Segmentation if the input is DICOM.
        label_ids: the id of each of `labels` in the written files (default: 1, 2, ...).

    Raises:
        UsageError: a name in `structures` matches no label.
    """

    def __init__(
        self,
        labels: Sequence[str],
        structures: str | Sequence[str] | None = None,
        split: bool | str = False,
        probabilities: bool | str = False,
        dicom_seg: bool | str = False,
        label_ids: Sequence[int] | None = None,
    ) -> None:
        entries = [structures] if isinstance(structures, str | int) else structures or ()
        names = filter(str.strip, ",".join(map(str, entries)).split(","))
        self.selections = [name.strip() for name in names]
        # A model without sided labels may still be run on each side of a head.
        has_sides = any(parse_label_name(label)[0] for label in labels)
        sided_labels = (
            []
            if has_sides
            else [f"{side}_{label}" for side in ("left", "right") for label in labels]
        )
        if unknown := _find_unknown_selection(self.selections, [*labels, *sided_labels]):
            raise UsageError(f"unknown structure {unknown}; the labels are {', '.join(labels)}")
        self.split = parse_bool(split)
        self.probabilities = parse_bool(probabilities)
        self.dicom_seg = parse_bool(dicom_seg)
        self.label_ids = label_ids

    def get_output_ids(self, names: Sequence[str]) -> dict[int, int]:
        """Map each selected structure's 1-based index in `names` to its id in written files."""
        return {
            label: file_id
            for label, file_id in enumerate(get_file_label_ids(names, self.label_ids), start=1)
            if not self.selections
            or any(_is_selected_by(names[label - 1], selection) for selection in self.selections)
        }

    def write(
        self,
        item: DataDict,
        labels: np.ndarray,
        names: Mapping[int, str],
        directory: Path,
        segment_codes: SegmentCodes | None = None,
    ) -> list[str]:
        """Write the files of one scan, and return the cause of any that could not be written.

        Raises:
            ImageError: a selected structure has a side, but this scan's labels have none.
        """
        scan = item["scan"]
        name = item["name"]
        if unknown := _find_unknown_selection(self.selections, item["labels"]):
            available = ", ".join(item["labels"])
            raise ImageError(scan.path, f"has no structure {unknown}; its labels are {available}")
        write_labels(labels, scan, directory / get_mask_filename(name))
        write_colour_tables(names, directory)
        export_names = [get_seg_name(name)] if self.dicom_seg else []
        for label, structure in names.items():
            if self.split:
                export_names.append(get_split_mask_name(name, structure))
            if self.probabilities:
                levels = _resample_probability(item["maps"][label], scan.grid)
                path = directory / get_probability_filename(name, structure)
                write_volume(levels, scan, path, 1 / _MAX_LEVEL)
        if scan.series and scan.grid.is_sheared:
            _write_upright_scan(scan, directory / f"{get_upright_stem(name)}.nii.gz")
            export_names.append(get_mask_filename(get_upright_stem(name)))
        codes = segment_codes or {}
        return write_mask_exports(scan, name, labels, names, codes, export_names, directory)


def _resample_probability(
    probability_map: tuple[Grid, torch.Tensor] | None, target: Grid
) -> np.ndarray:
    """Return the map on `target`, quantised to uint8; zeros if the structure has no map."""
    levels = np.zeros(target.shape, np.uint8, order="F")
    if probability_map:
        grid, probabilities = probability_map
        region = target.compute_bounding_box(grid.corners)
        if levels[region].size:
            values = resample_volume(probabilities, grid, target.crop(region))
            levels[region] = (
                values.mul(_MAX_LEVEL).round_().clamp_(0, _MAX_LEVEL).byte().cpu().numpy()
            )
    return levels


def _write_upright_scan(scan: Volume, path: Path) -> None:
    """Resample to an orthogonal grid: ITK-based viewers reject a gantry tilt's shear."""
    grid = remove_shear(scan.grid)
    voxels = to_finite_tensor(scan, "cpu")
    reference = replace(scan, header=make_nifti_header(grid))
    minimum = voxels.min().item()
    image = resample_volume(voxels.sub_(minimum), scan.grid, grid).add_(minimum)
    image = image.round_().short() if scan.array.dtype == np.int16 else image
    write_volume(image.numpy(), reference, path)

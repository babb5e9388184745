"""Write labels as a DICOM Segmentation of their series."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from nibabel.affines import apply_affine

from shared_ops import __version__
from shared_ops.images.geometry import LPS_TO_RAS, Grid
from shared_ops.images.label_ids import remap_labels
from shared_ops.images.label_names import parse_label_name
from shared_ops.io.dicom.archives import Archive
from shared_ops.io.dicom.headers import read_dataset
from shared_ops.io.dicom.pixels import group_by_file
from shared_ops.io.dicom.series import Series
from shared_ops.utils.image_errors import ImageError

if TYPE_CHECKING:
    from highdicom import PixelMeasuresSequence
    from highdicom.seg import SegmentDescription
    from pydicom import Dataset

_PRODUCT = "shiftseg"
_UTF_8 = "ISO_IR 192"
# highdicom requires valid values for these, but anonymisers remove or corrupt them.
_COPIED_KEYWORDS = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber"),
    *("StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName"),
)
# As a fraction of a voxel: headers round their positions.
_MAX_POSITION_ERROR = 0.25


@dataclass(frozen=True)
class Segment:
    """`code` is a SNOMED CT value and meaning; without it, the segment is coded as tissue."""

    label: int
    name: str
    rgb: Sequence[int]
    code: Sequence[str] | None = None


def write_seg(
    labels: np.ndarray, grid: Grid, segments: Sequence[Segment], series: Series, path: Path
) -> None:
    """Write `labels` to `path`. Segments are numbered from 1 in their order, also empty ones.

    Args:
        grid: the grid of `labels`, without shear and with the in-plane axes of `series`. If its
            slices are those of `series`, each frame references its source image.

    Raises:
        ImageError: the headers of `series` lack an attribute that a segmentation requires.
    """
    import highdicom

    segment_numbers = {segment.label: number for number, segment in enumerate(segments, start=1)}
    try:
        sources, slice_indices = _read_sources(series, grid)
        copied_values = {keyword: sources[0].get(keyword) for keyword in _COPIED_KEYWORDS}
        for keyword in copied_values:
            setattr(sources[0], keyword, "")
        seg = highdicom.seg.Segmentation(
            source_images=sources,
            **_build_frames(remap_labels(labels, segment_numbers), grid, series, slice_indices),
            segmentation_type="BINARY",
            segment_descriptions=[_describe_segment(*item) for item in enumerate(segments, 1)],
            series_instance_uid=highdicom.UID(),
            series_number=1000 + abs(series.metadata.number) % 10**6,
            sop_instance_uid=highdicom.UID(),
            instance_number=1,
            manufacturer=_PRODUCT,
            manufacturer_model_name=_PRODUCT,
            software_versions=__version__,
            device_serial_number="0",
            series_description=f"{_PRODUCT} (model-labelled, for research)",
            specific_character_set=_UTF_8,  # highdicom rejects some valid sets of a source
        )
        # Copied names and sequences still hold bytes in the source's character set.
        seg.SpecificCharacterSet = sources[0].get("SpecificCharacterSet", _UTF_8)
        seg.decode()
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ImageError(
            series.path, f"has no DICOM SEG, as its headers are incomplete or invalid ({error})"
        ) from error
    seg.SpecificCharacterSet = _UTF_8
    for keyword, value in copied_values.items():
        setattr(seg, keyword, str(value or ""))
    seg.save_as(path)


def _build_frames(
    labels: np.ndarray, grid: Grid, series: Series, slice_indices: Sequence[int]
) -> dict[str, Any]:
    """Return highdicom's `pixel_array`, and its geometry if that differs from the sources."""
    from highdicom import PlanePositionSequence

    indices = np.outer(range(grid.shape[2]), (0, 0, 1))
    affine = LPS_TO_RAS @ grid.affine
    if grid.shape == (*series.metadata.size, len(series)):
        errors = apply_affine(np.linalg.inv(affine), series.frames["position"]) - indices
        if np.abs(errors).max() <= _MAX_POSITION_ERROR:
            return {"pixel_array": labels.T[list(slice_indices)]}
    positions = apply_affine(affine, indices).round(6).tolist()
    return {
        "pixel_array": labels.T,
        "plane_positions": [PlanePositionSequence("PATIENT", position) for position in positions],
        "pixel_measures": _build_pixel_measures(grid),
    }


def _read_sources(series: Series, grid: Grid) -> tuple[list["Dataset"], list[int]]:
    """Return the series' headers, and the slice index of each of their frames."""
    archive = Archive(series.root)
    slices_by_file = group_by_file(series.files)
    sources = list(filter(None, (read_dataset(archive, file) for file in slices_by_file)))
    frame_count = sum(int(source.get("NumberOfFrames") or 1) for source in sources)
    if frame_count != len(series) or 1 < len(sources) < frame_count:
        raise ValueError("the scan is not one whole multi-frame file, nor one file per slice")
    for source in sources:
        _set_pixel_measures(source, grid)
        # The orientations differ only by rounding, but highdicom requires exact equality.
        if "ImageOrientationPatient" in sources[0]:
            source["ImageOrientationPatient"] = sources[0]["ImageOrientationPatient"]
    order = series.frames["index"]
    return sources, [
        index for slices in slices_by_file.values() for index in sorted(slices, key=order.item)
    ]


def _build_pixel_measures(grid: Grid) -> "PixelMeasuresSequence":
    """Readers use either SliceThickness or SpacingBetweenSlices, so both are the slice step."""
    from highdicom import PixelMeasuresSequence

    column_mm, row_mm, step_mm = grid.spacing.round(6).tolist()
    return PixelMeasuresSequence([row_mm, column_mm], step_mm, step_mm)


def _set_pixel_measures(source: "Dataset", grid: Grid) -> None:
    """highdicom copies the source's pixel measures, even if `pixel_measures` is passed."""
    measures = _build_pixel_measures(grid)
    if groups := source.get("SharedFunctionalGroupsSequence"):
        groups[0].PixelMeasuresSequence = measures
    else:
        source.update(measures[0])


def _describe_segment(number: int, segment: Segment) -> "SegmentDescription":
    from highdicom import AlgorithmIdentificationSequence, color, seg, sr
    from pydicom.sr import Code, codes

    category = codes.SCT.Tissue
    concept = codes.SCT.Tissue
    if segment.code:
        category = codes.SCT.AnatomicalStructure
        concept = Code(segment.code[0], "SCT", segment.code[1])
    family = codes.DCM.ArtificialIntelligence
    description = seg.SegmentDescription(
        segment_number=number,
        segment_label=re.sub(r"[\\\s]", "_", segment.name)[:64],
        segmented_property_category=category,
        segmented_property_type=concept,
        algorithm_type="AUTOMATIC",
        algorithm_identification=AlgorithmIdentificationSequence(_PRODUCT, family, __version__),
        display_color=color.CIELabColor.from_rgb(*segment.rgb),
    )
    if side := parse_label_name(segment.name)[0]:
        property_type = description.SegmentedPropertyTypeCodeSequence[0]
        modifier = sr.CodedConcept.from_code(codes.SCT.Left if side == "left" else codes.SCT.Right)
        property_type.SegmentedPropertyTypeModifierCodeSequence = [modifier]
    return description

"""Parse the header of a DICOM file into its frames and their series metadata."""

import hashlib
import io
import logging
import math
import re
import warnings
from collections.abc import Callable, MutableSequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from shared_ops.io.dicom.archives import MAX_FILE_BYTES, Archive
from shared_ops.io.dicom.image_kinds import GE_COMPONENTS, classify_image
from shared_ops.io.grid_validation import MAX_VOXELS
from shared_ops.io.protocol import read_dicom_protocol
from shared_ops.utils.image_errors import ImageError

if TYPE_CHECKING:
    from pydicom import Dataset

# pydicom decompresses a deflated file completely, to up to 1000 times its size.
MAX_DEFLATED_BYTES = 2**20
_DEFLATED_SYNTAX_UID = b"1.2.840.10008.1.2.1.99"
_START_BYTES = 1024
# The first tag of a file without preamble, in little endian.
_HEADERLESS_PREFIXES = (
    b"\2\0\0\0",
    b"\2\0\1\0",
    b"\b\0\0\0",
    b"\b\0\5\0",
    b"\b\0\b\0",
    b"\b\0\x16\0",
)
_PROTOCOL_TERMS = re.compile(
    r"(?i)\+ ?C(?![a-z])|(?:pre|post)(?:contrast|gad|gd)"
    r"|T[12](?!\d)|MP-?_?RAGE|SPGR|TFE|(?<![a-z\d.])(?:\d(?:\.\d+)? ?mm|abd(?:omen)?|thorax"
    r"|chest|pelvis|head|liver|kidneys?|native?|plain|non|un|pre|post|with(?:out)?"
    r"|(?:non)?contrast|(?:un)?enhanced|art(?:erial)?|portal|venous|delay(?:ed)?|late|phase"
    r"|ax(?:ial)?|cor(?:onal)?|sag(?:ittal)?|lung|bone|soft|scout|topogram|mip|mpr|flair|dwi"
    r"|bravo|uni|inv[12]|gd|gad|gado|ce|km|dixon|water|fat|monitoring|tracker|tracking|bolus)"
    r"(?![a-z])"
)
_NAME_KEYWORDS = ("PatientName", "OtherPatientNames", "PatientBirthName")
_NO_AGENT = re.compile(r"(?i)no|none|n/?a|0|-+|(no|non|without)[ -]?contrast|nativ?e?")
_GE_COMPONENT_TAG = 0x0043102F
_ACQUISITION_KEYWORDS = (
    "AcquisitionNumber",
    "TemporalPositionIdentifier",
    "EchoNumbers",
    "StackID",
    "TemporalPositionIndex",
    "FrameAcquisitionNumber",
    "EffectiveEchoTime",
)
_GROUP_KEYWORDS = (
    "PlanePositionSequence",
    "PlaneOrientationSequence",
    "PixelMeasuresSequence",
    "PixelValueTransformationSequence",
    "FrameContentSequence",
    "MREchoSequence",
    "CTReconstructionSequence",
    "CTXRayDetailsSequence",
    "MRTimingAndRelatedParametersSequence",
    "MRImageFrameTypeSequence",
    "MRModifierSequence",
)

# Warnings of both libraries quote invalid values, which can be a patient's name.
warnings.filterwarnings("ignore", module="pydicom|highdicom")
logging.getLogger("pydicom").disabled = True


@dataclass(frozen=True)
class SeriesMetadata:
    """The header attributes that are common to the images of a series.

    Attributes:
        patient_hash: a hash of the patient id, or else of name and birth date; "" without them.
        description: only the known protocol terms in SeriesDescription.
        protocol: the values of `PROTOCOL_COLUMNS`.
        size: the number of columns and of rows.
        plane_axes: the pixel steps along a row and along a column, as two vectors in LPS mm
            (six values); empty if unknown.
        image_kinds: the result of `classify_image`; empty for CT.
        has_contrast_agent: whether the header names a contrast agent or a volume of one.
        body_part: BodyPartExamined in upper case, or "".
        merged_uids: the UID attributes that differ within the series; they are "" here.
        patient_tokens: the case-folded components of the patient's names, and each complete
            patient id. They identify the patient: never write them to an output.
    """

    patient_hash: str
    study_uid: str
    series_uid: str
    number: int
    description: str
    modality: str
    image_type: tuple[str, ...]
    kernel: str
    protocol: tuple[str, ...]
    size: tuple[int, int]
    plane_axes: tuple[float, ...]
    image_kinds: frozenset[str] = frozenset()
    has_contrast_agent: bool = False
    echo_time_ms: float | None = None
    inversion_time_ms: float | None = None
    body_part: str = ""
    merged_uids: tuple[str, ...] = ()
    patient_tokens: frozenset[str] = field(default=frozenset(), repr=False)


@dataclass(frozen=True, slots=True)
class Frame:
    """The image at `index` in `file`.

    Attributes:
        position: ImagePositionPatient, in LPS mm; zeros if `metadata.plane_axes` is empty.
        slope, intercept: RescaleSlope and RescaleIntercept; NaN if missing.
        acquisition: the values of `_ACQUISITION_KEYWORDS`.
    """

    metadata: SeriesMetadata
    file: str
    index: int
    position: tuple[float, ...]
    slope: float
    intercept: float
    acquisition: tuple[str, ...]


def read_dataset(archive: Archive, name: str, include_pixels: bool = False) -> "Dataset | None":
    """Return the dataset in the file `name` of `archive`; None if it is not DICOM.

    Raises:
        ImageError: the file exceeds `MAX_FILE_BYTES`, or `MAX_DEFLATED_BYTES` if it is deflated.
    """
    with archive.open(name) as file:
        prefix = file.read(_START_BYTES)
        if prefix[128:132] != b"DICM" and not prefix.startswith(_HEADERLESS_PREFIXES):
            return None
        limit = MAX_DEFLATED_BYTES if _DEFLATED_SYNTAX_UID in prefix else MAX_FILE_BYTES
        if archive.get_file_signature(name)[0] > limit:
            raise ImageError(archive.get_display_path(name), f"past the limit of {limit:,} bytes")
        import pydicom

        file.seek(0)
        # Reading from memory prevents a huge allocation for a corrupt element length.
        source = io.BytesIO(file.read()) if include_pixels else file
        dataset = pydicom.dcmread(source, stop_before_pixels=not include_pixels, force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:
        is_implicit_vr = dataset.original_encoding[0]
        dataset.file_meta.TransferSyntaxUID = (
            pydicom.uid.ImplicitVRLittleEndian
            if is_implicit_vr
            else pydicom.uid.ExplicitVRLittleEndian
        )
    return dataset


def read_frames(archive: Archive, name: str) -> list[Frame] | None:
    """Return the frames in the file `name`: None if it is not DICOM, empty if it is no image.

    Raises:
        ImageError: the header is truncated, or declares more than `MAX_VOXELS`.
    """
    dataset = read_dataset(archive, name)
    if dataset is None:
        return None
    sop_class = dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.get("SOPClassUID")
    if sop_class and not _is_image(sop_class, dataset):
        return []
    if not dataset.get("Rows") or not dataset.get("Columns"):
        raise ImageError(
            archive.get_display_path(name), "truncated or damaged (its header ends early)"
        )
    frame_count = int(dataset.get("NumberOfFrames") or 1)
    if frame_count * dataset.Rows * dataset.Columns > MAX_VOXELS:
        shape = dataset.Columns, dataset.Rows, frame_count
        raise ImageError(
            archive.get_display_path(name),
            f"shape {shape} is past the limit of {MAX_VOXELS:,} voxels",
        )
    per_frame_groups = dataset.get("PerFrameFunctionalGroupsSequence")
    if not per_frame_groups:
        # A multi-frame image without functional groups has no position per frame.
        return [_parse_frame(name, 0, [dataset], frame_count == 1)] * min(frame_count, 2)
    shared_groups = _get_functional_groups(*dataset.get("SharedFunctionalGroupsSequence") or ())
    return [
        _parse_frame(name, index, [*_get_functional_groups(groups), *shared_groups, dataset])
        for index, groups in enumerate(per_frame_groups)
    ]


def _is_image(sop_class: Any, dataset: "Dataset") -> bool:
    """Classify an unknown `sop_class` by the attributes; a truncated file counts as an image."""
    if "Image Storage" in sop_class.name:
        return True
    if sop_class.type == "SOP Class":
        return False
    if "Modality" not in dataset:
        return True
    return dataset.Modality in ("CT", "MR") and "Rows" in dataset and "BitsAllocated" in dataset


def _get_functional_groups(*items: "Dataset") -> list["Dataset"]:
    return [group[0] for item in items for name in _GROUP_KEYWORDS if (group := item.get(name))]


@lru_cache(maxsize=1024)
def _intern_value(value: Any) -> Any:
    """Return a cached equal object, to save memory: an export can have millions of frames."""
    return value


def _extract_protocol_keywords(description: str, patient_name: str) -> str:
    """Keep only known protocol terms, since free text can identify the patient."""
    name_parts = re.findall(r"[^\W_]+", patient_name.lower())
    terms = _PROTOCOL_TERMS.findall(description)
    return " ".join(term for term in terms if term.lower() not in name_parts)


@cache
def _get_tag(keyword: str) -> Any:
    """Cached, since pydicom parses the keyword on every lookup."""
    from pydicom.tag import Tag

    return Tag(keyword)


def _get_values(value: Any) -> list[Any]:
    """Return the values of an attribute of any multiplicity."""
    if value in (None, ""):
        return []
    return list(value) if isinstance(value, MutableSequence) else [value]


def _parse_number(value: Any) -> float | None:
    """Return the first value of an optional attribute; None if it is missing or malformed."""
    try:
        return float(_get_values(value)[0])
    except (IndexError, TypeError, ValueError):
        return None


def _get_patient_tokens(get_value: Callable[[str], Any]) -> frozenset[str]:
    names = " ".join(str(get_value(keyword)) for keyword in _NAME_KEYWORDS)
    patient_ids = [get_value("PatientID"), *_get_values(get_value("OtherPatientIDs"))]
    patient_ids += [item.get("PatientID", "") for item in get_value("OtherPatientIDsSequence")]
    tokens = re.findall(r"[^\W_]+", names) + [str(value).strip() for value in patient_ids]
    return frozenset(token.casefold() for token in tokens if token)


def _has_contrast_agent(get_value: Callable[[str], Any]) -> bool:
    agent = str(get_value("ContrastBolusAgent")).strip()
    is_named = bool(agent) and not _NO_AGENT.fullmatch(agent)
    volume_ml = _parse_number(get_value("ContrastBolusVolume"))
    return is_named or bool(volume_ml) or bool(get_value("ContrastBolusAgentSequence"))


def _get_image_kinds(get_value: Callable[[str], Any], dataset: "Dataset") -> frozenset[str]:
    if get_value("Modality") != "MR":
        return frozenset()
    values = _get_values(get_value("FrameType") or get_value("ImageType"))
    values.append(get_value("ComplexImageComponent"))
    if _GE_COMPONENT_TAG in dataset and str(get_value("Manufacturer")).upper().startswith("GE"):
        code = dataset[_GE_COMPONENT_TAG].value
        code = int.from_bytes(code, "little") if isinstance(code, bytes) else code
        values.append(GE_COMPONENTS.get(code, ""))
    return classify_image(list(map(str, values)), str(get_value("SeriesDescription")))


def _parse_frame(
    file: str, index: int, sources: list["Dataset"], has_position: bool = True
) -> Frame:
    def get_value(keyword: str, default: Any = "") -> Any:
        tag = _get_tag(keyword)
        values = (source[tag].value for source in sources if tag in source)
        return next((value for value in values if value not in (None, "")), default)

    def get_floats(keyword: str) -> list[float]:
        return [float(value) for value in get_value(keyword, ())]

    position = get_floats("ImagePositionPatient")
    cosines = get_floats("ImageOrientationPatient")
    spacing = get_floats("PixelSpacing")
    plane_axes = []
    if has_position and (len(position), len(cosines), len(spacing)) == (3, 6, 2):
        # PixelSpacing starts with the distance between rows.
        plane_axes = [cosine * spacing[1 - i // 3] for i, cosine in enumerate(cosines)]
    image_type = get_value("ImageType")
    patient_name = str(get_value("PatientName"))
    birth_date = str(get_value("PatientBirthDate"))
    patient_key = str(get_value("PatientID") or patient_name.casefold() + birth_date)
    patient_hash = hashlib.sha256(ascii(patient_key).encode()).hexdigest()[:16]
    metadata = SeriesMetadata(
        patient_hash=patient_hash if patient_key else "",
        study_uid=str(get_value("StudyInstanceUID")),
        series_uid=str(get_value("SeriesInstanceUID")),
        number=int(get_value("SeriesNumber", 0)),
        description=_extract_protocol_keywords(str(get_value("SeriesDescription")), patient_name),
        modality=str(get_value("Modality")),
        image_type=(image_type,) if isinstance(image_type, str) else tuple(image_type),
        kernel=str(get_value("ConvolutionKernel")),
        protocol=read_dicom_protocol(get_value),
        size=(get_value("Columns"), get_value("Rows")),
        plane_axes=tuple(plane_axes),
        image_kinds=_get_image_kinds(get_value, sources[-1]),
        has_contrast_agent=_has_contrast_agent(get_value),
        echo_time_ms=_parse_number(get_value("EffectiveEchoTime") or get_value("EchoTime")),
        inversion_time_ms=_parse_number(get_value("InversionTimes") or get_value("InversionTime")),
        body_part=str(get_value("BodyPartExamined")).upper(),
        patient_tokens=_get_patient_tokens(get_value),
    )
    return Frame(
        _intern_value(metadata),
        file,
        index,
        tuple(position) if plane_axes else (0, 0, 0),
        float(get_value("RescaleSlope", math.nan)),
        float(get_value("RescaleIntercept", math.nan)),
        _intern_value(tuple(str(get_value(keyword)) for keyword in _ACQUISITION_KEYWORDS)),
    )

"""The SNOMED CT codes of the segments in a DICOM Segmentation."""

from collections.abc import Mapping, Sequence

from shared_ops.images.label_names import parse_label_name

# By label name: code value and code meaning.
SegmentCodes = Mapping[str, Sequence[str]]
HIPPOCAMPUS = ("5366008", "Hippocampus")
# Bundles and reports from before `segment_codes` imply these for the hippocampus model.
LEGACY_HIPPOCAMPUS_CODES: SegmentCodes = {"anterior": HIPPOCAMPUS, "posterior": HIPPOCAMPUS}
# Only names that identify the anatomy in any bundle.
_ANATOMICAL_CODES: SegmentCodes = {
    "spleen": ("78961009", "Spleen"),
    "kidney": ("64033007", "Kidney"),
    "gallbladder": ("28231008", "Gallbladder"),
    "oesophagus": ("32849002", "Esophagus"),
    "liver": ("10200004", "Liver"),
    "stomach": ("69695003", "Stomach"),
    "aorta": ("15825003", "Aorta"),
    "inferior_vena_cava": ("64131007", "Inferior vena cava"),
    "portal_and_splenic_vein": ("32764006", "Portal vein"),
    "pancreas": ("15776009", "Pancreas"),
    "adrenal": ("23451007", "Adrenal gland"),
    "hippocampus": HIPPOCAMPUS,
}


def find_segment_code(name: str, declared_codes: SegmentCodes) -> Sequence[str] | None:
    """Return the code of the label `name`, or None if it is neither declared nor an organ's name.

    A code that is declared without a side applies to both sides.
    """
    side, anatomy = parse_label_name(name)
    for table in (declared_codes, _ANATOMICAL_CODES):
        codes = {parse_label_name(label): code for label, code in table.items()}
        if code := codes.get((side, anatomy)) or codes.get(("", anatomy)):
            return code
    return None

"""Choose among the sform, the qform and pixdim of a NIfTI header."""

from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.affines import from_matvec, voxel_sizes
from nibabel.spatialimages import HeaderDataError
from scipy.linalg import polar

from shared_ops.io.grid_validation import is_invertible, make_affine_from_orientation
from shared_ops.io.volume import SHEAR_TOLERANCE, add_missing_qform, get_shear

_MM_PER_UNIT_CODE = {1: 1000.0, 3: 0.001}
_SCANNER_CODE = 1
_TEMPLATE_NAMES = {3: "Talairach", 4: "MNI 152", 5: "template"}
# Relative. Writers round voxel sizes to three or four digits.
_SIZE_TOLERANCE = 0.005


@dataclass(frozen=True)
class Geometry:
    """An affine from voxel indices to RAS+ coordinates, and the messages for its `Volume`."""

    affine: np.ndarray
    warnings: tuple[str, ...] = ()
    review_reasons: tuple[str, ...] = ()


def resolve_geometry(path: Path, header: nib.Nifti1Header, orientation: str | None) -> Geometry:
    """Return the geometry in the subject's native space, in mm.

    `header` is normalized in place, so that a mask written with it overlays the scan and is
    resolved to the same affine.

    Raises:
        ImageError: `header` has no consistent orientation, and `orientation` is None.
    """
    _drop_unusable_fields(header)
    if defect := _find_orientation_defect(header):
        geometry = Geometry(
            make_affine_from_orientation(path, defect, header.get_zooms(), orientation)
        )
    else:
        geometry = _choose_form(header)
        add_missing_qform(header)
    scale = np.diag([get_mm_per_unit(header)] * 3 + [1.0])
    return Geometry(scale @ geometry.affine, geometry.warnings, geometry.review_reasons)


def get_mm_per_unit(header: nib.Nifti1Header) -> float:
    """Return the length in mm of the spatial unit of `header`; 1 if it states none."""
    return _MM_PER_UNIT_CODE.get(int(header["xyzt_units"]) & 7, 1.0)


def _drop_unusable_fields(header: nib.Nifti1Header) -> None:
    """Keep only a valid unit of length, and the qform only if it describes a rotation."""
    unit = int(header["xyzt_units"]) & 7
    header["xyzt_units"] = unit if unit <= 3 else 0
    try:
        is_qform_valid = bool(np.isfinite(header.get_qform()).all())
    except (ValueError, HeaderDataError):
        is_qform_valid = False
    if not is_qform_valid:
        header["qform_code"] = 0


def _find_orientation_defect(header: nib.Nifti1Header) -> str | None:
    forms = [form for form, code in (header.get_sform(True), header.get_qform(True)) if code]
    if not forms:
        return "no orientation in the header (qform and sform codes are 0)"
    if not is_invertible(forms[0]):
        header["sform_code"] = 0
        header["qform_code"] = 0
        return "the header's affine is not invertible"
    if np.linalg.det(forms[0]) * np.linalg.det(forms[-1]) < 0:
        return "qform and sform disagree on left and right"
    return None


def _choose_form(header: nib.Nifti1Header) -> Geometry:
    sform, sform_code = header.get_sform(True)
    qform, qform_code = header.get_qform(True)
    if not sform_code:
        return Geometry(qform, review_reasons=_describe_template_space("qform", qform_code))
    is_template = sform_code in _TEMPLATE_NAMES
    pixdim = np.array(header["pixdim"][1:4], float)
    # Some writers set the sform alone, and leave pixdim at its default of 1.
    is_unset = not qform_code and not is_template and (pixdim == 1).all()
    if is_unset or not np.isfinite(pixdim).all():
        pixdim = voxel_sizes(sform)
        header["pixdim"][1:4] = pixdim
    is_scanner_qform = qform_code == _SCANNER_CODE
    if _has_voxel_sizes(sform, pixdim, allow_shear=not is_template):
        reasons = () if is_scanner_qform else _describe_template_space("sform", sform_code)
        return Geometry(sform, review_reasons=reasons)
    other_name = "qform" if qform_code else "pixdim"
    size_description = (
        f"the sform (code {sform_code}) has voxel sizes of {_format_sizes(voxel_sizes(sform))}, "
        f"the {other_name} of {_format_sizes(pixdim)}"
    )
    if is_template and is_scanner_qform:
        warning = f"the sform maps to a template, so the qform is used: {size_description}"
        return Geometry(qform, (warning,))
    if is_template or (is_scanner_qform and sform_code != _SCANNER_CODE):
        rotation = polar(sform[:3, :3] / voxel_sizes(sform))[0]
        affine = qform if qform_code else from_matvec(rotation * pixdim, sform[:3, 3])
        selected_name = other_name
    else:
        affine = sform
        selected_name = "sform"
    message = f"conflicting header: {size_description}, and the {selected_name} is used"
    if selected_name == "sform" and sform_code == _SCANNER_CODE and qform_code in _TEMPLATE_NAMES:
        return Geometry(sform)
    return Geometry(affine, review_reasons=(message,))


def _has_voxel_sizes(sform: np.ndarray, pixdim: np.ndarray, allow_shear: bool) -> bool:
    sizes = voxel_sizes(sform)
    has_equal_sizes = np.allclose(sizes, pixdim, rtol=_SIZE_TOLERANCE, atol=0)
    volume_ratio = abs(np.linalg.det(sform[:3, :3])) / pixdim.prod()
    has_equal_volume = abs(volume_ratio - 1) < _SIZE_TOLERANCE
    if not allow_shear:
        return bool(has_equal_sizes and has_equal_volume)
    # With a tilted gantry, pixdim has either the table step or the distance between slices.
    return bool(has_equal_sizes or (has_equal_volume and get_shear(sform) > SHEAR_TOLERANCE))


def _describe_template_space(form_name: str, code: int) -> tuple[str, ...]:
    if code not in _TEMPLATE_NAMES:
        return ()
    return (
        f"template space: the {form_name} has code {code} ({_TEMPLATE_NAMES[code]}) and there is "
        "no scanner qform, so volumes may differ from those in native space",
    )


def _format_sizes(sizes: np.ndarray) -> str:
    return " x ".join(f"{size:.4g}" for size in sizes)

"""MONAI dictionary transforms. Patch transforms run on the device of their input."""

from shared_ops.transforms.crop_patches import RandCropPatchd, RandCropSliced
from shared_ops.transforms.crops import CropsToScand, ToCropsd, TranslationToScand
from shared_ops.transforms.de_enhance import RandDeEnhanced
from shared_ops.transforms.disease import RandDiseased
from shared_ops.transforms.distortions import DistortScand, RandElasticd, RandOffCentred, RandPowerd
from shared_ops.transforms.metadata import AttachGeometryd
from shared_ops.transforms.mixing import RandBetaMixd
from shared_ops.transforms.mri_scanner import RandMriScannerd
from shared_ops.transforms.paired import OnKeyd, RandAlignedPatchd, ToPairedCased
from shared_ops.transforms.patches import RandOrganPatchd, ToTrainingCased
from shared_ops.transforms.prior import RandPriord
from shared_ops.transforms.resection import RandResectd
from shared_ops.transforms.scaling import ScalePercentilesd, ScaleWindowd
from shared_ops.transforms.scan import ReadScand, ToScanGridd, ToWorkingGridd
from shared_ops.transforms.scanner import RandScannerd, RandThickSlicesd
from shared_ops.transforms.slices import RandSlicesd
from shared_ops.transforms.targets import OneHotTeacherd, RandGuessd, TeacherMapd

__all__ = [
    "AttachGeometryd",
    "CropsToScand",
    "DistortScand",
    "OnKeyd",
    "OneHotTeacherd",
    "RandAlignedPatchd",
    "RandBetaMixd",
    "RandCropPatchd",
    "RandCropSliced",
    "RandDeEnhanced",
    "RandDiseased",
    "RandElasticd",
    "RandGuessd",
    "RandMriScannerd",
    "RandOffCentred",
    "RandOrganPatchd",
    "RandPowerd",
    "RandPriord",
    "RandResectd",
    "RandScannerd",
    "RandSlicesd",
    "RandThickSlicesd",
    "ReadScand",
    "ScalePercentilesd",
    "ScaleWindowd",
    "TeacherMapd",
    "ToCropsd",
    "ToPairedCased",
    "ToScanGridd",
    "ToTrainingCased",
    "ToWorkingGridd",
    "TranslationToScand",
]

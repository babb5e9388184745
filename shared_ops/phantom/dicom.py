"""Write a volume as a DICOM series with one file per slice."""

from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset
from pydicom.uid import CTImageStorage, MRImageStorage, generate_uid

from shared_ops.images.geometry import LPS_TO_RAS, Grid


def write_series(array: np.ndarray, grid: Grid, directory: Path, **tags: Any) -> list[Path]:
    """Write integer `array` as a CT series of a new study; `tags` override DICOM attributes."""
    directory.mkdir(parents=True, exist_ok=True)
    affine = LPS_TO_RAS @ grid.affine
    spacing = grid.spacing
    series_tags: dict[Any, Any] = {
        "SpecificCharacterSet": "ISO_IR 192",
        "SOPClassUID": MRImageStorage if tags.get("Modality") == "MR" else CTImageStorage,
        "Modality": "CT",
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "StudyInstanceUID": generate_uid(),
        "SeriesInstanceUID": generate_uid(),
        "FrameOfReferenceUID": generate_uid(),
        "SeriesNumber": 1,
        "ImageOrientationPatient": (affine[:3, :2] / spacing[:2]).T.ravel().round(7).tolist(),
        "PixelSpacing": spacing[1::-1].round(6).tolist(),
        "SliceThickness": round(spacing[2], 4),
        "RescaleSlope": 1,
        "RescaleIntercept": -1024,
    } | tags
    paths = [
        directory / f"IM{series_tags['SeriesNumber']}{index:05}" for index in range(grid.shape[2])
    ]
    for index, path in enumerate(paths):
        image = Dataset()
        image.update(series_tags)
        image.InstanceNumber = index + 1
        image.ImagePositionPatient = (affine @ (0, 0, index, 1))[:3].round(4).tolist()
        stored = array[:, :, index].T - series_tags["RescaleIntercept"]
        image.set_pixel_data(stored.astype(np.int16), "MONOCHROME2", 16)
        image.save_as(path, enforce_file_format=True)
    return paths

"""Extract one training file per hippocampus from the scans of a cohort."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path

import numpy as np
from torch import Tensor
from tqdm import tqdm

from shared_ops.bundling import Bundle
from shared_ops.images.geometry import make_ras_grid
from shared_ops.inputs.studies import report_failure
from shared_ops.io.cache_keys import get_cache_path
from shared_ops.io.code_hash import hash_all_code
from shared_ops.io.layout import atomic_directory
from shared_ops.io.nifti import write_array
from shared_ops.transforms.crops import MIN_CROP_MM, compute_confidence
from shared_ops.transforms.metadata import strip_metadata
from shared_ops.utils.errors import unwrap_user_errors
from shared_ops.utils.image_errors import ImageError
from shared_ops.utils.types import Case


@dataclass
class CohortCrops:
    """Cases with an `image`, its `subject` and its source `scan`; the cause per unusable scan."""

    cases: list[Case] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)


def extract_cohort_crops(
    subjects: Mapping[Path, str],
    cache_directory: Path,
    model: Bundle,
    use_network_frame: bool = False,
) -> CohortCrops:
    """Crop each scan with the preprocessing of `model`. An unusable scan is reported and skipped.

    Args:
        subjects: the subject id by scan path.
        use_network_frame: store each crop as the U-Net of `model` reads it.
    """
    crops = CohortCrops()
    for path, subject in tqdm(subjects.items(), "Reading scans", leave=False, disable=None):
        try:
            with unwrap_user_errors():
                directory = _extract_scan_crops(path, cache_directory, model, use_network_frame)
        except ImageError as error:
            crops.failures[str(path)] = str(error).removeprefix(f"{path}: ")
            report_failure(str(path), crops.failures[str(path)])
            continue
        for crop_path in sorted(directory.iterdir()):
            crops.cases.append({"image": str(crop_path), "subject": subject, "scan": str(path)})
    return crops


def _extract_scan_crops(
    path: Path, cache_directory: Path, model: Bundle, use_network_frame: bool
) -> Path:
    settings = [hash_all_code(), model.config]
    directory = get_cache_path(cache_directory, [path, model.weights_path], settings, "")
    if not directory.exists():
        data = model.get("preprocessing")({"image": path})
        crops = list(compress(strip_metadata(data["image"]), data["is_covered"]))
        if use_network_frame:
            crops = [_convert_to_network_frame(crop, model) for crop in crops]
        with atomic_directory(directory, cache_directory) as staging_directory:
            for index, crop in enumerate(crops):
                grid = make_ras_grid(crop.shape, model.get("spacing"))
                write_array(crop.cpu().numpy(), grid, staging_directory / f"{index}.nii")
    return directory


def _convert_to_network_frame(crop: Tensor, model: Bundle) -> Tensor:
    """Return `crop` unchanged if the prediction is unreliable, as is likely before adaptation."""
    prediction = model.get("inferer").predict_crop(crop, model.get("network"))
    converted = prediction.to_network_frame(crop)
    if np.multiply(converted.shape, model.get("spacing")).min() < MIN_CROP_MM:
        return crop
    is_confident = compute_confidence(prediction.parts) >= model.get("min_probability")
    return converted if is_confident else crop

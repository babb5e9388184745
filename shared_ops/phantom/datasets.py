"""Small synthetic datasets with datalists, for running a workflow without real data."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from shared_ops.images.geometry import Grid
from shared_ops.io.layout import atomic_directory
from shared_ops.io.nifti import write_array
from shared_ops.phantom.crops import generate_crop
from shared_ops.phantom.paint import paint_phantom

Scan = tuple[np.ndarray, np.ndarray, np.ndarray]
# The smallest region that contains every organ.
_UPPER_ABDOMEN = np.s_[45:85, 30:78, 42:74]
# The run time of a 2D network is proportional to the slice count.
_CENTRAL_SLICES = np.s_[..., 7:23]
_AORTA = 8
_ENHANCEMENT_HU = 60


def write_dataset(directory: Path, sections: Mapping[str, Iterable[Scan]], **datalist: Any) -> Path:
    """Write each section's (image, label, affine) scans and `split.json`; return `directory`.

    `datalist` holds further fields of `split.json`. An existing directory is left unchanged, since
    rewritten files would be treated as different scans.
    """
    if directory.exists():
        return directory
    with atomic_directory(directory, directory.parent) as staging_directory:
        for section, scans in sections.items():
            datalist[section] = []
            for index, (*arrays, affine) in enumerate(scans):
                entry = {key: f"{section}{index}_{key}.nii.gz" for key in ("image", "label")}
                for array, name in zip(arrays, entry.values(), strict=True):
                    write_array(array, Grid(array.shape, affine), staging_directory / name)
                datalist[section].append(entry)
        (staging_directory / "split.json").write_text(json.dumps(datalist))
    return directory


def _generate_abdomen(seed: int, with_contrast: bool) -> Scan:
    scan, ground_truth = (
        image.slicer[_UPPER_ABDOMEN] for image in paint_phantom((3.0, 3.0, 3.0), seed)
    )
    labels = np.asarray(ground_truth.dataobj)
    image = np.asarray(scan.dataobj) + np.int16(_ENHANCEMENT_HU * with_contrast) * (labels > 0)
    return image, labels if with_contrast else (labels == _AORTA).astype(np.uint8), scan.affine


def write_ct_data(directory: Path) -> tuple[Path, Path]:
    """Write a labelled contrast CT dataset, and a non-contrast one with only aorta labels."""
    seeds = {"training": (0, 1), "validation": (2, 3)}
    sections = {
        name: (_generate_abdomen(seed, True) for seed in section_seeds)
        for name, section_seeds in seeds.items()
    }
    aortas = {"test": (_generate_abdomen(seed, False) for seed in (4, 5))}
    return write_dataset(directory / "data", sections), write_dataset(
        directory / "aortas", aortas, labels={"1": "aorta"}
    )


def write_mri_data(directory: Path) -> tuple[Path, Path]:
    """Write a dataset of labelled crops, and a more blurred one that represents another site."""

    def generate_crops(seeds: range, blur: float) -> Iterable[Scan]:
        for seed in seeds:
            image, labels = generate_crop(seed, blur)
            yield image[_CENTRAL_SLICES], labels[_CENTRAL_SLICES], np.eye(4)

    source = {
        "training": generate_crops(range(4), 0.5),
        "validation": generate_crops(range(4, 6), 0.5),
    }
    site = {
        "adaptation": generate_crops(range(6, 8), 1.2),
        "test": generate_crops(range(8, 10), 1.2),
    }
    return write_dataset(directory / "data", source), write_dataset(directory / "blurred", site)

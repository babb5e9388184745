"""Benchmark inputs generated from one CT and one head, and labelled by the shipped models."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import nibabel as nib
import numpy as np
import torch

from shared_ops.bundling import Bundle
from shared_ops.bundling.shipped import ABDOMEN, COARSE, HIPPOCAMPUS
from shared_ops.images.geometry import Grid, make_ras_grid, reorient_to_ras, rescale_grid
from shared_ops.images.regions import find_padded_box
from shared_ops.images.resample import resample_volume
from shared_ops.inferers.scans import segment_crops, segment_scan
from shared_ops.io.nifti import write_array
from shared_ops.io.reader import read_volume
from shared_ops.io.volume import Volume
from shared_ops.phantom.datasets import Scan, write_dataset
from shared_ops.phantom.dicom import write_series
from shared_ops.phantom.pairs import simulate_noncontrast

SCALE_FACTOR = 10
CROP_COUNT = 10
_DISTINCT_SCAN_COUNT = 20
_NOISE_HU = 20
_ENHANCEMENT_HU = 60
_BODY_LENGTH_MM = 1800
_DOWNSAMPLED_SPACING_MM = (2.0, 2.0, 5.0)


def zoom_grid(grid: Grid, index: int) -> Grid:
    """Scale `grid` by up to 3%, except for index 0, since equal sizes would reuse kernel plans."""
    zoom = 1 + 0.03 * np.sin(2.4 * index)
    return Grid(grid.shape, grid.affine @ np.diag([zoom, zoom, zoom, 1]))


def _add_noise(array: np.ndarray, standard_deviation: float, seed: int) -> np.ndarray:
    noise = np.random.default_rng(seed).standard_normal(array.shape[::-1], np.float32).T
    return array + noise * np.float32(standard_deviation)


@dataclass
class BenchmarkInputs:
    """Writes each input into `directory` on first use."""

    scan: Volume
    head: Volume | None
    directory: Path
    device: torch.device

    @cached_property
    def labels(self) -> np.ndarray:
        return segment_scan(Bundle(ABDOMEN, device=self.device), self.scan)

    def write_cohort(self, count: int, scan: Volume | None = None) -> Path:
        """Write `count` zoomed copies of `scan`, by default the CT; later ones are hard links."""
        scan = scan or self.scan
        directory = self.directory / f"{count} of {'CT' if scan is self.scan else scan.grid.shape}"
        if not directory.exists():
            directory.mkdir()
            paths = [directory / f"{index:04}.nii.gz" for index in range(count)]
            for index, path in enumerate(paths):
                if index < _DISTINCT_SCAN_COUNT:
                    write_array(scan.array, zoom_grid(scan.grid, index), path)
                else:
                    path.hardlink_to(paths[index % _DISTINCT_SCAN_COUNT])
        return directory

    def write_dicom(self, count: int) -> Path:
        for index in range(count):
            grid = zoom_grid(self.scan.grid, index)
            write_series(self.scan.array, grid, self.directory / "dicom" / f"{index:04}")
        return self.directory / "dicom"

    @cached_property
    def thin_slice_scan(self) -> Path:
        return self._write_resliced_scan("thin", 1)

    @cached_property
    def whole_body_scan(self) -> Path:
        """The CT, extended to `_BODY_LENGTH_MM` by repeating its first and last slice."""
        ras = reorient_to_ras(self.scan.grid)
        return self._write_resliced_scan("body", _BODY_LENGTH_MM / (ras.shape[2] * ras.spacing[2]))

    def _write_resliced_scan(self, name: str, stretch: float) -> Path:
        """Noise is added, since a smooth scan decompresses faster than a real one."""
        ras = reorient_to_ras(self.scan.grid)
        path = self.directory / f"{name}.nii.gz"
        voxel_transform = np.diag([1, 1, stretch / SCALE_FACTOR, 1])
        voxel_transform[2, 3] = (1 - stretch) * ras.shape[2] / 2
        grid = Grid((*ras.shape[:2], SCALE_FACTOR * ras.shape[2]), ras.affine @ voxel_transform)
        voxels = resample_volume(torch.from_numpy(self.scan.array), self.scan.grid, grid).numpy()
        write_array(_add_noise(voxels, _NOISE_HU, 0).astype(self.scan.array.dtype), grid, path)
        return path

    @cached_property
    def _downsampled(self) -> tuple[Volume, Volume]:
        """The downsampled organ region with simulated contrast enhancement, and its labels."""
        grid = rescale_grid(reorient_to_ras(self.scan.grid), _DOWNSAMPLED_SPACING_MM)
        labels = resample_volume(torch.from_numpy(self.labels), self.scan.grid, grid, nearest=True)
        image = resample_volume(torch.from_numpy(self.scan.array), self.scan.grid, grid)
        box = find_padded_box(labels, (40, 40, 4))
        enhanced = (image + _ENHANCEMENT_HU * (labels > 0)).short()
        scan = replace(self.scan, array=enhanced.numpy(), grid=grid)
        return scan.crop(box), replace(scan, array=labels.numpy()).crop(box)

    def _generate_abdomen(self, seed: int) -> Scan:
        scan, labels = self._downsampled
        return _add_noise(scan.array, 5, seed).astype(np.int16), labels.array, scan.grid.affine

    @cached_property
    def labelled_ct(self) -> Path:
        lists = {
            "training": map(self._generate_abdomen, (0, 1)),
            "validation": map(self._generate_abdomen, [2]),
        }
        return write_dataset(self.directory / "labelled CT", lists)

    def write_training_data(self, bundle: Path) -> Path | None:
        """Write a dataset for the shipped `bundle`; None for an MRI bundle without `head`."""
        if bundle in (COARSE, ABDOMEN):
            return self.labelled_ct
        return self.write_labelled_crops(CROP_COUNT) if self.head else None

    def write_studies(self, count: int) -> Path:
        """Write `count` studies, each with both phases and their labels."""
        scan, labels = self._downsampled
        for seed in range(count):
            if not (study := self.directory / f"{count} studies" / str(seed)).exists():
                study.mkdir(parents=True)
                simulated = simulate_noncontrast(scan, labels, seed)
                nib.save(simulated.image, study / "noncontrast.nii.gz")
                nib.save(simulated.labels, study / "noncontrast_labels.nii.gz")
                write_array(self._generate_abdomen(seed)[0], scan.grid, study / "contrast.nii.gz")
                write_array(labels.array, scan.grid, study / "contrast_labels.nii.gz")
        return study.parent

    @cached_property
    def crop(self) -> tuple[Volume, np.ndarray]:
        """The head's left hippocampus, and its labels."""
        model = Bundle(HIPPOCAMPUS, device=self.device)
        path = self.directory / "crop.nii"
        padded_crop = model.get("to_working_grid")({"scan": self.head})["image"][0]
        prediction = model.get("inferer").predict_crop(padded_crop, model.get("network"))
        array = prediction.to_network_frame(padded_crop).cpu().numpy()
        write_array(array, make_ras_grid(array.shape, model.get("spacing")), path)
        crop = read_volume(path)
        return crop, segment_crops(model, crop)

    def write_labelled_crops(self, count: int, noise: float = 0.02) -> Path:
        """Write `count` training and 2 validation crops; `noise` is a fraction of the maximum."""
        crop, labels = self.crop

        def generate_scans(seeds: range) -> Iterator[Scan]:
            for seed in seeds:
                image = _add_noise(crop.array, noise * crop.array.max(), seed)
                yield image, labels, crop.grid.affine

        lists = {
            "training": generate_scans(range(count)),
            "validation": generate_scans(range(count, count + 2)),
        }
        return write_dataset(self.directory / f"{count} crops with {noise}", lists)

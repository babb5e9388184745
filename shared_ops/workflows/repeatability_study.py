"""The repeatability of the MRI measurements, and their response to a known volume change.

python -m shared_ops.workflows.repeatability_study HEAD...
"""

import sys
from dataclasses import replace

import numpy as np
from scipy import ndimage

from shared_ops.bundling import Bundle
from shared_ops.bundling.shipped import HIPPOCAMPUS
from shared_ops.images.geometry import Grid
from shared_ops.inferers.scans import segment_scan
from shared_ops.io.reader import read_volume
from shared_ops.io.volume import Volume
from shared_ops.phantom.rescans import simulate_rescan

_RESCAN_COUNT = 6
_ATROPHY_VOLUME_FRACTION = 0.95
_ZOOMS = (0.9, 0.95, 1.05, 1.1)


def _split_sides(labels: np.ndarray) -> list[np.ndarray]:
    return [np.isin(labels, ids) for ids in ((1, 2), (3, 4))]


def _measure_volumes(scan: Volume, model: Bundle) -> np.ndarray:
    return np.count_nonzero(_split_sides(segment_scan(model, scan)), (1, 2, 3)) * scan.grid.voxel_ml


def simulate_atrophy(scan: Volume, labels: np.ndarray, volume_fraction: float) -> Volume:
    """Shrink each hippocampus and a 2 mm margin to `volume_fraction`; the warp is 0 from 8 mm."""
    image = scan.array.astype(np.float32)
    for side in _split_sides(labels):
        (box,) = ndimage.find_objects(ndimage.maximum_filter(side, 25).astype(np.uint8))
        distance = ndimage.distance_transform_edt(~side[box], scan.grid.spacing)
        offsets = np.indices(distance.shape).T - np.argwhere(side[box]).mean(0)
        displacement_factor = (volume_fraction ** (-1 / 3) - 1) * np.interp(
            distance, (2, 8), (1, 0)
        )
        coordinates = np.indices(distance.shape) + displacement_factor * offsets.T
        image[box] = ndimage.map_coordinates(image[box], coordinates, mode="nearest")
    return replace(scan, array=image)


def _measure_intracranial_volume(scan: Volume, model: Bundle, zoom: float = 1) -> float:
    grid = Grid(scan.grid.shape, scan.grid.affine @ np.diag([zoom, zoom, zoom, 1]))
    measurement = model.get("to_working_grid")({"scan": replace(scan, grid=grid)})["intracranial"]
    return measurement.get("intracranial_ml", np.nan) / zoom**3


def main(*head_paths: str) -> None:
    model = Bundle(HIPPOCAMPUS)
    for scan in map(read_volume, head_paths):
        baseline_ml = _measure_volumes(scan, model)
        rescans = (simulate_rescan(scan, seed) for seed in range(_RESCAN_COUNT))
        rescan_ml = np.array([_measure_volumes(rescan, model) for rescan in rescans])
        variation = 100 * rescan_ml.std(0, ddof=1) / rescan_ml.mean(0)
        difference = 100 * abs(rescan_ml / baseline_ml - 1).max(0)
        atrophied = simulate_atrophy(scan, segment_scan(model, scan), _ATROPHY_VOLUME_FRACTION)
        volume_loss = 100 * (1 - _measure_volumes(atrophied, model) / baseline_ml)
        intracranial_ml = _measure_intracranial_volume(scan, model)
        zoomed_ml = np.array([_measure_intracranial_volume(scan, model, zoom) for zoom in _ZOOMS])
        zoom_error = 100 * (zoomed_ml / intracranial_ml - 1)
        print(f"{scan.path.name}: left and right {baseline_ml.round(2)} ml")
        print(f"  rescans: CV {variation.round(1)}%")
        print(f"  largest difference to the scan: {difference.round(1)}%")
        print(f"  volume loss of 5%: measured as {volume_loss.round(1)}%")
        print(f"  intracranial {intracranial_ml} ml; error after scaling {zoom_error.round(1)}%")


if __name__ == "__main__":
    main(*sys.argv[1:])

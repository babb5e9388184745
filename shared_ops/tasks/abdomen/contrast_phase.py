"""Measure the aorta's attenuation, which determines a CT's contrast phase."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from nibabel.affines import apply_affine
from torch import nn

from shared_ops.inferers.coarse import CoarseInferer
from shared_ops.inferers.scans import add_prediction
from shared_ops.inputs.series_selection import PhaseMeasurement
from shared_ops.io.cache_keys import get_cache_path
from shared_ops.io.checks import read_scan
from shared_ops.io.layout import CACHE_DIRECTORY, atomic_directory
from shared_ops.io.reader import Source
from shared_ops.tasks.abdomen.locator import NoAbdomenError
from shared_ops.transforms.scan import ToWorkingGridd
from shared_ops.utils.errors import UsageError, find_memory_error
from shared_ops.utils.files import compute_file_hash
from shared_ops.utils.image_errors import ImageError

# The vessel wall and the surrounding tissue have a lower probability.
_LUMEN_PROBABILITY = 0.9
_MIN_LUMEN_ML = 1


class AortaAttenuationEstimator:
    """The `PhaseEstimator` that segments the aorta with the coarse network.

    Results are cached under `output_dir`, so that a resumed run does not read every series again.

    Args:
        network: the coarse network, or a `Cascade`.
        weights: the file that `network` was loaded from; its hash is part of the cache key.
    """

    def __init__(
        self,
        inferer: CoarseInferer,
        network: nn.Module,
        weights: str | Path,
        labels: Sequence[str],
        device: str | torch.device,
        output_dir: str | Path,
        orientation: str | None = None,
    ) -> None:
        self.inferer = inferer
        self.network = network
        self.to_working_grid = ToWorkingGridd(inferer.window, inferer.spacing, device)
        self.labels = labels
        self.has_aorta_label = "aorta" in labels
        self.orientation = orientation
        self.cache_directory = Path(str(output_dir), CACHE_DIRECTORY)
        self.cache_key = [[compute_file_hash(weights), orientation], PhaseMeasurement._fields]

    def measure_scan(self, source: Source) -> PhaseMeasurement:
        """Raise ImageError if `source` is rejected, and UsageError without the label `aorta`."""
        if not self.has_aorta_label:
            raise UsageError("the phase is measured in the aorta, but the bundle has no such label")
        path = get_cache_path(self.cache_directory, [source], self.cache_key, ".json")
        if not path.exists():
            try:
                measurement = self._run_network(source)
            except (RuntimeError, MemoryError) as error:
                if memory_error := find_memory_error(error):
                    raise ImageError(source, str(memory_error)) from None
                raise
            with atomic_directory(self.cache_directory, self.cache_directory) as staging_directory:
                (staging_directory / path.name).write_text(json.dumps(measurement))
        return PhaseMeasurement(*json.loads(path.read_text()))

    def _run_network(self, source: Source) -> PhaseMeasurement:
        scan = read_scan(source, "CT", self.orientation)
        item = self.to_working_grid({"scan": scan, "labels": self.labels})
        try:
            maps = add_prediction(item, self.inferer, self.network, situs_inversus=True)["maps"]
        except ImageError as error:
            if isinstance(error.__cause__, NoAbdomenError):
                return PhaseMeasurement(np.nan, 0)
            raise
        organ_ml = sum(float((organ > 0.5).sum() * grid.voxel_ml) for grid, organ in maps.values())
        grid, aorta = maps.get(self.labels.index("aorta") + 1, (scan.grid, torch.zeros(1, 1, 1)))
        lumen = (aorta > _LUMEN_PROBABILITY).nonzero().cpu().numpy()
        if len(lumen) * grid.voxel_ml < _MIN_LUMEN_ML:
            return PhaseMeasurement(np.nan, organ_ml)
        indices = apply_affine(np.linalg.inv(scan.grid.affine) @ grid.affine, lumen).round()
        indices = indices.clip(0, np.subtract(scan.grid.shape, 1)).astype(int)
        return PhaseMeasurement(float(np.nanmedian(scan.array[tuple(indices.T)])), organ_ml)

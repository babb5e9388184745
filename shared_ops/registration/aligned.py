"""A registered study with a teacher's labels, stored for training and evaluation."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from shared_ops.images.geometry import Grid
from shared_ops.registration.deeds import Registration
from shared_ops.registration.deformation import Deformation


@dataclass(frozen=True, eq=False)
class AlignedStudy:
    """A study whose `deformation` maps the non-contrast scan to the contrast scan.

    `labels` lie on `grid`, a crop of the contrast scan. `confidence` lies on `region`, the
    registered part of the non-contrast scan. `Registration` describes the other fields.
    """

    deformation: Deformation
    labels: np.ndarray
    grid: Grid
    confidence: np.ndarray
    region: Grid
    similarity: dict[str, float]
    folded: float

    @staticmethod
    def from_registration(
        registration: Registration, labels: np.ndarray, grid: Grid
    ) -> "AlignedStudy":
        deformation = registration.deformation.to("cpu")
        confidence = registration.confidence.cpu().numpy()
        return AlignedStudy(
            deformation,
            labels,
            grid,
            confidence,
            registration.region,
            registration.similarity,
            registration.folded,
        )

    def warp_labels(
        self, target: Grid, device: str | torch.device = "cpu"
    ) -> tuple[Tensor, Tensor]:
        """Return the labels on `target`, a grid of the non-contrast scan, and the overlap mask."""
        labels = torch.from_numpy(self.labels).to(device)
        warped, inside = self.deformation.to(device).warp_volume(
            labels, self.grid, target, nearest=True
        )
        return warped * inside, inside

    def save(self, path: Path) -> None:
        """Write the study atomically to the .npz file `path`."""
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(".partial.npz")
        np.savez_compressed(
            temporary_path,
            affine=self.deformation.affine,
            field=self.deformation.field.numpy(),
            labels=self.labels,
            trust=self.confidence,
            grids=[grid.affine for grid in (self.deformation.grid, self.grid, self.region)],
            stages=list(self.similarity),
            similarity=list(self.similarity.values()),
            folded=self.folded,
        )
        temporary_path.replace(path)

    @staticmethod
    def load(path: str | Path) -> "AlignedStudy":
        with np.load(path) as file:
            field, labels, confidence, grids = (
                file[key] for key in ("field", "labels", "trust", "grids")
            )
            return AlignedStudy(
                Deformation(
                    file["affine"], torch.from_numpy(field), Grid(field.shape[1:], grids[0])
                ),
                labels,
                Grid(labels.shape, grids[1]),
                confidence,
                Grid(confidence.shape, grids[2]),
                dict(zip(file["stages"].tolist(), file["similarity"].tolist(), strict=True)),
                float(file["folded"]),
            )

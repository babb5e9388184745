"""The cascade: coarse labels, one refinement per organ, and fusion."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from shared_ops.images.filters import scale_window
from shared_ops.images.geometry import make_ras_grid, make_working_grid
from shared_ops.images.resample import resample_volume
from shared_ops.inferers.coarse import MIN_CERTAINTY, CoarseInferer
from shared_ops.inferers.prediction import OrganMap, Prediction, Predictor, ScanInferer
from shared_ops.inferers.refinement import Refinement
from shared_ops.metrics.quality import compute_soft_dice


def fuse_organ_maps(organs: Iterable[tuple[int, OrganMap]], output: Tensor) -> None:
    """Write label ids and certainty to `output` (2, X, Y, Z).

    A voxel gets the id of the organ with the highest probability, if that is over 0.5.
    """
    labels, certainty = output
    labels.zero_()
    certainty.fill_(1)
    max_probability = torch.zeros_like(certainty)
    for label, organ in organs:
        box = organ.box
        is_highest = organ.values > max_probability[box]
        labels[box].masked_fill_(is_highest & (organ.values > 0.5), label)
        higher = torch.maximum(organ.values, max_probability[box])
        lower = torch.minimum(organ.values, max_probability[box])
        # The margin to the second class: another organ over 0.5, or else the background.
        margin = torch.where(lower > 0.5, higher - lower, (2 * higher - 1).abs_())
        margin = torch.where(is_highest, margin, torch.minimum(margin, certainty[box]))
        certainty[box] = margin.clamp_(min=MIN_CERTAINTY)
        max_probability[box] = higher


class CascadeInferer(ScanInferer):
    """Segments with a `Cascade` network, which selects its stage by the input's channel count.

    `Prediction.values` is as for `CoarseInferer`.

    Args:
        labels: the structures to refine: the coarse network's labels, or a prefix of them.
        window, spacing: the intensity range and voxel size (mm) of the input and the refiner.
        coarse_inferer: runs the first stage, with its own window and spacing.
        refinement: `RegionRefinement` or `PatchVoting`.
        min_organ_ml: a smaller coarse mask is discarded as noise.
    """

    def __init__(
        self,
        labels: Sequence[str],
        window: Sequence[float],
        spacing: Sequence[float],
        coarse_inferer: CoarseInferer,
        refinement: Refinement,
        min_organ_ml: float,
    ) -> None:
        self.labels = labels
        self.window = window
        self.spacing = spacing
        self.coarse_inferer = coarse_inferer
        self.refinement = refinement
        self.min_organ_ml = min_organ_ml

    def predict(self, image: Tensor, predictor: Predictor) -> Prediction:
        scaled = scale_window(image[0], self.window)
        priors = dict(self.compute_priors(image[0], predictor))
        maps = {
            label: self.refine_organ(label, scaled, prior, predictor)
            for label, prior in priors.items()
        }
        values = image.new_empty(2, *scaled.shape)
        fuse_organ_maps(maps.items(), values)
        quality = {}
        for label, organ in maps.items():
            mask = values[0][organ.box] == label
            quality[label] = compute_soft_dice(mask, priors[label].extract_box(organ.box))
        return Prediction(values, maps, quality)

    def refine_organ(
        self, label: int, scaled: Tensor, prior: OrganMap, predictor: Predictor
    ) -> OrganMap:
        """Refine `prior`. The refiner is organ-agnostic; `label` is for subclasses."""
        return self.refinement(scaled, prior, predictor)

    def compute_priors(self, image: Tensor, predictor: Predictor) -> Iterator[tuple[int, OrganMap]]:
        """Yield each detected label id and its coarse probability on the grid of `image`."""
        fine_grid = make_ras_grid(image.shape, self.spacing)
        coarse_grid = make_working_grid(fine_grid, self.coarse_inferer.spacing)
        coarse_image = resample_volume(image, fine_grid, coarse_grid)
        result = self.coarse_inferer.predict_classes(coarse_image, predictor)
        for label, mask, organ in result.iterate_organs():
            if label <= len(self.labels) and mask.sum() * coarse_grid.voxel_ml >= self.min_organ_ml:
                organ_grid = coarse_grid.crop(organ.box)
                box = fine_grid.compute_bounding_box(organ_grid.corners)
                prior = resample_volume(organ.values, organ_grid, fine_grid.crop(box))
                yield label, OrganMap(box, prior)

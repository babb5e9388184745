"""The second stage of the cascade: two methods that refine one organ from its prior."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from shared_ops.images.geometry import Box
from shared_ops.images.regions import (
    expand_box,
    find_bounding_box,
    find_touched_faces,
    to_relative_box,
)
from shared_ops.inferers.components import keep_overlapping_components
from shared_ops.inferers.prediction import OrganMap, Predictor


class Refinement(Protocol):
    def __call__(self, image: Tensor, prior: OrganMap, predictor: Predictor) -> OrganMap:
        """Refine `prior` on `image` (X, Y, Z), which is scaled to 0..1."""


def _compute_logits(predictor: Predictor, image: Tensor, prior: Tensor) -> Tensor:
    return predictor(torch.stack([image, prior])[None])[0, 0].float()


class RegionRefinement:
    """Runs the refiner on the organ's box, and again on a larger box if the mask touches a face.

    Args:
        margin_mm: added around the prior, and again on each face that the mask touches.
        max_growth: the maximum number of expansions.
    """

    def __init__(self, spacing: Sequence[float], margin_mm: float, max_growth: int) -> None:
        self.margins = [max(1, round(margin_mm / mm)) for mm in spacing]
        self.max_growth = max_growth

    def __call__(self, image: Tensor, prior: OrganMap, predictor: Predictor) -> OrganMap:
        box = expand_box(prior.box, self.margins, image.shape)
        for _ in range(self.max_growth + 1):
            prior_values = prior.extract_box(box)
            refined = _compute_logits(predictor, image[box], prior_values).sigmoid_()
            result = OrganMap(box, keep_overlapping_components(refined, prior_values))
            box = self._grow_box(result, image.shape)
            if box == result.box:
                break
        return result

    def _grow_box(self, result: OrganMap, shape: Sequence[int]) -> Box:
        mask_box = find_bounding_box(result.values > 0.5)
        if mask_box is None:
            return result.box
        faces = find_touched_faces(mask_box, result.values.shape)
        expanded_box = expand_box(result.box, self.margins, shape)
        return tuple(
            slice((expanded if low else current).start, (expanded if high else current).stop)
            for current, expanded, (low, high) in zip(result.box, expanded_box, faces, strict=True)
        )


class PatchVoting:
    """The paper's method: a majority vote of `patches` centred on random voxels of the prior.

    The result is the fraction of positive votes among the patches that cover a voxel. A sum of
    votes would favour small organs, whose patches all overlap.
    """

    def __init__(self, patch_size: Sequence[int], patches: int, seed: int) -> None:
        self.patch_size = patch_size
        self.patch_count = patches
        self.seed = seed

    def __call__(self, image: Tensor, prior: OrganMap, predictor: Predictor) -> OrganMap:
        mask = OrganMap(prior.box, (prior.values > 0.5).float())
        voxels = mask.values.nonzero().cpu().numpy() + [side.start for side in prior.box]
        if not len(voxels):
            return mask
        centres = np.random.default_rng(self.seed).choice(voxels, self.patch_count)
        region = expand_box(prior.box, [size // 2 + 1 for size in self.patch_size], image.shape)
        scan = OrganMap(tuple(slice(0, size) for size in image.shape), image)
        votes = torch.zeros_like(image[region])
        patch_counts = torch.zeros_like(image[region])
        for starts in centres - np.floor_divide(self.patch_size, 2):
            patch = tuple(map(slice, starts.tolist(), (starts + self.patch_size).tolist()))
            clipped = expand_box(patch, (0, 0, 0), image.shape)
            logits = _compute_logits(predictor, scan.extract_box(patch), mask.extract_box(patch))
            votes[to_relative_box(clipped, region)] += logits[to_relative_box(clipped, patch)] > 0
            patch_counts[to_relative_box(clipped, region)] += 1
        return OrganMap(region, votes / patch_counts.clamp_(min=1))

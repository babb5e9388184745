"""Remove spurious connected components from labels and probabilities."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from shared_ops.images.regions import find_label_boxes


def keep_largest_components(labels: Tensor, max_gap: Sequence[int]) -> Tensor:
    """Keep each label's largest component; voxels at most `max_gap` apart count as connected."""
    cleaned = labels.to("cpu", copy=True)
    for label, box in find_label_boxes(cleaned).items():
        region = cleaned.numpy()[box]
        mask = region == label
        components, count = ndimage.label(ndimage.maximum_filter(mask, np.add(max_gap, 1)))
        if count > 1:
            region[mask & (components != np.bincount(components[mask]).argmax())] = 0
    return cleaned.to(labels.device)


def keep_overlapping_components(probability: Tensor, reference: Tensor) -> Tensor:
    """Zero the components of `probability > 0.5` that do not overlap `reference > 0.5`.

    Components are labelled at half resolution, which is an eighth of the CPU work.
    """
    pooled = F.max_pool3d(torch.stack([probability, reference]), 2, ceil_mode=True)
    pooled_mask, reference_mask = (pooled > 0.5).cpu().numpy()
    components, count = ndimage.label(pooled_mask)
    is_spurious = np.ones(count + 1, bool)
    is_spurious[components[reference_mask]] = False
    is_spurious[0] = False
    if not is_spurious.any():
        return probability
    mask = torch.from_numpy(is_spurious[components]).to(probability.device)
    for dim, size in enumerate(probability.shape):
        mask = mask.repeat_interleave(2, dim).narrow(dim, 0, size)
    return probability.masked_fill(mask, 0)

"""Remap label ids, and convert class probabilities to label maps."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

# Marks voxels whose structure is unknown; the loss excludes them.
IGNORED_ID = 255


def remap_labels(labels: np.ndarray, new_ids: Mapping[int, int]) -> np.ndarray:
    """Return uint8 `labels` with the ids mapped by `new_ids`; any other id becomes 0."""
    table = np.zeros(256, np.uint8)
    table[list(new_ids)] = list(new_ids.values())
    # Arrays from files are column-major, and fancy indexing iterates in row-major order.
    return table[labels.T].T


def probabilities_to_labels(probabilities: Tensor) -> Tensor:
    """Return uint8 ids for `probabilities` (X, Y, Z, C) of ids 1 to C; 0 if their sum is <= 0.5."""
    return (probabilities.argmax(3) + 1).to(torch.uint8) * (probabilities.sum(3) > 0.5)

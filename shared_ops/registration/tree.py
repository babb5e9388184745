"""Regularise the cells' shifts by exact belief propagation on a minimum spanning tree."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import breadth_first_order, minimum_spanning_tree
from torch import Tensor

from shared_ops.images.resample import to_device_tensor
from shared_ops.registration.descriptors import compute_block_mean
from shared_ops.registration.search import find_best_shifts


@dataclass(frozen=True)
class Forest:
    """Cells in breadth-first `order`; `parents` and `depth_levels` index into that order."""

    order: Tensor
    parents: Tensor
    depth_levels: list[slice]


def build_spanning_forest(images: Tensor, cell_size: int) -> Forest:
    """Build a minimum spanning tree for each of `images` (B, X, Y, Z), rooted at its centre.

    Edges join neighbouring cells of similar intensity, so each organ moves coherently. The trees
    are hundreds of levels deep; a forest processes each level of all trees in one operation.
    """
    shape = [size // cell_size for size in images.shape[1:]]
    nodes = np.arange(images.numel() // cell_size**3).reshape(-1, *shape)
    # A virtual root joins the trees, so that one breadth-first search covers all.
    roots = nodes[:, shape[0] // 2, shape[1] // 2, shape[2] // 2]
    virtual_root = nodes.size
    starts = [roots]
    ends = [np.full_like(roots, virtual_root)]
    differences = [np.zeros(len(roots))]
    for dim in (1, 2, 3):
        length = images.shape[dim] - cell_size
        difference = images.narrow(dim, cell_size, length) - images.narrow(dim, 0, length)
        differences.append(compute_block_mean(difference.abs_(), cell_size).flatten().cpu().numpy())
        starts.append(np.delete(nodes, -1, dim).ravel())
        ends.append(np.delete(nodes, 0, dim).ravel())
    # SciPy takes 0 for a missing edge. Ties, as in air, would give long chains; noise breaks them.
    lengths = np.concatenate(differences)
    lengths += np.random.default_rng(0).uniform(1e-4, 1e-3, len(lengths))
    graph = coo_array(
        (lengths, (np.concatenate(starts), np.concatenate(ends))), (virtual_root + 1,) * 2
    )
    order, parent_of = breadth_first_order(
        minimum_spanning_tree(graph), virtual_root, directed=False
    )
    parents = np.argsort(order)[parent_of[order[1:]]] - 1
    bounds = [0]
    while bounds[-1] < virtual_root:
        bounds.append(int(np.searchsorted(parents, bounds[-1])))
    return Forest(
        to_device_tensor(order[1:], images.device, torch.int64),
        to_device_tensor(parents, images.device, torch.int64),
        [slice(start, stop) for start, stop in pairwise(bounds)],
    )


def regularise_shifts(costs: Tensor, forest: Forest, stiffness: float) -> Tensor:
    """Return the shifts (N, 3) that minimise `costs` (N, n, n, n) plus a penalty per edge.

    The penalty is `stiffness` times the squared difference of the two cells' shifts, in steps.
    """
    roots, *descendants = forest.depth_levels
    beliefs = costs[forest.order]
    shift_count = costs.shape[1]
    steps = torch.arange(shift_count, device=costs.device) - shift_count // 2
    penalties = stiffness * (steps[:, None, None] - steps[:, None]).square()
    for cells in reversed(descendants):
        message = beliefs[cells]
        for _ in range(3):
            # Each iteration minimises over one axis and moves it to the end.
            message = (message.flatten(2)[:, :, None] + penalties).amin(1)
            message = message.mT.reshape(-1, shift_count, shift_count, shift_count)
        beliefs.index_add_(0, forest.parents[cells], message - message.amin((1, 2, 3), True))

    shifts = costs.new_empty(len(costs), 3)
    shifts[roots] = find_best_shifts(beliefs[roots])
    for cells in descendants:
        offsets = steps - shifts[forest.parents[cells], :, None]
        x, y, z = offsets.square_().mul_(stiffness).unbind(1)
        penalty = x[:, :, None, None] + y[:, None, :, None] + z[:, None, None]
        shifts[cells] = find_best_shifts(penalty.add_(beliefs[cells]))
    return torch.empty_like(shifts).index_copy_(0, forest.order, shifts)

"""Dense displacement search: the cost of every candidate shift of every cell."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

_TILE_SLICES = 16
_TIE_BREAK = 1e-4


def compute_displacement_costs(
    fixed: Tensor, moving: Tensor, weight: Tensor, cell_size: int, radius: int
) -> Tensor:
    """Return the weighted mean squared difference of descriptors, up to a constant per cell.

    `fixed` and `moving` are (C, X, Y, Z). The result is (cells along X, Y, Z, n, n, n) for shifts
    of `moving` from -`radius` to `radius`. Beyond `moving`, edge values are repeated.

    With |f - m|² = |f|² - 2 f·m + |m|², all shifts along z are the diagonals of a matrix product of
    slices, which is many times faster than computing differences.
    """
    shift_count = 2 * radius + 1
    nx, ny, nz = (size // cell_size for size in weight.shape)
    extra_padding = -2 * radius % cell_size
    left = torch.cat([-2 * fixed, torch.ones_like(fixed[:1])]) * (weight / cell_size**3)
    right = torch.cat([moving, moving.square().sum(0, keepdim=True)])
    column_length = cell_size * len(left)
    left = _to_slice_major(F.pad(left, [0, 0, 0, 2 * radius + extra_padding]))
    right = _to_slice_major(
        F.pad(right, [*[radius] * 3, radius + extra_padding, radius, radius], "replicate")
    )
    # Each row ends in cells that hold only padding; those of the last row are omitted.
    padded_ny = right.shape[2] // cell_size
    cell_count = (nx - 1) * padded_ny + ny
    cell_length = cell_size * column_length
    rows = _unfold_cells(_unfold_columns(left, cell_size), 0, cell_count, cell_length).contiguous()

    costs = rows.new_zeros(shift_count, shift_count, nx * padded_ny, nz, shift_count)
    tile_size = max(_TILE_SLICES // cell_size, 1) * cell_size
    for dx in range(shift_count):
        shifted = _unfold_columns(right[:, dx : dx + nx * cell_size], cell_size)
        for dy in range(shift_count):
            candidates = _unfold_cells(shifted, dy * column_length, cell_count, cell_length)
            for z in range(0, nz * cell_size, tile_size):
                stop = z + tile_size
                products = rows[:, z:stop] @ candidates[:, z : stop + 2 * radius].mT
                diagonals = _extract_diagonals(products, shift_count).unflatten(1, (-1, cell_size))
                output = costs[dx, dy, :cell_count, z // cell_size : stop // cell_size]
                torch.sum(diagonals, 2, out=output)
    by_cell = costs.view(shift_count, shift_count, nx, -1, nz, shift_count)[:, :, :, :ny]
    # Where all shifts have equal cost, as in air, prefer the zero shift.
    squares = _TIE_BREAK * torch.arange(-radius, radius + 1, device=costs.device).square()
    penalty = squares[:, None, None] + squares[:, None] + squares
    return by_cell.permute(2, 3, 4, 0, 1, 5).contiguous().add_(penalty)


def _to_slice_major(volume: Tensor) -> Tensor:
    return volume.permute(3, 1, 2, 0).contiguous()


def _unfold_columns(slices: Tensor, cell_size: int) -> Tensor:
    """Flatten each slice so that a cell's values are contiguous at any shift along y."""
    return slices.unflatten(1, (-1, cell_size)).transpose(2, 3).flatten(1)


def _unfold_cells(slices: Tensor, start: int, count: int, length: int) -> Tensor:
    return slices[:, start : start + count * length].unflatten(1, (count, length)).transpose(0, 1)


def _extract_diagonals(products: Tensor, count: int) -> Tensor:
    batch, rows, columns = products.shape
    return products.as_strided((batch, rows, count), (rows * columns, columns + 1, 1))


def find_best_shifts(costs: Tensor) -> Tensor:
    """Return the minimum-cost shifts (N, 3) for `costs` (N, n, n, n), in fractional steps."""
    integer_shifts, neighbours = _get_candidate_shifts(costs.shape[1], costs.device)
    flat = costs.flatten(1)
    min_costs, index = flat.min(1)
    previous_costs, next_costs = (flat.gather(1, neighbours[index]) - min_costs[:, None]).chunk(
        2, 1
    )
    return integer_shifts[index].addcdiv_(
        previous_costs - next_costs, (previous_costs + next_costs).add_(1e-9), value=0.5
    )


@cache
def _get_candidate_shifts(shift_count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return each candidate's shift and its six neighbours' indices (its index at an edge)."""
    index = torch.arange(shift_count**3)[:, None]
    strides = torch.tensor([shift_count**2, shift_count, 1])
    coordinates = index // strides % shift_count
    offsets = strides * ((coordinates > 0) & (coordinates < shift_count - 1))
    neighbours = torch.cat([index - offsets, index + offsets], 1)
    return (coordinates - shift_count // 2).float().to(device), neighbours.to(device)

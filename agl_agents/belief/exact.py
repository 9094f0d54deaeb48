"""The optimal route on a small grid, found by scoring every non-dominated route.

A route's value is the posterior mass that it enters, plus q times the mass that it only senses
(passes adjacent to while a move remains). The value is linear in those two sets of cells, so one
matrix product scores all routes.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from agl_env.core.grid import get_grid
from agl_env.utils.arrays import is_host_device

MAX_EXACT_GRID_SIZE, MAX_EXACT_MOVE_COUNT = 5, 12
# Among routes of equal value, prefer a first move towards the mass, which tests it sooner.
TIE_BREAK_WEIGHT = 1e-5


def is_tractable(size: int, move_count: int) -> bool:
    """Return whether the routes of `move_count` moves on a `size` grid can be enumerated."""
    return size <= MAX_EXACT_GRID_SIZE and move_count <= MAX_EXACT_MOVE_COUNT


@cache
def _enumerate_routes(size: int, cell: int, move_count: int) -> np.ndarray:
    """Return [routes, 2]: bit sets (entered, entered or sensed) of routes that first enter `cell`.

    A route is omitted if both of its sets are subsets of another route's.
    """
    if move_count == 1:
        return np.array([[1 << cell, 1 << cell]], np.int32)
    grid = get_grid(size)
    neighbours = grid.moves[cell, grid.legal[cell]].tolist()
    first_move = np.array([1 << cell, sum(1 << c for c in [cell, *neighbours])], np.int32)
    suffixes = np.concatenate([_enumerate_routes(size, c, move_count - 1) for c in neighbours])
    keys = np.unique((suffixes | first_move).view(np.int64))
    is_dominated = [np.count_nonzero(key & keys == key) > 1 for key in keys]
    return keys[~np.array(is_dominated)].view(np.int32).reshape(-1, 2)


@cache
def _get_route_matrix(size: int, cell: int, move_count: int, device: torch.device) -> Tensor:
    """Return [2 * cells, routes]: the sets of `_enumerate_routes` as indicator columns."""
    bits = _enumerate_routes(size, cell, move_count)[..., None] >> np.arange(size * size) & 1
    return torch.as_tensor(bits.reshape(len(bits), -1).T, dtype=torch.float32, device=device)


@cache
def _get_grid_tables(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the move table [cells, 4] and the tie-break kernel [cells, cells]."""
    grid = get_grid(size)
    proximity = torch.as_tensor(0.5**grid.distance, dtype=torch.float32, device=device)
    return torch.as_tensor(grid.moves, device=device), proximity


def find_best_actions(
    size: int, cell: Tensor, move_count: int, mass: Tensor, q: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the value [N] and the first action [N] of an optimal route.

    Args:
        size: The grid size K.
        cell: [N], the current cells.
        move_count: The remaining moves.
        mass: [N, cells], the posterior.
        q: [N], the probability of detecting an adjacent goal.
    """
    moves, proximity = _get_grid_tables(size, cell.device)
    weights = torch.cat([(1 - q[:, None]) * mass, q[:, None] * mass], 1)
    value = TIE_BREAK_WEIGHT * mass @ proximity  # [N, cells], by the first cell entered
    next_cell = moves[cell]

    def compute_best_value(weights: Tensor, first_cell: int) -> Tensor:
        return (weights @ _get_route_matrix(size, first_cell, move_count, cell.device)).amax(1)

    if is_host_device(cell.device):  # score only the episodes that are adjacent to each cell
        for first_cell in next_cell.unique().tolist():
            rows = (next_cell == first_cell).any(1).nonzero()[:, 0]
            value[rows, first_cell] += compute_best_value(weights[rows], first_cell)
    else:
        value += torch.stack([compute_best_value(weights, c) for c in range(size * size)], 1)
    return value.gather(1, next_cell).masked_fill(next_cell == cell[:, None], -1).max(1)

"""Beam search for a high-value route on a grid of any size. `exact` defines a route's value."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from agl_env.core.grid import ACTION_COUNT, get_grid

BEAM_WIDTH = 16
# The ranking heuristic: posterior mass, decayed by distance, guides the search towards far cells.
HEURISTIC_WEIGHT, HEURISTIC_DECAY = 0.01, 0.8
UNSEEN, SENSED, ENTERED = 2, 1, 0  # the status of a cell along a route


class BeamPlanner:
    """The search tables of one grid size on one device."""

    def __init__(self, size: int, device: torch.device) -> None:
        grid = get_grid(size)
        # Illegal moves lead to a sentinel cell, which is absorbing and has no mass.
        moves = np.where(grid.legal, grid.moves, grid.cells)
        moves = np.vstack([moves, [grid.cells] * ACTION_COUNT])
        self.moves = torch.as_tensor(moves, device=device)  # [cells + 1, 4]
        self.second_moves = self.moves[self.moves].flatten(1)  # [cells + 1, 16]
        decay = HEURISTIC_DECAY**grid.distance
        self.decay = torch.as_tensor(decay, dtype=torch.float32, device=device)

    def improve_plan(
        self, cell: Tensor, plan: Tensor, mass: Tensor, q: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Search for a route whose value is at least that of `plan`, which stays in the beam.

        Args:
            cell: [N], the current cells.
            plan: [N, moves], actions from `cell`. A plan that leaves the grid is discarded.
            mass: [N, cells], the posterior.
            q: [N], the probability of detecting an adjacent goal.

        Returns:
            The route's value [N], and its actions [N, moves].
        """
        count, length = plan.shape
        heuristic = pad(HEURISTIC_WEIGHT * mass @ self.decay, (0, 1))
        mass, q = pad(mass, (0, 1)), q[:, None]
        sentinel = mass.shape[1] - 1
        rows = torch.arange(count, device=cell.device)[:, None]
        cell, value, backpointers = cell[:, None], mass.new_zeros(count, 1), []
        status = torch.full((count, 1, sentinel + 1), UNSEEN, dtype=torch.uint8, device=cell.device)
        for depth in range(length):
            next_cell = self.moves[cell]  # [N, W, 4]
            next_status = status.gather(2, next_cell).flatten(1)
            next_cell = next_cell.flatten(1)
            uncounted = torch.where(next_status == SENSED, 1 - q, next_status == UNSEEN)
            gain = mass.gather(1, next_cell) * uncounted
            if depth < length - 1:
                adjacent = self.second_moves[cell]  # [N, W, 16]
                is_unseen = (status.gather(2, adjacent) == UNSEEN).flatten(1)
                sensed = mass.gather(1, adjacent.flatten(1)) * is_unseen
                gain += q * (sensed.view(count, -1, ACTION_COUNT) @ mass.new_ones(ACTION_COUNT))
            value = value.repeat_interleave(ACTION_COUNT, 1) + gain
            value = value.masked_fill(next_cell == sentinel, -torch.inf)

            planned = plan[:, depth, None]  # slot 0 of the beam follows `plan`
            rank = (value + heuristic.gather(1, next_cell)).scatter(1, planned, -torch.inf)
            best = rank.topk(min(BEAM_WIDTH, rank.shape[1]) - 1, sorted=False)[1]
            selected = torch.cat([planned, best], 1)
            cell, value = next_cell.gather(1, selected), value.gather(1, selected)
            parent = (rows * status.shape[1] + selected // ACTION_COUNT).flatten()
            status = status.flatten(0, 1).index_select(0, parent).view(count, -1, sentinel + 1)
            neighbours = self.moves[cell]
            status.scatter_(2, neighbours, status.gather(2, neighbours).clamp(max=SENSED))
            status.scatter_(2, cell[..., None], ENTERED)
            backpointers.append(selected)

        slot, actions = value.argmax(1, keepdim=True), []
        for selected in reversed(backpointers):
            candidate = selected.gather(1, slot)
            slot = candidate // ACTION_COUNT
            actions.append(candidate % ACTION_COUNT)
        return value.amax(1), torch.cat(actions[::-1], 1)


get_beam_planner = lru_cache(maxsize=4)(BeamPlanner)

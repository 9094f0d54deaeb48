"""Geometry tables of a K x K grid. A cell index is row * K + column, with row 0 at the top."""

from enum import IntEnum
from functools import lru_cache

import numpy as np

from agl_env.errors import AGLError, check_integer
from agl_env.utils.arrays import Array, Device, copy_to_device


class Action(IntEnum):
    """A move to an adjacent cell."""

    UP = 0
    RIGHT = 1
    DOWN = 2
    LEFT = 3


ACTION_COUNT = len(Action)
STOP_ACTION = ACTION_COUNT  # declares that the current cell is the goal; needs `stop_action=True`
ACTION_OFFSETS = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)])  # (row, column) of each Action
MAX_GRID_SIZE = 50  # the tables grow as K^4


class Grid:
    """Lookup tables for one grid size. Use `get_grid` for the shared instance.

    Attributes:
        size: K.
        cells: The cell count, K * K.
        stop_action: Whether `STOP_ACTION` is a fifth action, which is legal and keeps the cell.
        action_count: A, which is 4 or 5.
        diameter: The maximum distance between two cells.
        row: int64 [cells].
        column: int64 [cells].
        position: float32 [cells, 2], (row, column) / (K - 1).
        legal: bool [cells, A], whether each action stays on the grid.
        mask: `legal` as int8, the dtype that Gymnasium requires of action masks.
        moves: int64 [cells, A], the cell after each action; unchanged by an illegal action.
        distance: int64 [cells, cells], Manhattan distances.
        only: bool [cells, cells], the one-hot mask of each cell.
    """

    def __init__(self, size: int, stop_action: bool = False) -> None:
        offsets = np.pad(ACTION_OFFSETS, ((0, int(stop_action)), (0, 0)))
        cells = np.arange(size * size)
        coordinates = np.stack(np.divmod(cells, size), axis=1)
        destinations = coordinates[:, None] + offsets
        legal = ((destinations >= 0) & (destinations < size)).all(-1)

        self.size = size
        self.cells = size * size
        self.stop_action, self.action_count = stop_action, len(offsets)
        self.diameter = 2 * (size - 1)
        self.row: Array = coordinates[:, 0].copy()
        self.column: Array = coordinates[:, 1].copy()
        self.position: Array = (coordinates / (size - 1)).astype(np.float32)
        self.legal: Array = legal
        self.mask: Array = legal.astype(np.int8)
        self.moves: Array = np.where(legal, destinations @ (size, 1), cells[:, None])
        self.distance: Array = np.abs(coordinates[:, None] - coordinates).sum(-1)
        self.only: Array = np.eye(self.cells, dtype=bool)

    def get_approaching_actions(self, cell: Array, goal: Array) -> Array:
        """Return bool [..., A]: the moves from `cell` [...] towards `goal`, or STOP at it."""
        next_distance = self.distance[self.moves[cell], goal[..., None]]
        is_approaching = next_distance < self.distance[cell, goal][..., None]
        if self.stop_action:
            is_approaching[..., STOP_ACTION] = cell == goal
        return is_approaching

    def is_success(self, action: Array, distance: Array) -> Array:
        """Return whether `action` [...], which leads to `distance` from the goal, succeeds."""
        return (distance == 0) & (action == STOP_ACTION) if self.stop_action else distance == 0


def get_grid(size: int, stop_action: bool = False) -> Grid:
    """Return the shared tables of a `size` x `size` grid. Callers must not modify them.

    Raises:
        AGLError: `size` is not an integer in [2, 50], or `stop_action` is not a boolean.
    """
    if not isinstance(stop_action, bool | np.bool_):
        raise AGLError(f"stop_action must be True or False, got {stop_action!r}")
    return _build_grid(check_integer("grid", size, 2, MAX_GRID_SIZE), bool(stop_action))


@lru_cache(maxsize=8)
def get_device_grid(size: int, stop_action: bool, device: Device) -> Grid:
    """Return the shared tables of `get_grid` as torch tensors on `device`."""
    return copy_to_device(get_grid(size, stop_action), device)


_build_grid = lru_cache(maxsize=8)(Grid)

"""The position of every cell in a square window that is centred on the agent."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from agl_env.core.grid import get_grid


class OffsetWindow(NamedTuple):
    """Tables [agent's cell, cell].

    Attributes:
        position: The cell's row-major index in the window, with its offset clipped to the radius.
        is_inside: Whether the offset needed no clipping.
    """

    position: Tensor
    is_inside: Tensor


@lru_cache(maxsize=8)
def get_offset_window(grid_size: int, radius: int, device: torch.device) -> OffsetWindow:
    """Return the shared tables of a window of side 2 * `radius` + 1."""
    grid = get_grid(grid_size)
    offsets = np.stack([axis - axis[:, None] for axis in (grid.row, grid.column)])
    row, column = offsets.clip(-radius, radius) + radius
    tables = row * (2 * radius + 1) + column, (np.abs(offsets) <= radius).all(0)
    return OffsetWindow._make(torch.as_tensor(table, device=device) for table in tables)

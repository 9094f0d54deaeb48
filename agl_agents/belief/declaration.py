"""With the stop action: choose between searching on and declaring the best candidate."""

from torch import Tensor

from agl_env.core.grid import get_device_grid

# The search ends once the other reachable cells hold less than this share of the candidate's mass.
MIN_RELATIVE_GAIN = 0.01


def select_actions(
    size: int,
    cell: Tensor,
    move_count: int,
    posterior: Tensor,
    search: tuple[Tensor, Tensor] | None,
) -> Tensor:
    """Return actions [N]: the search's move, a move towards the candidate, or the declaration.

    The candidate is the most probable cell within reach, and declaring it is worth its posterior.
    A search move that keeps it within reach loses nothing. One that does not must be worth more.

    Args:
        size: The grid size K.
        cell: [N], the current cells.
        move_count: The remaining moves, at least 1.
        posterior: [N, cells], including visited cells.
        search: The value [N] and the first move [N] of the best route over unvisited cells; None
            if searching has no value.
    """
    grid = get_device_grid(size, True, cell.device)
    reachable = posterior.where(grid.distance[cell] <= move_count, -1)
    declaration_value, candidate = reachable.max(1)
    approach = grid.get_approaching_actions(cell, candidate).byte().argmax(1)
    if search is None:
        return approach
    search_value, move = search
    max_gain = reachable.clamp(min=0).sum(1) - declaration_value
    keeps_candidate = grid.distance[grid.moves[cell, move], candidate] < move_count
    is_worthwhile = max_gain > MIN_RELATIVE_GAIN * declaration_value
    return move.where(
        is_worthwhile & (keeps_candidate | (search_value > declaration_value)), approach
    )

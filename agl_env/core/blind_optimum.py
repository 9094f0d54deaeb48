"""Imagery-free reference scores: the best fixed route for each start, and a random walk."""

from dataclasses import dataclass

import numpy as np

from agl_env import store
from agl_env.core.grid import STOP_ACTION, Grid, get_grid
from agl_env.features.cache_entries import read_cache_entry, write_cache_entry

INITIAL_BEAM_WIDTH = 256  # states kept per move in the first pass, which solves most problems
MAX_STATE_COUNT = 6_000_000  # states kept over all starts and moves in the second pass
SOLVER_VERSION = 1  # part of the cache key
ROUTES_KEY, EXACT_KEY = "routes", "exact"  # stored names


@dataclass(frozen=True)
class BlindOptimum:
    """The best open-loop policy for a prior.

    Attributes:
        actions: [start, B], the route from each start; with the stop action [start, B + 1].
        hit: bool [start, goal], whether the start's route succeeds for that goal.
        sr: The success rate.
        exact: Whether `sr` is proven optimal; otherwise it is a lower bound.
    """

    actions: np.ndarray
    hit: np.ndarray
    sr: float
    exact: bool


def _search_route(
    grid: Grid, start: int, mass: np.ndarray, budget: int, width: int
) -> tuple[list, bool]:
    """Return the cells of the route that covers the most mass, and whether it is proven optimal.

    Dynamic programming over (cell, set of visited cells with mass). Above `width` states per move,
    the best states of each cell are kept, so that routes towards distant mass survive.
    """
    support = np.flatnonzero(mass)
    bit_index = np.zeros(grid.cells, np.int64)
    bit_index[support] = np.arange(len(support))
    word, bit = bit_index // 64, (mass > 0).astype(np.uint64) << (bit_index % 64).astype(np.uint64)
    # Zobrist hashing: a state's key sums one random number for its cell and one per set member.
    member_hash, cell_hash = np.random.default_rng(0).integers(
        2**64, size=(2, grid.cells), dtype=np.uint64
    )

    cell, value, key = np.array([start]), np.zeros(1), np.zeros(1, np.uint64)
    visited = np.zeros((1, word.max() + 1), np.uint64)
    backpointers, is_exhaustive = [], True
    for _ in range(budget):
        parent, action = np.nonzero(grid.legal[cell])
        cell = grid.moves[cell[parent], action]
        is_new = (bit[cell] & ~visited[parent, word[cell]]) != 0
        value, key = value[parent] + is_new * mass[cell], key[parent] + is_new * member_hash[cell]
        kept = np.unique(key + cell_hash[cell], return_index=True)[1]
        if len(kept) > width:
            is_exhaustive = False
            kept = kept[np.argsort(2 * cell[kept] - value[kept])]  # value <= 1: by cell, best first
            rank = np.arange(len(kept)) - cell[kept].searchsorted(cell[kept])
            kept = kept[rank < max(2, width // np.count_nonzero(rank == 0))]
        cell, value, key, parent = cell[kept], value[kept], key[kept], parent[kept]
        visited = visited[parent]
        visited[np.arange(len(cell)), word[cell]] |= bit[cell]
        backpointers.append((cell, parent))

    index, cells = value.argmax(), []
    for cell, parent in reversed(backpointers):
        cells.append(cell[index])
        index = parent[index]
    upper_bound = np.sort(mass[grid.distance[start] <= budget])[-budget:].sum()
    return [start, *reversed(cells)], is_exhaustive or value.max() >= upper_bound - 1e-12


def solve_routes(grid: Grid, prior: np.ndarray, budget: int) -> dict[str, np.ndarray]:
    """Find the best route from each start, without the cache. Symmetric starts are solved once.

    Args:
        grid: NumPy geometry tables.
        prior: [start, goal], the probability of each pair.
        budget: The move budget B.

    Returns:
        "routes", the cells [start, B + 1]; and "exact", whether all are proven optimal.
    """
    indices = np.arange(grid.cells).reshape(grid.size, grid.size)
    # symmetry[c] is the original cell at index c of a rotated or mirrored grid.
    symmetries = [np.rot90(each, k).ravel() for each in (indices, indices.T) for k in range(4)]
    problems: dict[tuple[int, bytes], list[tuple[int, np.ndarray]]] = {}
    for start, mass in enumerate(prior.round(15)):
        forms = [(int(np.argmax(s == start)), mass[s].tobytes()) for s in symmetries]
        problems.setdefault(min(forms), []).append((start, symmetries[forms.index(min(forms))]))

    max_width = MAX_STATE_COUNT // (len(problems) * budget)
    routes, exact = np.empty((grid.cells, budget + 1), np.int64), True
    for (start, mass_bytes), equivalent_starts in problems.items():
        mass = np.frombuffer(mass_bytes)
        cells, is_optimal = _search_route(grid, start, mass, budget, INITIAL_BEAM_WIDTH)
        if not is_optimal and max_width > max(INITIAL_BEAM_WIDTH, grid.cells):
            second_cells, is_optimal = _search_route(grid, start, mass, budget, max_width)
            cells = max(second_cells, cells, key=lambda route: mass[np.unique(route)].sum())
        exact &= bool(is_optimal)
        for original_start, symmetry in equivalent_starts:
            routes[original_start] = symmetry[cells]
    return {ROUTES_KEY: routes, EXACT_KEY: np.array(exact)}


def _solve_declarations(grid: Grid, prior: np.ndarray, budget: int) -> BlindOptimum:
    """Without imagery no move is informative, so declare the most probable reachable cell."""
    cell = np.arange(grid.cells)
    declared = np.where(grid.distance <= budget, prior.round(15), -1).argmax(1)
    actions = np.full((grid.cells, budget + 1), STOP_ACTION)
    for step in range(min(budget, grid.diameter)):
        actions[:, step] = grid.get_approaching_actions(cell, declared).argmax(1)
        cell = grid.moves[cell, actions[:, step]]
    hit = grid.only[declared]
    return BlindOptimum(actions, hit, float(prior[hit].sum()), True)


def get_blind_optimum(
    size: int, budget: int, prior: np.ndarray, stop_action: bool = False
) -> BlindOptimum:
    """Return the blind optimum, from the disk cache if it has been solved before.

    Args:
        size: The grid size K.
        budget: The move budget B.
        prior: [start, goal], the probability of each pair; sums to 1.
        stop_action: Whether only a correct declaration succeeds.
    """
    grid = get_grid(size, stop_action)
    if stop_action:
        return _solve_declarations(grid, prior, budget)
    key = store.compute_digest(SOLVER_VERSION, size, budget, prior.round(15).tobytes())
    name = f"blind/{key}.safetensors"
    if entry := read_cache_entry(name):
        solution = entry[0]
    else:
        solution = solve_routes(grid, prior, budget)
        write_cache_entry(name, solution)
    routes = solution[ROUTES_KEY]
    hit = np.zeros((grid.cells, grid.cells), bool)
    np.put_along_axis(hit, routes, True, axis=1)
    actions = (grid.moves[routes[:, :-1]] == routes[:, 1:, None]).argmax(-1)
    return BlindOptimum(actions, hit, float(prior[hit].sum()), bool(solution[EXACT_KEY]))


def compute_random_hit_probability(size: int, budget: int, stop_action: bool = False) -> np.ndarray:
    """Return [start, goal]: the exact success probability of uniformly random legal actions."""
    grid = get_grid(size, stop_action)
    policy = grid.legal / grid.legal.sum(1, keepdims=True)
    hit = grid.only.astype(float)  # with no move left
    for _ in range(budget):
        outcomes = hit[grid.moves]
        if stop_action:
            outcomes[:, STOP_ACTION] = grid.only
        hit = np.einsum("ca,cag->cg", policy, outcomes)
        hit = hit if stop_action else np.maximum(grid.only, hit)
    return hit

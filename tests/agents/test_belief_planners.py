"""The planners compared with exhaustive search."""

from itertools import product

import numpy as np
import pytest
import torch

from agl_agents.belief import beam, exact
from agl_env.core.grid import get_grid


def compute_route_value(size, cell, actions, mass, q):
    grid, entered, sensed = get_grid(size), set(), set()
    for move_index, action in enumerate(actions, 1):
        if not grid.legal[cell, action]:
            return -1
        cell = grid.moves[cell, action]
        entered.add(cell)
        if move_index < len(actions):
            sensed.update(grid.moves[cell])
    return mass[list(entered)].sum() + q * mass[list(sensed - entered)].sum()


def sample_problems(size, count):
    rng = np.random.default_rng(size)
    cell, mass = rng.integers(size * size, size=count), rng.dirichlet([0.4] * size**2, count)
    mass[range(count), cell] = 0
    return cell, mass.astype(np.float32), rng.choice([0, 0.4, 0.95], count).astype(np.float32)


def make_legal_plan(size, cell, moves):
    """Alternate between two cells of a column."""
    first = np.where(cell < size, 2, 0)[:, None]
    return torch.as_tensor((first + 2 * np.arange(moves)) % 4)


@pytest.mark.parametrize(("size", "moves"), [(2, 3), (3, 1), (4, 4), (5, 5)])
@pytest.mark.parametrize("is_host", [True, False], ids=["grouped", "static"])
def test_exact_planner_starts_an_optimal_route(monkeypatch, size, moves, is_host):
    monkeypatch.setattr(exact, "is_host_device", lambda device: is_host)
    cell, mass, q = sample_problems(size, 12)
    _, chosen = exact.find_best_actions(
        size, torch.tensor(cell), moves, *map(torch.tensor, (mass, q))
    )
    for i, action in enumerate(chosen.tolist()):
        routes = product(range(4), repeat=moves)
        values = np.reshape(
            [compute_route_value(size, cell[i], route, mass[i], q[i]) for route in routes], (4, -1)
        )
        assert values[action].max() == pytest.approx(values.max(), abs=2e-5)


def test_unpruned_beam_finds_an_optimal_route(monkeypatch):
    monkeypatch.setattr(beam, "BEAM_WIDTH", 4**4)
    cell, mass, q = sample_problems(6, 12)
    _, plans = beam.BeamPlanner(6, torch.device("cpu")).improve_plan(
        torch.tensor(cell), make_legal_plan(6, cell, 4), torch.tensor(mass), torch.tensor(q)
    )
    for i, plan in enumerate(plans.tolist()):
        best = max(
            compute_route_value(6, cell[i], route, mass[i], q[i])
            for route in product(range(4), repeat=4)
        )
        assert compute_route_value(6, cell[i], plan, mass[i], q[i]) == pytest.approx(best, abs=1e-6)


def test_narrow_beam_is_never_worse_than_the_previous_plan(monkeypatch):
    cell, mass, q = sample_problems(8, 30)
    plans, values = make_legal_plan(8, cell, 20), []
    for width in (64, 2):
        monkeypatch.setattr(beam, "BEAM_WIDTH", width)
        _, plans = beam.BeamPlanner(8, torch.device("cpu")).improve_plan(
            torch.tensor(cell), plans, torch.tensor(mass), torch.tensor(q)
        )
        values.append(
            [compute_route_value(8, *args) for args in zip(cell, plans, mass, q, strict=True)]
        )
    assert np.mean(values[0]) > 0.6
    assert (np.diff(values, axis=0) > -1e-6).all()


def test_beam_reaches_distant_mass_across_zero_mass_cells():
    mass, cell = torch.zeros(1, 625), np.array([0])
    mass[0, 20 * 25 + 17] = 1
    _, plan = beam.BeamPlanner(25, torch.device("cpu")).improve_plan(
        torch.tensor(cell), make_legal_plan(25, cell, 37), mass, torch.zeros(1)
    )
    assert compute_route_value(25, 0, plan[0], mass[0].numpy(), 0) == 1

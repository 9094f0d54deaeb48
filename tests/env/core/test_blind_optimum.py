from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import toys
from agl_env.core import blind_optimum
from agl_env.core.grid import get_grid
from agl_env.core.tasks import Targets, TaskDistribution


def compute_prior(protocol="standard", size=5, scenes=None):
    return TaskDistribution(
        Targets.from_scenes(scenes or [toys.make_labelled_scene(0, (size, size))], size), protocol
    ).prior


def average_by_distance(hit):
    return [hit[get_grid(5).distance == c].mean() for c in range(4, 9)]


@pytest.mark.parametrize(
    ("budget", "best", "random"),
    [
        (4, 0.0417, 0.0060),
        (6, 0.2083, 0.0191),
        (8, 0.64, 0.0385),
        (10, 0.7967, 0.0624),
        (12, 0.885, 0.0890),
    ],
)
def test_optimal_and_random_success_rates_are_exact(budget, best, random):
    optimum = blind_optimum.get_blind_optimum(5, budget, compute_prior())
    assert optimum.exact
    assert optimum.sr == pytest.approx(best, abs=5e-5)
    assert (
        compute_prior() * blind_optimum.compute_random_hit_probability(5, budget)
    ).sum() == pytest.approx(random, abs=5e-5)


def test_success_rates_by_distance_are_exact():
    best, random = (
        blind_optimum.get_blind_optimum(5, 10, compute_prior()).hit,
        blind_optimum.compute_random_hit_probability(5, 10),
    )
    assert average_by_distance(best) == pytest.approx([0.4833, 0.6, 0.9, 1, 1], abs=5e-5)
    assert average_by_distance(random) == pytest.approx(
        [0.1446, 0.0736, 0.0544, 0.022, 0.0177], abs=5e-5
    )


def test_train_protocol_routes_are_suboptimal_on_the_standard_protocol():
    assert compute_prior()[
        blind_optimum.get_blind_optimum(5, 10, compute_prior("train")).hit
    ].sum() == pytest.approx(0.765, abs=5e-4)


@pytest.mark.parametrize(
    ("size", "budget", "protocol", "expected"),
    [
        (5, 10, "uniform", 10 / 24),
        (10, 32, "uniform", 32 / 99),
        (10, 32, "standard", 1),
        (2, 3, "train", 1),
    ],
)
def test_solution_that_meets_its_upper_bound_is_exact(size, budget, protocol, expected):
    optimum = blind_optimum.get_blind_optimum(size, budget, compute_prior(protocol, size))
    assert (optimum.sr, optimum.exact) == (pytest.approx(expected), True)


def test_8x8_solution_covers_almost_all_tasks():
    assert blind_optimum.get_blind_optimum(8, 24, compute_prior(size=8)).sr >= 0.9935


def test_fixed_goals_have_their_own_optimum():
    scenes = [toys.make_labelled_scene(0, goals=(goal,)) for goal in range(25)]
    assert blind_optimum.get_blind_optimum(5, 10, compute_prior(scenes=scenes)).sr == pytest.approx(
        0.806, abs=5e-4
    )


def test_pruned_search_is_marked_as_a_lower_bound(monkeypatch, tmp_path):
    exact = blind_optimum.get_blind_optimum(5, 11, compute_prior("train"))
    monkeypatch.setenv("AGL_CACHE", str(tmp_path))
    monkeypatch.setattr(blind_optimum, "INITIAL_BEAM_WIDTH", 8)
    monkeypatch.setattr(blind_optimum, "MAX_STATE_COUNT", 1)
    beam = blind_optimum.get_blind_optimum(5, 11, compute_prior("train"))
    assert (exact.exact, beam.exact) == (True, False)
    assert 0.9 * exact.sr < beam.sr <= exact.sr + 1e-12


@given(st.integers(2, 4), st.integers(1, 4), st.integers(0, 1000))
def test_solver_equals_brute_force(size, budget, seed):
    grid, rng = get_grid(size), np.random.default_rng(seed)
    mass = rng.random(grid.only.shape) * (rng.random(grid.only.shape) < 0.7) * ~grid.only
    mass /= mass.sum()
    best = np.zeros(grid.cells)
    for actions in product(range(4), repeat=budget):
        cell, hit = np.arange(grid.cells), grid.only.copy()
        for action in actions:
            cell = grid.moves[cell, action]
            hit |= grid.only[cell]
        best = np.maximum(best, (mass * hit).sum(1))
    assert blind_optimum.get_blind_optimum(size, budget, mass).sr == pytest.approx(best.sum())

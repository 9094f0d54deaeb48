import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import toys
from agl_env.errors import AGLError
from agl_env.rewards import PBRS, Curiosity, Progress, Reward, Sparse, Transition

UP, RIGHT, DOWN, LEFT = range(4)


def iterate_transitions(start, goal, actions, budget=10, error=None):
    simulator = toys.make_simulator(1, budget=budget)
    state = simulator.create_state(np.array([goal]), np.array([start]))
    for action in actions:
        if not state.left:
            return
        before, state = state, simulator.step(state, np.array([action]))
        yield Transition(simulator.grid, before, np.array([action]), state, np.array([error]))


def compute_rewards(term, *episode, **options):
    return [float(term(transition)[0]) for transition in iterate_transitions(*episode, **options)]


def test_progress_rewards_only_a_new_minimum_distance():
    route = (0, 7, [RIGHT, LEFT, UP, RIGHT, RIGHT, DOWN])
    assert compute_rewards(Progress(), *route) == [1, -1, -1, -1, 1, 2]
    assert compute_rewards(Sparse(), *route) == [0, 0, 0, 0, 0, 1]


def test_the_reference_test_mixes_its_units_and_penalises_revisits():
    # Squared distances 5, 2, 1 against least Manhattan distances 4, 3, 2.
    assert compute_rewards(Progress("reference"), 0, 12, [RIGHT, DOWN, RIGHT, DOWN]) == [
        -1,
        1,
        1,
        2,
    ]
    assert compute_rewards(Progress("reference"), 0, 12, [RIGHT, DOWN, UP, DOWN]) == [-1, 1, -1, -1]


@pytest.mark.parametrize(
    ("gate", "f"),
    [
        ("linear", [1, 0.75, 0.5]),
        ("constant", [0, 0, 0]),
        ("sine", [1, math.sin(0.375 * math.pi), math.sqrt(0.5)]),
        ("power", [1, 0.5625, 0.25]),
        ("ungated", [1, 1, 1]),
    ],
)
def test_each_gate_follows_its_formula(gate, f):
    # psi = 5 * 0.95 - 4.25 = 0.5, and rho = 4/4, 3/4, 2/4.
    values = compute_rewards(Curiosity(gate, psi="reference"), 0, 4, [RIGHT] * 3, error=0.95)
    assert values == pytest.approx([0.5 * (0.405 + 0.595 * value) for value in f])


def test_the_gate_after_the_move_is_clipped_at_one():
    term = Curiosity(lambda_min=0, gate_at="after", psi="reference", offset=0.5)
    assert compute_rewards(term, 0, 4, [DOWN, UP, RIGHT], error=0.95) == pytest.approx([1, 1, 0.75])


def test_psi_standardises_by_running_statistics():
    simulator, term = toys.make_simulator(), Curiosity("ungated")
    state = simulator.sample_state(np.random.default_rng(0), 2)

    def compute_psi(errors):
        return term(Transition(simulator.grid, state, 0, state, np.array(errors))).tolist()

    assert compute_psi([10.0, 30.0]) == pytest.approx([-0.5, 0.5])
    # Over all four: mean 25, variance 125.
    assert compute_psi([20.0, 40.0]) == pytest.approx([0.5 * -5 / math.sqrt(125), 0.5])


def test_pbrs_follows_its_formula():
    assert compute_rewards(PBRS(), 0, 4, [RIGHT, DOWN], budget=2) == pytest.approx(
        [0.1 * (0.93 * -3 / 8 + 4 / 8), 0.1 * 3 / 8]
    )
    kept = compute_rewards(PBRS(keep_at_timeout=True), 0, 4, [RIGHT, DOWN], budget=2)
    assert kept[1] == pytest.approx(0.1 * (0.93 * -4 / 8 + 3 / 8))


@given(st.integers(1, 24), st.lists(st.integers(0, 3), min_size=10, max_size=10))
def test_pbrs_telescopes_whatever_the_route(goal, actions):
    total = sum(0.93**t * r for t, r in enumerate(compute_rewards(PBRS(), 0, goal, actions)))
    assert total == pytest.approx(0.1 * sum(divmod(goal, 5)) / 8)


def test_terms_add_and_keep_their_names():
    def step_cost(transition):
        return -0.25 + 0 * transition.action

    (last,) = iterate_transitions(0, 1, [RIGHT])
    values = Reward(["progress", "agl_env.rewards:Sparse", step_cost])(last)
    assert {k: v.item() for k, v in values.items()} == {
        "progress": 2,
        "sparse": 1,
        "step_cost": -0.25,
    }
    assert list(Reward("progress+pbrs").terms) == ["progress", "pbrs"]
    with pytest.raises(AGLError, match="did you mean 'progress'"):
        Reward("progres")

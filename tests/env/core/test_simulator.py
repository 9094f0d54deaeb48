import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import toys
from agl_env.core import feature_tables
from agl_env.core.simulator import GridSimulator, SearchSimulator
from agl_env.core.tasks import Targets
from agl_env.errors import AGLError
from meta_device import GUARDED_DEVICES


@given(st.integers(2, 9), st.integers(1, 12), st.integers(0, 1000))
def test_step_equals_a_reference_implementation(size, budget, seed):
    simulator, rng = toys.make_simulator(1, size, "uniform", budget), np.random.default_rng(seed)
    state = simulator.sample_state(rng)
    position, goal = divmod(int(state.cell), size), divmod(int(state.goal), size)
    left, visited = budget, {position}
    for action in rng.integers(4, size=budget + 2):
        if left:
            row_step, column_step = [(-1, 0), (0, 1), (1, 0), (0, -1)][action]
            if 0 <= position[0] + row_step < size and 0 <= position[1] + column_step < size:
                position = (position[0] + row_step, position[1] + column_step)
            left = 0 if position == goal else left - 1
            visited.add(position)
        state = simulator.step(state, action)
        distances = {cell: abs(cell[0] - goal[0]) + abs(cell[1] - goal[1]) for cell in visited}
        assert (divmod(state.cell, size), state.left) == (position, left)
        assert (state.distance, state.least) == (distances[position], min(distances.values()))
        assert {divmod(cell, size) for cell in np.flatnonzero(state.visited)} == visited
        observation = simulator.get_observation(state)
        assert observation["patch"].tolist() == [0, *position]
        assert observation["cue"].tolist() == [0, *goal]
        assert simulator.task_spec.get_cell(observation["position"]) == state.cell
        legal = [position[0] > 0, position[1] < size - 1, position[0] < size - 1, position[1] > 0]
        assert observation["action_mask"].tolist() == legal


@pytest.mark.parametrize("device", [None, toys.CPU])
def test_random_state_equals_host_sampling_for_any_leading_dimensions(device):
    scenes = [toys.make_labelled_scene(0, (5, 7)), toys.make_labelled_scene(1, goals=(3,))]
    simulator = toys.make_simulator(scenes, protocol="train", device=device)
    expected = simulator.sample_state(np.random.default_rng(0), 600)
    actual = simulator.create_random_state(np.random.default_rng(0).random((20, 30, 2)))
    assert actual.visited.shape == (20, 30, 25)
    assert [x.flatten().tolist() for x in actual] == [x.flatten().tolist() for x in expected]


@pytest.mark.parametrize("value", [0, np.nextafter(1, 0)])
def test_extreme_uniform_values_select_valid_tasks(value):
    simulator = toys.make_simulator([toys.make_labelled_scene(0, goals=(12, 7))], device=toys.CPU)
    state = simulator.create_random_state(torch.full((1, 2), value, dtype=torch.float64))
    assert simulator.tasks.prior[state.start.item(), state.goal.item()] > 0


@pytest.mark.parametrize("device", [None, toys.CPU])
def test_where_selects_whole_episodes(device):
    simulator, rng = toys.make_simulator(device=device), np.random.default_rng(0)
    first, second = (simulator.create_random_state(rng.random((2, 25, 2))) for _ in range(2))
    condition = first.cell % 2 == 0
    for result, chosen, other in zip(first.where(condition, second), first, second, strict=True):
        assert (result[condition] == chosen[condition]).all()
        assert (result[~condition] == other[~condition]).all()


@pytest.mark.parametrize(("device", "guard"), GUARDED_DEVICES)
def test_sampling_stepping_and_observing_stay_on_the_device(device, guard):
    simulator = toys.make_simulator(matcher=toys.OffsetMatcher(), device=device)
    with guard():
        uniform = torch.rand(3, 4, 2, dtype=torch.float64, device=device)
        initial = simulator.create_random_state(uniform)
        state = simulator.step(initial, initial.cell % 4)
        observation = simulator.get_observation(initial.where(state.left == 0, state))
    assert {value.shape[:-1] for value in observation.values()} == {(3, 4)}


def test_grid_simulator_draws_the_same_episodes_without_features():
    simulator = toys.make_simulator()
    featureless = GridSimulator(Targets.from_scenes(simulator.tables.scenes, 5))
    states = [each.sample_state(np.random.default_rng(0), 9) for each in (simulator, featureless)]
    np.testing.assert_equal(*states)


def test_tabulated_and_on_demand_evidence_are_equal(monkeypatch):
    tabulated = toys.make_simulator(matcher=toys.OffsetMatcher())
    monkeypatch.setattr(feature_tables, "MAX_EVIDENCE_TABLE_SIZE", 0)
    monkeypatch.setattr(feature_tables, "COMPARE_BATCH_SIZE", 7)
    for device in (None, toys.CPU):
        on_demand = toys.make_simulator(matcher=toys.OffsetMatcher(), device=device)
        assert on_demand.tables.evidence_table is None
        assert tabulated.tables.evidence_table is not None
        for simulator, count in [(tabulated, 20), (on_demand, 20), (on_demand, None)]:
            state = simulator.sample_state(np.random.default_rng(0), count)
            observation = simulator.get_observation(state)
            offset = (observation["cue"] - observation["patch"])[..., 1:]
            assert (observation["match"] == offset).all()


class ProjectionMatcher(toys.OffsetMatcher):
    def compare(self, cue, patch, kind):
        return (cue - patch) @ torch.full((3, 2), 1.001)


def test_on_demand_evidence_ignores_autocast(monkeypatch):
    monkeypatch.setattr(feature_tables, "MAX_EVIDENCE_TABLE_SIZE", 0)
    simulator = toys.make_simulator(matcher=ProjectionMatcher(), device=toys.CPU)
    state = simulator.sample_state(np.random.default_rng(0), 20)
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = simulator.get_observation(state)["match"]
    assert torch.equal(under_autocast, simulator.get_observation(state)["match"])


@pytest.mark.parametrize(
    ("control", "kept", "swapped"), [("wrong-cue", "patch", "cue"), ("wrong-scene", "cue", "patch")]
)
def test_control_takes_one_input_from_another_scene(control, kept, swapped):
    original = toys.make_simulator(3, matcher=toys.OffsetMatcher())
    controlled = SearchSimulator(original.tables.apply_control(control))
    state = original.sample_state(np.random.default_rng(0), 200)
    before, after = original.get_observation(state), controlled.get_observation(state)
    assert (before[kept] == after[kept]).all()
    assert (before[swapped][:, 0] != after[swapped][:, 0]).all()
    assert (after["match"] == (after["cue"] - after["patch"])[:, 1:]).all()


def test_control_requires_two_scenes():
    with pytest.raises(AGLError, match="two scenes"):
        toys.make_simulator(1).tables.apply_control("wrong-cue")


def test_aerial_cues_come_from_the_before_layer():
    scene = toys.make_labelled_scene(7, before=toys.make_labelled_scene(3).search)
    simulator = toys.make_simulator([scene])
    observation = simulator.get_observation(simulator.sample_state(np.random.default_rng(0), 9))
    assert (set(observation["patch"][:, 0]), set(observation["cue"][:, 0])) == ({7}, {3})


def test_states_are_never_modified_in_place():
    simulator, rng = toys.make_simulator(device=toys.CPU), np.random.default_rng(0)
    state = simulator.sample_state(rng, 8)
    original = [field.clone() for field in state]
    state.replace_rows(torch.arange(4), simulator.sample_state(rng, 4))
    simulator.step(state, torch.ones(8, dtype=torch.long))
    assert all(torch.equal(*pair) for pair in zip(state, original, strict=True))

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import toys
from agl_env.core.tasks import (
    PROTOCOLS,
    Targets,
    TaskDistribution,
    resolve_budget,
    resolve_distances,
)
from agl_env.errors import AGLError


def make_distribution(scenes, protocol="standard", size=5):
    return TaskDistribution(Targets.from_scenes(scenes, size), protocol)


def compute_distances(tasks, task_list):
    return tasks.grid.distance[task_list.start, tasks.targets.goal[task_list.target]]


def test_train_protocol_weights_distances_equally():
    tasks = make_distribution([toys.make_labelled_scene(0)], "train")
    task_list = tasks.enumerate_tasks()
    assert np.bincount(compute_distances(tasks, task_list))[1:].tolist() == [
        80,
        124,
        136,
        120,
        80,
        40,
        16,
        4,
    ]
    assert np.bincount(compute_distances(tasks, task_list), task_list.weight)[1:] == pytest.approx(
        [1 / 8] * 8
    )
    assert len(set(zip(task_list.target, task_list.start, strict=True))) == 600


def test_uniform_protocol_weights_pairs_equally():
    assert make_distribution(
        [toys.make_labelled_scene(0)], "uniform"
    ).enumerate_tasks().weight == pytest.approx([1 / 600] * 600)


@pytest.mark.parametrize(
    ("size", "expected", "budget"),
    [
        (2, [1, 2], 3),
        (5, [4, 5, 6, 7, 8], 10),
        (8, [10, 11, 12, 13, 14], 24),
        (10, [14, 15, 16, 17, 18], 32),
        (25, [12, 16, 20, 24, 28, 32, 36, 40, 44, 48], 60),
    ],
)
def test_standard_protocol_has_the_published_distances_and_budget(size, expected, budget):
    assert (resolve_distances("standard", size), resolve_budget(size)) == (expected, budget)


def test_ranges_and_lists_of_distances_are_equivalent():
    assert (
        resolve_distances("4-6", 5)
        == resolve_distances("6,4,5", 5)
        == resolve_distances([4, 5, 6], 5)
        == [4, 5, 6]
    )


@pytest.mark.parametrize(
    ("protocol", "expected"),
    [
        (4, {4}),
        (np.array(4), {4}),
        (np.arange(4, 7), {4, 5, 6}),
        (torch.tensor([4.0, 6.0]), {4, 6}),
    ],
)
def test_distances_can_be_one_number_or_an_array(protocol, expected):
    tasks = make_distribution([toys.make_labelled_scene(0)], protocol)
    assert set(compute_distances(tasks, tasks.enumerate_tasks())) == expected


@pytest.mark.parametrize(
    "protocol",
    ["9", "0-3", "6-4", [], [2.5], True, None, np.arange(1000)],
)
def test_invalid_distances_are_rejected_in_one_line(protocol):
    with pytest.raises(AGLError, match=r"^protocol .{1,40} is impossible on a 5x5 grid.*1 to 8$"):
        resolve_distances(protocol, 5)


def test_fixed_goals_weight_the_feasible_scenes_equally():
    tasks = make_distribution([toys.make_labelled_scene(0, goals=(i % 25,)) for i in range(375)])
    scenes_by_distance = (tasks.weight > 0).sum(1)
    assert scenes_by_distance.tolist() == [375, 360, 300, 180, 60]
    for weight, n in zip(tasks.weight, scenes_by_distance, strict=True):
        assert weight[weight > 0] == pytest.approx([1 / 5 / n] * n)


@pytest.mark.parametrize("cue", ["aerial", "ground", "text"])
def test_window_is_placed_so_that_the_cue_is_at_the_goal(cue):
    simulator = toys.make_simulator([toys.make_photo_scene(0), toys.make_photo_scene(1)], cue=cue)
    task_list = simulator.tasks.enumerate_tasks()
    state = simulator.create_state(task_list.target, task_list.start)
    at_goal = simulator.get_observation(state._replace(cell=state.goal))
    assert (at_goal["patch"] == at_goal["cue"]).all()
    assert (at_goal["patch"][:, 1:] == 5).all()
    offset = np.stack([state.cell // 5 - state.goal // 5, state.cell % 5 - state.goal % 5], 1)
    assert (simulator.get_observation(state)["patch"][:, 1:] == 5 + offset).all()
    assert simulator.tasks.prior == pytest.approx(toys.make_simulator().tasks.prior)


def test_grid_larger_than_the_lattice_is_rejected():
    with pytest.raises(AGLError, match="use --grid 11 or less"):
        Targets.from_scenes([toys.make_photo_scene(0)], 12)


@given(st.integers(2, 6), st.sampled_from(PROTOCOLS), st.lists(st.integers(0, 3), max_size=3))
def test_enumerated_weights_equal_the_prior(size, protocol, goals):
    shape = (size, size)
    scenes = [
        toys.make_labelled_scene(0, (size, size + 1)),
        *(toys.make_labelled_scene(1, shape, goals=(g,)) for g in goals),
    ]
    tasks = make_distribution(scenes, protocol, size)
    task_list, pairs = tasks.enumerate_tasks(), np.zeros_like(tasks.prior)
    np.add.at(pairs, (task_list.start, tasks.targets.goal[task_list.target]), task_list.weight)
    np.testing.assert_allclose(pairs, tasks.prior, atol=1e-12)
    assert pairs.sum() == pytest.approx(1)


def test_sampling_follows_the_prior():
    tasks = make_distribution(
        [toys.make_labelled_scene(0), toys.make_labelled_scene(1, goals=(3,))], "train"
    )
    target, start = tasks.sample_tasks(np.random.default_rng(0), 400_000)
    frequency = np.bincount(start * 25 + tasks.targets.goal[target], minlength=625) / len(start)
    prior = tasks.prior.ravel()
    assert (np.abs(frequency - prior) <= 4.5 * np.sqrt(prior / len(start))).all()


def test_trials_give_a_deterministic_stratified_sample():
    tasks = make_distribution([toys.make_labelled_scene(n) for n in range(3)])
    first, second = tasks.enumerate_tasks(trials=5), tasks.enumerate_tasks(trials=5)
    strata = tasks.targets.scene[first.target] * 5 + compute_distances(tasks, first) - 4
    assert np.bincount(strata).tolist() == [5] * 15
    assert first.sampled
    assert first.weight == pytest.approx([1 / 75] * 75)
    assert (first.start == second.start).all()
    assert len(tasks.enumerate_tasks(limit=300).start) == 300

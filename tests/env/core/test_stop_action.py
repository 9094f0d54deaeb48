"""The stop action in the simulator, the rewards, both environments and the reference scores."""

from itertools import product

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

import toys
from agl_env import STOP_ACTION, Action, AGLError
from agl_env.core.blind_optimum import compute_random_hit_probability, get_blind_optimum
from meta_device import GUARDED_DEVICES

UP, RIGHT, DOWN, LEFT = Action
STOP = STOP_ACTION
TASK = {"scene": 0, "start": 0, "goal": 1}
# Actions with budget 3, then the success and the progress rewards.
EPISODES = [
    ([RIGHT, STOP], True, [1, 2]),
    ([RIGHT, RIGHT, LEFT, STOP], True, [1, -1, -1, 2]),
    ([STOP], False, [-4]),
    ([RIGHT, RIGHT, STOP], False, [1, -1, -2]),
    ([RIGHT, UP, UP, DOWN], False, [1, -1, -1, -1]),  # ends at the goal, but never declares
    ([UP, UP, UP, RIGHT], False, [-1, -1, -1, -1]),  # a fourth move does not enter the goal
]


def make_env(**options):
    return gym.make(toys.ENV_ID, **{"stop_action": True, "budget": 3, **options}).unwrapped


@pytest.mark.parametrize(("actions", "success", "rewards"), EPISODES)
def test_only_a_correct_declaration_succeeds(actions, success, rewards):
    env = make_env(reward="progress+sparse")
    env.reset(options=TASK)
    *_, terminated, _, infos = zip(*map(env.step, actions), strict=True)
    assert list(terminated) == [False] * (len(actions) - 1) + [True]
    assert infos[-1]["is_success"] is success
    assert [info["rewards"]["progress"] for info in infos] == rewards
    assert sum(info["rewards"]["sparse"] for info in infos) == success


@pytest.mark.parametrize("device", [None, "cpu"])
def test_vector_environment_has_the_same_outcomes(device):
    options = {"stop_action": True, "budget": 3, "device": device, "render_mode": "ansi"}
    envs = gym.make_vec(toys.ENV_ID, len(EPISODES), **options)
    envs.reset(seed=0, options=TASK)
    for step in range(4):
        actions = [each[step] if step < len(each) else UP for each, _, _ in EPISODES]
        _, reward, terminated, _, info = envs.step(np.array(actions))
        for row, (_, success, rewards) in enumerate(EPISODES):
            if step < len(rewards):
                assert (reward[row], terminated[row]) == (rewards[step], step == len(rewards) - 1)
            if step == len(rewards) - 1:
                assert info["is_success"][row] == success


def test_only_the_stop_action_is_legal_after_the_last_move():
    env = make_env(budget=1)
    observation, _ = env.reset(options=TASK)
    assert (observation["action_mask"].tolist(), observation["steps_left"]) == ([0, 1, 1, 0, 1], 2)
    observation = env.step(DOWN)[0]
    assert observation["action_mask"].tolist() == env.action_masks().tolist() == [0, 0, 0, 0, 1]


def test_no_observation_but_the_cue_depends_on_the_goal():
    env, observations = make_env(), []
    for goal in (1, 24):
        env.reset(options=TASK | {"goal": goal})
        observation, _, terminated, _, info = env.step(RIGHT)
        assert not terminated and list(info) == ["rewards"]
        observations.append({k: v.tolist() for k, v in observation.items() if k != "cue"})
    assert observations[0] == observations[1]


def test_environment_passes_the_gymnasium_checker():
    env = make_env()
    check_env(env, skip_render_check=True)
    assert env.action_space.n == 5


def test_stop_action_must_be_a_boolean():
    with pytest.raises(AGLError, match="stop_action must be True or False, got 'false'"):
        make_env(stop_action="false")


@pytest.mark.parametrize(("device", "guard"), GUARDED_DEVICES)
def test_step_stays_on_the_device(device, guard):
    envs = gym.make_vec(toys.ENV_ID, 4, device=device, stop_action=True)
    envs.reset(seed=0)
    actions = torch.full((4,), STOP, device=device)
    with guard():
        assert envs.step(actions)[0]["action_mask"].shape == (4, 5)


def test_reference_scores_equal_an_enumeration_of_all_action_sequences():
    simulator = toys.make_simulator(1, 3, "train", 2, stop_action=True)
    tasks, prior = simulator.tasks.enumerate_tasks(), simulator.tasks.prior
    best, random_sr = np.zeros(9), 0.0
    for actions in product(range(5), repeat=3):
        state, success, probability = simulator.create_state(tasks.target, tasks.start), False, 1.0
        for action in actions:
            mask, active = simulator.get_action_mask(state), state.left > 0
            probability = probability * mask[:, action] / mask.sum(1)
            state = simulator.step(state, action)
            success = success | (active & simulator.grid.is_success(action, state.distance))
        best = np.maximum(best, np.bincount(tasks.start, tasks.weight * success, 9))
        random_sr += tasks.weight @ (probability * success)
    optimum = get_blind_optimum(3, 2, prior, stop_action=True)
    assert optimum.exact and optimum.sr == pytest.approx(best.sum())
    assert (prior * compute_random_hit_probability(3, 2, True)).sum() == pytest.approx(random_sr)

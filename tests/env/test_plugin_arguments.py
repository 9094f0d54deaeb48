"""Keyword arguments of plugins, and what an environment gives to and takes from a reward term."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

import gymnasium as gym
import numpy as np
import pytest

import toys
from agl_env import Action, AGLError
from agl_env.plugins import build_plugin

if TYPE_CHECKING:
    from decimal import Decimal


class Term:
    def __init__(
        self,
        weight: float = 1.0,
        widths: tuple[int, ...] = (),
        mode: Literal["sum", "mean"] = "sum",
        path: "Path | None" = None,  # noqa: UP037
        amount: Decimal | None = None,
        untyped=0,
    ):
        if weight < 0:
            raise ValueError(f"weight must be at least 0,\ngot {weight}")
        self.arguments = weight, widths, path, amount, untyped


def scale_distance(transition, weight: float = 1.0):
    return weight * transition


def test_arguments_are_converted_to_their_annotations():
    term = build_plugin("reward", Term, weight=2, widths=[3], path="a", amount=5, untyped=0.5)
    assert term.arguments == (2.0, (3,), Path("a"), 5, 0.5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"wieght": 1},
            "unknown argument 'wieght'; did you mean 'weight'. it takes weight, widths",
        ),
        ({"weight": "high"}, "argument weight='high': input should be a valid number"),
        ({"weight": True}, "argument weight=True: expected float, not a boolean"),
        ({"widths": [1.5]}, r"argument widths=\[1.5\]: input should be a valid integer"),
        ({"mode": "max"}, "argument mode='max': input should be 'sum' or 'mean'"),
        ({"untyped": "x"}, "argument untyped='x': expected a value like 0"),
        ({"weight": -1}, "weight must be at least 0, got -1.0"),
    ],
)
def test_mismatch_is_one_line_that_names_the_plugin(arguments, message):
    with pytest.raises(AGLError, match=rf"^cannot build reward 'Term': {message}.*\Z"):
        build_plugin("reward", Term, **arguments)


def test_function_takes_arguments_and_an_object_refuses_them():
    assert build_plugin("reward", scale_distance, weight=3)(2) == 6
    with pytest.raises(AGLError, match="'Term': it is an object, so it takes no arguments"):
        build_plugin("reward", Term(), weight=3)


def make_env(device, reward):
    """Return the single environment for `device` "single", else a batch of two; and an action."""
    if device == "single":
        return gym.make(toys.ENV_ID, reward=reward), Action.RIGHT
    envs = gym.make_vec(toys.ENV_ID, 2, reward=reward, device=device, autoreset_mode="SameStep")
    return envs, np.full(2, Action.RIGHT)


@pytest.mark.parametrize("device", ["single", None, "cpu"])
def test_term_reads_both_observations_also_at_termination(device):
    def move_reward(transition):
        before, after = transition.observation["patch"], transition.next_observation["patch"]
        return before[..., 2] + 10 * after[..., 2]

    env, action = make_env(device, move_reward)
    env.reset(options={"start": 2, "goal": 3})
    _, reward, terminated, *_ = env.step(action)
    assert np.all(np.asarray(reward) == 32) and np.all(np.asarray(terminated))


@pytest.mark.parametrize(
    ("device", "expected"),
    [("single", "a number"), (None, r"an array of shape \(2,\)"), ("cpu", r"a tensor of shape")],
)
def test_reward_of_the_wrong_shape_is_named(device, expected):
    def column(transition):
        return transition.observation["steps_left"]

    env, action = make_env(device, column)
    env.reset(seed=0)
    with pytest.raises(AGLError, match=rf"^reward term column must return {expected}.*1,?\)$"):
        env.step(action)


class HistoryTerm:
    needs_history = True


@pytest.mark.parametrize("term", ["curiosity", "rnd", "icm", "count", HistoryTerm])
def test_environment_refuses_terms_that_need_a_learner(term):
    with pytest.raises(AGLError, match=r"^reward term \w+ needs a learner.*agl run"):
        gym.make(toys.ENV_ID, reward=["progress", term])

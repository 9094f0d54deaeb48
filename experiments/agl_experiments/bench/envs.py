"""The environments, beside MiniGrid."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch

from agl_env.errors import import_extra
from agl_experiments.bench.case import Case, Setup, Work, create_counted_work

ENV_ID, MINIGRID = "AGL/Synthetic-v0", "MiniGrid-Empty-5x5-v0"


def _create_stepping_work(env: Any, steps: int = 10_000) -> Work:
    actions = np.random.default_rng(0).integers(env.action_space.n, size=steps)
    env.reset(seed=0)

    def work() -> int:
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if env.render_mode:
                env.render()
            if terminated or truncated:
                env.reset()
        return steps

    return work


def _make_minigrid(**options: Any) -> gym.Env:
    import_extra("minigrid", "bench")
    return gym.make(MINIGRID, **options)


def create_minigrid_baseline() -> tuple[str, Work]:
    return MINIGRID, _create_stepping_work(_make_minigrid())


def build_env_case(setup: Setup) -> Case:
    return Case("steps/s", _create_stepping_work(gym.make(ENV_ID)), *create_minigrid_baseline())


def _create_vector_work(count: int) -> Work:
    envs = gym.make_vec(ENV_ID, count)
    actions = np.random.default_rng(0).integers(4, size=(500, count))
    envs.reset(seed=0)
    # A reset is not a step.
    return lambda: sum(int(envs.step(batch)[4]["_rewards"].sum()) for batch in actions)


def build_vector_env_case(setup: Setup) -> Case:
    return Case("steps/s", _create_vector_work(1024), *create_minigrid_baseline())


def build_env_scaling_case(setup: Setup) -> Case:
    return Case(
        "steps/s", _create_vector_work(10_240), "a tenth of the envs", _create_vector_work(1024)
    )


def build_pixels_case(setup: Setup) -> Case:
    peer = import_extra("minigrid.wrappers", "bench").RGBImgPartialObsWrapper(_make_minigrid())
    ours = _create_stepping_work(gym.make(ENV_ID, encoder=None))
    return Case("steps/s", ours, "MiniGrid's pixels", _create_stepping_work(peer, 1000))


def build_render_case(setup: Setup) -> Case:
    ours, peer = (
        gym.make(ENV_ID, split="val", render_mode="rgb_array"),
        _make_minigrid(render_mode="rgb_array", tile_size=80),
    )
    return Case(
        "frames/s",
        _create_stepping_work(ours, 300),
        "MiniGrid's, also 400 px",
        _create_stepping_work(peer, 300),
    )


def build_make_case(setup: Setup) -> Case:
    return Case("s", create_counted_work(lambda: gym.make(ENV_ID)))


def build_torch_env_case(setup: Setup, env_count: int) -> Case:
    """Same-step autoreset makes every step a live one."""
    envs = gym.make_vec(ENV_ID, env_count, device=setup.device, autoreset_mode="SameStep")
    actions = torch.randint(4, (20, env_count), device=setup.device)
    envs.reset(seed=0)

    def work() -> int:
        for batch in actions:
            envs.step(batch)
        return actions.numel()

    return Case("steps/s", work, "the NumPy vector environment", _create_vector_work(1024))

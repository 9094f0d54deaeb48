"""The native Gymnasium vector environment: all episodes advance in one batched operation.

NumPy and torch share one `step`. With NumPy, only the environments that have finished are reset.
With torch, finding them would synchronise with the device, so a new episode is drawn for every
environment and selected by a mask.
"""

import sys
from collections.abc import Sequence
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from agl_env.core.simulator import State
from agl_env.core.tasks import TaskProtocol
from agl_env.envs.backend import METADATA, EnvBackend
from agl_env.errors import AGLError, build_name_error, check_integer
from agl_env.interfaces import Dataset
from agl_env.utils.arrays import (
    Array,
    Device,
    check_all,
    check_device,
    convert_to_numpy,
    get_namespace,
    is_integer_array,
    match_array_backend,
)
from agl_env.utils.random_streams import advance_streams, compute_uniform

MAX_ENV_COUNT = 2**24

type Observations = dict[str, Array]


def _add_masks(entries: dict[str, Any], mask: Array) -> dict[str, Any]:
    """Add Gymnasium's "_key" entries, which mark the environments that each key is valid for."""
    return entries | {f"_{name}": mask for name in entries}


def _parse_autoreset_mode(mode: AutoresetMode | str) -> AutoresetMode:
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise build_name_error("autoreset_mode", mode, [m.value for m in AutoresetMode]) from None


class SearchVectorEnv(gym.vector.VectorEnv):
    """A batch of `SearchEnv` episodes. The arguments from `dataset` on are those of `SearchEnv`.

    Args:
        num_envs: The batch size N.
        autoreset_mode: Gymnasium's "NextStep", "SameStep" or "Disabled".
        max_episode_steps: Truncate episodes after this many steps. None or -1 sets no limit.
        device: A torch device. Observations, rewards and infos are then tensors on it, and `step`
            does not synchronise with the host. None selects NumPy arrays.

    Raises:
        AGLError: An argument is invalid, or the split has no usable scenes.
    """

    def __init__(
        self,
        num_envs: int = 1,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        *,
        max_episode_steps: int | None = None,
        device: Device | None = None,
        dataset: str | Path | Dataset = "folder",
        root: str | Path | None = None,
        split: str | None = None,
        grid: int = 5,
        budget: int | None = None,
        protocol: TaskProtocol = "standard",
        stop_action: bool = False,
        cue: str = "aerial",
        gap: float = 0.0,
        perturbation: str = "none",
        encoder: Any = "texture",
        goal_encoder: Any = None,
        matcher: Any = None,
        reward: Any = "progress",
        patch_size: int = 64,
        scene_size: int | None = None,
        bands: Sequence[int] | None = None,
        render_mode: str | None = None,
    ) -> None:
        self.num_envs = check_integer("num_envs", num_envs, 1, MAX_ENV_COUNT)
        self.max_episode_steps: int | None = None
        if max_episode_steps not in (None, -1):
            self.max_episode_steps = check_integer(
                "max_episode_steps", max_episode_steps, 1, sys.maxsize
            )
        self.autoreset_mode = _parse_autoreset_mode(autoreset_mode)
        self.metadata = {**METADATA, "autoreset_mode": self.autoreset_mode}
        self.device = None if device is None else check_device(device)
        self.backend = EnvBackend(
            dataset=dataset,
            root=root,
            split=split,
            grid=grid,
            budget=budget,
            protocol=protocol,
            stop_action=stop_action,
            cue=cue,
            gap=gap,
            perturbation=perturbation,
            encoder=encoder,
            goal_encoder=goal_encoder,
            matcher=matcher,
            reward=reward,
            patch_size=patch_size,
            scene_size=scene_size,
            bands=bands,
            render_mode=render_mode,
            device=self.device,
        )
        self.simulator, self.render_mode = self.backend.simulator, render_mode
        self.single_observation_space = self.backend.observation_space
        self.single_action_space = gym.spaces.Discrete(self.simulator.grid.action_count)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

        self._state: State | None = None
        self._rows = self._to_backend(np.arange(num_envs))
        self._step_counts = self._rows * 0
        self._finished = self._rows < 0  # terminated or truncated, and not yet reset
        # The cell after each move, kept only for rendering.
        route_length = self.simulator.max_steps + 1 if render_mode else 0
        self._routes = self._to_backend(np.zeros((num_envs, route_length), np.int64))
        self._generators: dict[int, np.random.Generator] = {}  # by row, after reset(seed=[...])
        self._stream_counters = self._to_backend(
            np.zeros((num_envs if self.device else 0, 2), np.int64)
        )

    @cached_property
    def observation_space(self) -> gym.Space:  # type: ignore[override]
        """The batched space. It is built on first use, since its bounds take memory per env."""
        return batch_space(self.single_observation_space, self.num_envs)

    @property
    def state(self) -> State:
        """The ground truth of the episodes, for rewards and labels."""
        if self._state is None:
            raise AGLError("there are no episodes yet; call reset() first")
        return self._state

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Observations, dict[str, Any]]:
        """Start new episodes.

        Args:
            seed: One seed for the batch, or one for each environment. In a list, an environment's
                episodes depend on its own seed alone, and None keeps its random state.
            options: `scene`, `start` and `goal` as in `SearchEnv.reset`; and `reset_mask`,
                bool [N], to reset only some environments.

        Raises:
            AGLError: `seed` or an option is invalid.
        """
        options = dict(options or {})
        mask = options.pop("reset_mask", None)
        if mask is not None:
            mask = self._to_backend(mask)
            if mask.dtype != self._finished.dtype or mask.shape != (self.num_envs,):
                raise AGLError(
                    f"reset_mask must be {self.num_envs} booleans, "
                    f"got {mask.dtype} of shape {tuple(mask.shape)}"
                )
        if mask is not None and seed is None and not options:
            self._autoreset(mask)
        else:
            rows = np.arange(self.num_envs)
            rows = rows if mask is None else rows[convert_to_numpy(mask)]
            self._seed_generators(seed, rows)
            self._reset_rows(rows, options)
        return self.simulator.get_observation(self.state), {}

    def step(self, actions: Array) -> tuple[Observations, Array, Array, Array, dict[str, Any]]:
        """Apply integer `actions` [N].

        Raises:
            AGLError: An action is invalid, or an episode has ended while autoreset is disabled.
                On a GPU, checks of values are device-side assertions instead.
        """
        before, actions = self.state, self._check_actions(actions)
        xp, finished = get_namespace(actions), self._finished
        active = ~finished
        if self.autoreset_mode is AutoresetMode.DISABLED:
            check_all(active, "an episode has ended; call reset(options={'reset_mask': ...}) first")

        self._state = after = self.simulator.step(before, actions)
        self._step_counts = self._step_counts + active
        if self.render_mode:
            self._routes[self._rows, self._step_counts] = after.cell
        transition = self.backend.create_transition(before, actions, after)
        terms = self.backend.reward(transition)
        terms = {name: value * active for name, value in terms.items()}
        terminated, truncated = active & (after.left == 0), xp.zeros_like(active)
        if self.max_episode_steps is not None:
            truncated = active & (self._step_counts >= self.max_episode_steps)
        self._finished = ended = terminated | truncated

        info = _add_masks({"rewards": _add_masks(terms, active)}, active)
        if self._may_be_any(ended):
            outcome = {
                "is_success": terminated & transition.success,
                "distance": terminated * after.distance,
            }
            outcome = _add_masks(outcome, terminated) if self._may_be_any(terminated) else {}
            if self.autoreset_mode is AutoresetMode.SAME_STEP:
                final_terms = _add_masks({name: v * ended for name, v in terms.items()}, ended)
                final_info = outcome | _add_masks({"rewards": final_terms}, ended)
                final = {"final_info": final_info, "final_obs": self._get_final_observations(ended)}
                outcome = _add_masks(final, ended)
                self._autoreset(ended)
            info |= outcome
        if self.autoreset_mode is AutoresetMode.NEXT_STEP and self._may_be_any(finished):
            self._autoreset(finished)
        reward_dtype = xp.float64 if xp is np else xp.float32
        rewards = sum(terms.values(), xp.zeros_like(active, dtype=reward_dtype))
        return self.simulator.get_observation(self.state), rewards, terminated, truncated, info

    def action_masks(self) -> Array:
        """Return the legal actions as bool [N, A]."""
        return self.simulator.get_action_mask(self.state)

    def render(self) -> Any:
        """Return a tuple of N frames or text diagrams; None without a `render_mode`."""
        if self.render_mode is None:
            return None
        columns = (self.state.target, self.state.start, self._routes, self._step_counts)
        return tuple(
            self.backend.render(target, [start, *route[1 : step_count + 1]])
            for target, start, route, step_count in zip(*(c.tolist() for c in columns), strict=True)
        )

    def _to_backend(self, values: Any) -> Array:
        if self.device is None:
            return np.asarray(values)
        return match_array_backend(values, self.simulator.grid.moves)

    def _may_be_any(self, mask: Array) -> bool:
        """Tensors are not inspected, since that would synchronise with the device."""
        return self.device is not None or mask.any()

    def _check_actions(self, actions: Any) -> Array:
        actions = self._to_backend(actions)
        action_count = self.simulator.grid.action_count
        message = f"actions must be {self.num_envs} integers from 0 to {action_count - 1}"
        if not is_integer_array(actions) or actions.shape != (self.num_envs,):
            raise AGLError(f"{message}, got {actions.dtype} of shape {tuple(actions.shape)}")
        actions = actions if self.device is None else actions.long()
        check_all((actions >= 0) & (actions < action_count), message)
        return actions

    def _seed_generators(self, seed: Any, rows: np.ndarray) -> None:
        if seed is None:
            return
        if _is_seed(seed):
            super().reset(seed=int(seed))
            for row in rows.tolist() if self._generators else ():
                self._generators.pop(row, None)
            return
        seeds = seed.tolist() if hasattr(seed, "tolist") else seed
        if (
            not isinstance(seeds, Sequence)
            or len(seeds) != self.num_envs
            or not all(each is None or _is_seed(each) for each in seeds)
        ):
            raise AGLError(f"seed must be an integer >= 0, or a list of {self.num_envs} of them")
        for row in rows.tolist():
            if seeds[row] is not None:
                self._generators[row] = np.random.default_rng(seeds[row])

    def _reset_rows(self, rows: np.ndarray, options: dict[str, Any] | None = None) -> None:
        """Draw the tasks of `rows` on the host, and reseed their device streams."""
        target, start = self.backend.sample_tasks(self.np_random, options, len(rows))
        counters = None if self.device is None else _draw_counters(self.np_random, len(rows))
        for index, row in enumerate(rows.tolist() if self._generators else ()):
            if rng := self._generators.get(row):
                target[index], start[index] = self.backend.sample_tasks(rng, options)
                if counters is not None:
                    counters[index] = _draw_counters(rng, 1)
        state, rows = self.simulator.create_state(target, start), self._to_backend(rows)
        self._state = state if len(rows) == self.num_envs else self.state.replace_rows(rows, state)
        self._step_counts[rows] = 0
        self._finished = self._finished & (self._step_counts > 0)
        if counters is not None:
            self._stream_counters[rows] = self._to_backend(counters)

    def _autoreset(self, mask: Array) -> None:
        """Start episodes from the protocol where `mask` [N] is true."""
        if self.device is None:
            return self._reset_rows(np.flatnonzero(mask))
        state = self.simulator.create_random_state(compute_uniform(self._stream_counters))
        self._state = state.where(mask, self.state)
        self._stream_counters = advance_streams(self._stream_counters, mask[:, None])
        kept = ~mask
        self._step_counts, self._finished = self._step_counts * kept, self._finished & kept

    def _get_final_observations(self, ended: Array) -> Any:
        """For NumPy, Gymnasium's object array of dicts; for torch, one dict of tensors [N, ...]."""
        if self.device is not None:
            return self.simulator.get_observation(self.state)
        batch = self.simulator.get_observation(State._make(field[ended] for field in self.state))
        observations = np.full(self.num_envs, None)
        observations[ended] = [
            dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)
        ]
        return observations


def _is_seed(value: Any) -> bool:
    return isinstance(value, Integral) and int(value) >= 0


def _draw_counters(rng: np.random.Generator, count: int) -> np.ndarray:
    return rng.integers(2**63, size=(count, 2))

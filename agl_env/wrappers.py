"""Wrappers that give stock RL libraries one flat observation with the episode's memory in it."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space

from agl_env.core.simulator import SearchSimulator
from agl_env.errors import AGLError, build_name_error
from agl_env.interfaces import is_offset_scorer
from agl_env.utils.arrays import Array, get_namespace, match_array_backend

COMMON_KEYS = ("position", "steps_left", "action_mask", "visited")
MEMORY_KEYS = ("visited", "goal_map")


class EpisodeMemory:
    """Accumulates the observations of N episodes, as NumPy arrays or torch tensors.

    It reads only observations and the task specification, never the simulator's state.
    """

    def __init__(
        self,
        simulator: SearchSimulator,
        space: gym.spaces.Dict,
        count: int,
        keys: Sequence[str] | None = None,
    ) -> None:
        self.task_spec, self.grid = simulator.task_spec, simulator.grid
        self.matcher = simulator.tables.extractor.matcher
        if keys is None and is_offset_scorer(self.matcher):
            keys = (*COMMON_KEYS, "goal_map")
        elif keys is None:
            keys = (*COMMON_KEYS, *(["patch", "cue"] if self.matcher is None else ["match"]))
        self.keys = [keys] if isinstance(keys, str) else list(keys)
        for key in set(self.keys) - {*space.keys(), *MEMORY_KEYS}:
            raise build_name_error("observation key", key, [*space.keys(), *MEMORY_KEYS])
        if not self.keys:
            raise AGLError("keys is empty; name at least one observation key")
        if "goal_map" in self.keys and not is_offset_scorer(self.matcher):
            raise AGLError("goal_map needs a matcher with score_offsets, such as learned or dense")

        size, cells, reference = self.grid.size, self.grid.cells, self.grid.moves
        side = 2 * size - 1
        widths = {"visited": cells, "goal_map": side**2}
        width = sum(widths.get(key) or gym.spaces.flatdim(space[key]) for key in self.keys)
        limit = float(np.finfo(np.float32).max)  # environment checkers reject infinite bounds
        self.space = gym.spaces.Box(-limit, limit, (width,), np.float32)

        log_prior = np.log(self.task_spec.prior + 1e-30).astype(np.float32)
        self._log_prior = match_array_backend(log_prior, reference)
        self._rows = match_array_backend(np.arange(count)[:, None], reference)
        self._visited = match_array_backend(np.zeros((count, cells), bool), reference)
        self._logits = match_array_backend(np.zeros((count, cells), np.float32), reference)
        # Goal g is at index _code[g] - _code[cell] + side**2 // 2 of the map centred on `cell`.
        self._code = self.grid.row * side + self.grid.column

    def encode(self, observations: Mapping[str, Array]) -> Array:
        """Record `observations` [N, ...], and return float32 [N, width]. It is idempotent."""
        cell = self.task_spec.get_cell(observations["position"])
        xp, current = get_namespace(cell), self.grid.only[cell]
        is_start = observations["steps_left"] == self.task_spec.max_steps
        visited = self._visited & ~is_start
        self._visited = visited | current
        values = {**observations, "visited": self._visited}
        if "goal_map" in self.keys:
            is_new = ~visited[self._rows, cell[:, None]]
            values["goal_map"] = self._update_goal_map(observations, cell, is_start, is_new)
        parts = [xp.asarray(values[key], dtype=xp.float32) for key in self.keys]
        return xp.concatenate([part.reshape(len(cell), -1) for part in parts], 1)

    def _update_goal_map(
        self, observations: Mapping[str, Array], cell: Array, is_start: Array, is_new: Array
    ) -> Array:
        """Return the naive Bayes posterior of the goal's offset, [N, (2K - 1)^2]."""
        assert is_offset_scorer(self.matcher)
        xp = get_namespace(cell)
        scores = self.matcher.score_offsets(observations["match"], self.grid.size - 1)
        scores = scores.reshape(len(cell), -1)
        index = self._code - self._code[cell][:, None] + scores.shape[1] // 2
        previous = xp.where(is_start, self._log_prior[cell], self._logits)
        logits = self._logits = previous + is_new * scores[self._rows, index]
        if not self.task_spec.stop_action:  # entering the goal would have ended the episode
            logits = logits - 1e4 * self._visited
        weights = xp.exp(logits - xp.amax(logits, 1)[:, None])
        goal_map = xp.zeros_like(scores)
        goal_map[self._rows, index] = xp.asarray(
            weights / weights.sum(1)[:, None], dtype=scores.dtype
        )
        return goal_map


def _create_memory(
    env: Any, space: gym.Space, count: int, keys: Sequence[str] | None
) -> EpisodeMemory:
    simulator = getattr(env.unwrapped, "simulator", None)
    if not isinstance(simulator, SearchSimulator) or not isinstance(space, gym.spaces.Dict):
        raise AGLError("SearchFeatures needs an AGL environment with its dict observations")
    return EpisodeMemory(simulator, space, count, keys)


class SearchFeatures(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Concatenates observations and the episode's memory into one float32 `Box`.

    Args:
        env: An AGL environment.
        keys: The parts, in order: observation keys; "visited", a map [K * K] of the visited cells;
            and "goal_map", the goal's probability [(2K - 1)^2] at each offset from the agent, from
            the protocol's prior and the matcher's evidence at the visited cells. Default: position,
            steps_left, action_mask and visited; then goal_map if the matcher has `score_offsets`,
            match for another matcher, or patch and cue without one.

    Raises:
        AGLError: A key is unknown or unavailable.
    """

    def __init__(self, env: gym.Env, keys: Sequence[str] | None = None) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, keys=keys)
        gym.ObservationWrapper.__init__(self, env)
        self.memory = _create_memory(env, env.observation_space, 1, keys)
        self.observation_space = self.memory.space

    def observation(self, observation: Mapping[str, np.ndarray]) -> np.ndarray:
        return self.memory.encode({key: value[None] for key, value in observation.items()})[0]

    def action_masks(self) -> np.ndarray:
        """Return the legal actions as bool [A], for `MaskablePPO`."""
        return self.env.get_wrapper_attr("action_masks")()


class VectorSearchFeatures(gym.vector.VectorWrapper):
    """`SearchFeatures` for `SearchVectorEnv`, in any autoreset mode and on any device."""

    def __init__(self, env: gym.vector.VectorEnv, keys: Sequence[str] | None = None) -> None:
        super().__init__(env)
        self.memory = _create_memory(env, env.single_observation_space, env.num_envs, keys)
        self.single_observation_space = self.memory.space
        self.observation_space = batch_space(self.memory.space, env.num_envs)

    def reset(self, **arguments: Any) -> tuple[Array, dict[str, Any]]:
        observations, info = self.env.reset(**arguments)
        return self.memory.encode(observations), info

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        if "final_obs" in info:
            info["final_obs"] = self._encode_final(observations, info)
        return self.memory.encode(observations), rewards, terminated, truncated, info

    def _encode_final(self, observations: Mapping[str, Array], info: dict[str, Any]) -> Array:
        final, ended = info["final_obs"], info["_final_obs"]
        if isinstance(final, Mapping):  # tensors, which cover every environment
            return self.memory.encode(final)
        merged = {key: value.copy() for key, value in observations.items()}
        for key, value in merged.items():
            value[ended] = [each[key] for each in final[ended]]
        result, encoded = np.full(len(ended), None), self.memory.encode(merged)
        for row in np.flatnonzero(ended):
            result[row] = encoded[row]
        return result

    def action_masks(self) -> Array:
        """Return the legal actions as bool [N, A]."""
        env: Any = self.unwrapped
        return env.action_masks()

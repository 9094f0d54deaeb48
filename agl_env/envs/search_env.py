"""The single Gymnasium environment."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from agl_env.core.simulator import State
from agl_env.core.tasks import TaskProtocol
from agl_env.envs.backend import METADATA, EnvBackend
from agl_env.errors import AGLError
from agl_env.interfaces import Dataset

type Observation = dict[str, np.ndarray]


class SearchEnv(gym.Env[Observation, np.int64]):
    """Find the grid cell that a cue shows, observing one aerial patch at a time.

    Actions are the values of `Action`: up, right, down, left. An off-grid action is masked; if it
    is taken, the agent stays in its cell and loses a move. Observations hold `patch`, `cue`,
    `position`, `steps_left`, `action_mask`, and `match` if there is a matcher. The reward is the
    sum of the `reward` terms, which `info["rewards"]` lists. An episode terminates on entering the
    goal or after `budget` moves; its last `info` holds `is_success` and `distance`.

    Args:
        dataset: A dataset name, a path, "module:Class" or a `Dataset`.
        root: The dataset's image or directory.
        split: "train", "val", "test" or "all". Default: "train", or "all" if that is empty.
        grid: The grid size K, from 2 to 50.
        budget: The move budget B, from 1 to 1000. Default: the published budget for `grid`.
        protocol: The task distribution: a name, start-goal distances, or start-by-goal weights as
            a matrix, a callable of the grid tables, a .npy or .csv file, or "module:attribute".
        stop_action: Add action 4, which declares the current cell and ends the episode. Only a
            correct declaration succeeds, and one may follow the last move.
        cue: "aerial", "ground", "text" or "drone".
        gap: The fraction of a cell's side that its patch omits, in [0, 1).
        perturbation: "none", "field", or terms such as "shift=0.1,rotation=30".
        encoder: The patch encoder. None selects uint8 pixel observations.
        goal_encoder: The cue encoder. Default: `encoder`.
        matcher: A matcher, whose evidence is the `match` observation.
        reward: A reward term, a list of terms, or names joined by "+".
        patch_size: The side of pixel observations.
        scene_size: Tile the user's images into scenes with this side, in pixels.
        bands: 1-based band numbers of the user's images: red, green and blue, or one grey band.
        render_mode: "rgb_array" or "ansi".

    Raises:
        AGLError: An argument is invalid, or the split has no usable scenes.
    """

    metadata = METADATA

    def __init__(
        self,
        *,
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
        )
        self.simulator, self.render_mode = self.backend.simulator, render_mode
        self.observation_space = self.backend.observation_space
        self.action_space = gym.spaces.Discrete(self.simulator.grid.action_count)
        self.route: list[int] = []
        self._state: State | None = None

    @property
    def state(self) -> State:
        """The ground truth of the episode, for rewards and labels."""
        if self._state is None:
            raise AGLError("there is no episode yet; call reset() first")
        return self._state

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Start an episode. `options` may fix `scene` (an index or an ID), `start` and `goal`."""
        super().reset(seed=seed)
        task = self.backend.sample_tasks(self.np_random, options)
        self.route = []
        return self._enter_state(self.simulator.create_state(*task)), {}

    def step(self, action: np.int64) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """Apply one action.

        Raises:
            AGLError: `action` is not in the action space, or the episode has terminated.
        """
        before = self.state
        if not before.left:
            raise AGLError("the episode has ended; call reset() before the next step()")
        if np.shape(action) or action not in range(self.simulator.grid.action_count):
            valid = "3 (up, right, down, left)"
            if self.simulator.stop_action:
                valid = "4 (up, right, down, left, stop)"
            raise AGLError(f"action must be 0 to {valid}, got {action!r}")
        move = int(action)
        after = self.simulator.step(before, move)
        transition = self.backend.create_transition(before, move, after)
        terms = self.backend.reward(transition)
        info: dict[str, Any] = {"rewards": terms}
        if terminated := not after.left:
            info.update(is_success=bool(transition.success), distance=int(after.distance))
        return self._enter_state(after), float(sum(terms.values())), terminated, False, info

    def _enter_state(self, state: State) -> Observation:
        self._state = state
        self.route.append(int(state.cell))
        # Scalar indexing returns views of the shared tables, which the caller might modify.
        return {name: view.copy() for name, view in self.simulator.get_observation(state).items()}

    def action_masks(self) -> np.ndarray:
        """Return the legal actions as bool [A], for `MaskablePPO`."""
        return self.simulator.get_action_mask(self.state).copy()

    def render(self) -> Any:
        """Return an RGB frame or a text diagram of the route, according to `render_mode`."""
        return self.backend.render(self.state.target, self.route)

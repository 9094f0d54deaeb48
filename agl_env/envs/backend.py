"""Construction, spaces, reset options and rendering that both environments share."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from agl_env.core.feature_tables import FeatureTables, load_scenes
from agl_env.core.grid import get_grid
from agl_env.core.simulator import SearchSimulator, State
from agl_env.core.tasks import TaskProtocol, resolve_budget, resolve_distances
from agl_env.data.datasets.catalog import open_dataset
from agl_env.data.perturbation import Perturbation
from agl_env.data.scene import SPLITS
from agl_env.envs import rendering
from agl_env.errors import AGLError, build_name_error
from agl_env.features.extractor import FeatureExtractor
from agl_env.interfaces import Dataset
from agl_env.rewards import Transition, build_environment_reward
from agl_env.utils.arrays import Array

if TYPE_CHECKING:
    import torch

RENDER_MODES = ("rgb_array", "ansi")
METADATA = {"render_modes": list(RENDER_MODES), "render_fps": 2}
RESET_OPTIONS = ("scene", "start", "goal")


class LazyObservation(Mapping[str, Array]):
    """The observation of a state, which is looked up only if a reward term reads it."""

    def __init__(self, simulator: SearchSimulator, state: State) -> None:
        self._simulator, self._state = simulator, state

    @cached_property
    def _values(self) -> dict[str, Array]:
        values = self._simulator.get_observation(self._state)
        # One episode gets views of the shared tables, which the term might modify.
        return values if self._state.cell.ndim else {k: view.copy() for k, view in values.items()}

    def __getitem__(self, key: str) -> Array:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


class EnvBackend:
    """The simulator, reward and observation space. See `SearchEnv` for the arguments."""

    def __init__(
        self,
        *,
        dataset: str | Path | Dataset,
        root: str | Path | None,
        split: str | None,
        grid: int,
        budget: int | None,
        protocol: TaskProtocol,
        stop_action: bool,
        cue: str,
        gap: float,
        perturbation: str,
        encoder: Any,
        goal_encoder: Any,
        matcher: Any,
        reward: Any,
        patch_size: int,
        scene_size: int | None,
        bands: Sequence[int] | None,
        render_mode: str | None,
        device: torch.device | None = None,
    ) -> None:
        # Validate the arguments before any image is encoded.
        get_grid(grid, stop_action)
        resolve_distances(protocol, grid)
        budget = resolve_budget(grid, budget)
        Perturbation.parse(perturbation)
        if render_mode not in (None, *RENDER_MODES):
            raise build_name_error("render_mode", render_mode, RENDER_MODES)
        if split not in (None, *SPLITS):
            raise build_name_error("split", split, SPLITS)
        self.render_mode, self.reward = render_mode, build_environment_reward(reward)
        extractor = FeatureExtractor.build_feature_extractor(
            encoder, goal_encoder, matcher, patch_size
        )
        extractor.check_cue_kind(cue)
        if device is not None:
            extractor.to(device)

        self.dataset = source = open_dataset(dataset, root, scene_size, bands=bands)
        self.split = split
        scenes = load_scenes(source, split or "train", grid, cue, gap, perturbation)
        if not scenes and split is None:
            scenes = load_scenes(source, "all", grid, cue, gap, perturbation)
        if not scenes:
            raise AGLError(f"{source.name} has no {split or 'usable'} scenes; try split='all'")
        tables = FeatureTables(scenes, grid, cue, extractor)
        self.simulator = SearchSimulator(tables, protocol, budget, stop_action)
        self.observation_space = self._build_observation_space()
        if device is not None:
            self.simulator = SearchSimulator(tables.to(device), protocol, budget, stop_action)

    def _build_observation_space(self) -> spaces.Space[Any]:
        state = self.simulator.sample_state(np.random.default_rng(0))
        float_max = float(np.finfo(np.float32).max)  # environment checkers reject infinite bounds
        bounds = {"position": (0, 1), "steps_left": (0, self.simulator.max_steps)}
        subspaces: dict[str, spaces.Space] = {}
        for name, value in self.simulator.get_observation(state).items():
            dtype_bounds = (0, 255) if value.dtype == np.uint8 else (-float_max, float_max)
            low, high = bounds.get(name, dtype_bounds)
            subspaces[name] = (
                spaces.MultiBinary(len(value))
                if name == "action_mask"
                else spaces.Box(low, high, value.shape, value.dtype.type)
            )
        return spaces.Dict(subspaces)

    def create_transition(self, before: State, action: Array, after: State) -> Transition:
        """Return the argument of the reward terms."""
        simulator = self.simulator
        if not self.reward.has_user_terms:
            return Transition(simulator.grid, before, action, after)
        observations = LazyObservation(simulator, before), LazyObservation(simulator, after)
        return Transition(simulator.grid, before, action, after, None, *observations)

    def sample_tasks(
        self, rng: np.random.Generator, options: Mapping | None, count: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draw tasks from the protocol, conditioned on reset options.

        Args:
            rng: The source of randomness.
            options: May fix `scene` (an index or an ID), `start` and `goal`.
            count: The number of tasks; None draws one, as scalars.

        Returns:
            The target indices and the start cells.

        Raises:
            AGLError: An option is unknown or invalid, or no task satisfies the options.
        """
        tasks = self.simulator.tasks
        if not options:
            return tasks.sample_tasks(rng, count)
        for name in options.keys() - RESET_OPTIONS:
            raise build_name_error("reset option", name, RESET_OPTIONS)
        grid, targets = tasks.grid, tasks.targets
        scene, start, goal = (options.get(name) for name in RESET_OPTIONS)
        for name, cell in (("start", start), ("goal", goal)):
            if cell is not None and (np.ndim(cell) or cell not in range(grid.cells)):
                raise AGLError(f"{name} must be a cell from 0 to {grid.cells - 1}, got {cell!r}")

        allowed = np.ones(len(targets.goal), bool)
        if scene is not None:
            allowed &= targets.scene == self._find_scene_index(scene)
        if goal is not None:
            allowed &= targets.goal == int(goal)
        if start is None:
            weight = tasks.weight * allowed
        elif goal is None:
            start_probability = tasks.compute_start_probability(int(start), targets.goal)
            weight = allowed * tasks.weight * start_probability
        else:  # an explicit pair need not be at one of the protocol's distances
            weight = 1.0 * (allowed & (targets.goal != int(start)))[None]
        if not weight.any():
            raise AGLError(
                f"no task has {dict(options)}; start and goal must differ, the goal must have a "
                "cue, and a start or a goal given alone must fit the protocol"
            )
        flat_index = rng.choice(weight.size, count, p=weight.ravel() / weight.sum())
        if start is None:
            return tasks.decode_task(flat_index, rng.random(count))
        target = np.remainder(flat_index, weight.shape[1])
        return target, target * 0 + int(start)

    def _find_scene_index(self, scene: int | str) -> int:
        ids = [each.id for each in self.simulator.tables.scenes]
        if np.ndim(scene) or (scene not in ids and scene not in range(len(ids))):
            raise AGLError(
                f"scene must be a scene ID or an index from 0 to {len(ids) - 1}, got {scene!r}"
            )
        return ids.index(scene) if scene in ids else int(scene)

    def render(self, target: int, route: Sequence[int]) -> np.ndarray | str | None:
        """Render one episode in `render_mode`, given its target index and visited cells."""
        targets = self.simulator.tasks.targets
        size, goal = targets.size, int(targets.goal[target])
        if self.render_mode != "rgb_array":
            return rendering.format_diagram(size, route, goal) if self.render_mode else None
        scene = self.simulator.tables.scenes[targets.scene[target]]
        window = rendering.render_window(scene, targets.corner[target], size)
        return rendering.draw_route(window, size, route, goal)

"""Batched state transitions: the single definition of an environment step.

The code uses only operations that NumPy and torch share, so it runs one episode (NumPy scalars),
an array of episodes, or tensors with any leading dimensions. On tensors, shapes are static and
nothing synchronises with the host. States are immutable: no method writes to its arguments.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from agl_env.core.feature_tables import FeatureTables
from agl_env.core.grid import STOP_ACTION, Grid, get_device_grid, get_grid
from agl_env.core.tasks import Targets, TaskDistribution, TaskProtocol, resolve_budget
from agl_env.utils.arrays import Array, copy_to_device, get_namespace, match_array_backend


class State(NamedTuple):
    """The ground truth of a batch of episodes, which agents do not observe.

    Attributes:
        target: int64 [...], the index into `Targets`.
        goal: int64 [...], the goal cell.
        start: int64 [...], the start cell.
        cell: int64 [...], the agent's cell.
        distance: int64 [...], the distance from `cell` to `goal`.
        least: int64 [...], the minimum of `distance` so far.
        left: int64 [...], the remaining steps; 0 once the episode has terminated. With the
            stop action, it counts the declaration as well as the moves.
        visited: bool [..., cells].
    """

    target: Array
    goal: Array
    start: Array
    cell: Array
    distance: Array
    least: Array
    left: Array
    visited: Array

    def where(self, condition: Array, other: State) -> State:
        """Return this state where `condition` [...] is true and `other` elsewhere."""
        xp = get_namespace(self.cell)
        masks = [*[condition] * (len(self) - 1), condition[..., None]]  # the last is for `visited`
        return State._make(xp.where(*each) for each in zip(masks, self, other, strict=True))

    def replace_rows(self, rows: Array, replacement: State) -> State:
        """Return a copy whose episodes at the indices `rows` [M] are those of `replacement` [M]."""
        xp = get_namespace(self.cell)
        result = State._make(xp.asarray(field, copy=True) for field in self)
        for field, values in zip(result, replacement, strict=True):
            field[rows] = values
        return result


@dataclass(frozen=True, eq=False)
class TaskSpec:
    """What an agent may know before an episode. Instances hash by identity, for use as cache keys.

    Attributes:
        grid: The grid size K.
        budget: The move budget B.
        prior: [start, goal], the probability of each pair of cells; sums to 1.
        stop_action: Whether only a correct declaration, with `STOP_ACTION`, succeeds.
    """

    grid: int
    budget: int
    prior: np.ndarray
    stop_action: bool = False

    @property
    def max_steps(self) -> int:
        """The longest episode: B moves, and the declaration if there is a stop action."""
        return self.budget + self.stop_action

    def get_cell(self, position: Array) -> Array:
        """Convert `position` observations [..., 2] to cell indices [...]."""
        xp = get_namespace(position)
        coordinates = xp.asarray((position * (self.grid - 1)).round(), dtype=xp.int64)
        return coordinates[..., 0] * self.grid + coordinates[..., 1]


class GridSimulator:
    """Episode dynamics without observations, so no image has to be encoded.

    Args:
        targets: The targets that tasks are drawn from.
        protocol: The task protocol.
        budget: The move budget B; None selects the default for the grid size.
        grid: Geometry tables, whose array library and device the states share, and which define
            the actions. Default: NumPy, without the stop action.

    Attributes:
        max_steps: As in `TaskSpec`.
    """

    def __init__(
        self,
        targets: Targets,
        protocol: TaskProtocol = "standard",
        budget: int | None = None,
        grid: Grid | None = None,
    ) -> None:
        self.grid = grid or get_grid(targets.size)
        self.tasks = TaskDistribution(targets, protocol)
        self.budget = resolve_budget(self.grid.size, budget)
        self.stop_action = self.grid.stop_action
        self.max_steps = self.budget + self.stop_action
        self._goals = match_array_backend(targets.goal, self.grid.moves)
        self._is_stop = match_array_backend(
            np.arange(self.grid.action_count) == STOP_ACTION, self._goals
        )
        self._device_tasks = self.tasks
        if get_namespace(self._goals) is not np:
            self._device_tasks = copy_to_device(self.tasks, self._goals.device)

    @cached_property
    def task_spec(self) -> TaskSpec:
        """The specification that `Agent.reset` receives."""
        return TaskSpec(self.grid.size, self.budget, self.tasks.prior, self.stop_action)

    def create_state(self, target: Array, start: Array) -> State:
        """Start episodes from `target` indices and `start` cells [...], copied to the device."""
        target = match_array_backend(target, self._goals)
        cell = match_array_backend(start, self._goals)
        goal = self._goals[target]
        distance = self.grid.distance[cell, goal]
        left = cell * 0 + self.max_steps
        return State(target, goal, cell, cell, distance, distance, left, self.grid.only[cell])

    def sample_state(self, rng: np.random.Generator, count: int | None = None) -> State:
        """Start `count` random episodes, or one as scalars. Tasks are drawn on the host."""
        return self.create_state(*self.tasks.sample_tasks(rng, count))

    def create_random_state(self, uniform: Array) -> State:
        """Start random episodes on the device, from the same distribution as `sample_state`.

        Args:
            uniform: float64 [..., 2] in [0, 1). If it is on the simulator's device, the call
                neither synchronises with the host nor copies from it.

        Returns:
            A state with leading dimensions [...].
        """
        uniform = match_array_backend(uniform, self._goals)
        return self.create_state(*self._device_tasks.select_tasks(uniform))

    def get_action_mask(self, state: State) -> Array:
        """Return the legal actions, bool [..., A]. After B moves only the stop action is legal."""
        legal = self.grid.legal[state.cell]
        return legal & ((state.left > 1)[..., None] | self._is_stop) if self.stop_action else legal

    def step(self, state: State, action: Array) -> State:
        """Apply `action` [...] and return the next state.

        An illegal action keeps the cell and costs a step. A terminated episode is unchanged.
        `Grid.is_success` gives the outcome of an episode that terminates.
        """
        target, goal, start, cell, _, least, left, visited = state
        active = left > 0
        can_move = left > 1 if self.stop_action else active
        cell = cell + can_move * (self.grid.moves[cell, action] - cell)
        distance = self.grid.distance[cell, goal]
        least = least - 1 * (distance < least)  # a move changes the distance by at most 1
        continues = action != STOP_ACTION if self.stop_action else distance > 0
        left = (left - 1) * (active & continues)
        visited = visited | self.grid.only[cell]
        return State(target, goal, start, cell, distance, least, left, visited)


class SearchSimulator(GridSimulator):
    """Episode dynamics with observations, on the array library and device of `tables`."""

    def __init__(
        self,
        tables: FeatureTables,
        protocol: TaskProtocol = "standard",
        budget: int | None = None,
        stop_action: bool = False,
    ) -> None:
        grid = get_grid(tables.grid.size, stop_action)
        if get_namespace(tables.goal) is not np:
            grid = get_device_grid(grid.size, grid.stop_action, tables.goal.device)
        super().__init__(tables.targets, protocol, budget, grid)
        self.tables = tables
        steps_left = np.arange(self.max_steps + 1, dtype=np.float32)[:, None]
        self._steps_left = match_array_backend(steps_left, self._goals)

    def get_observation(self, state: State) -> dict[str, Array]:
        """Look up the observation, which reveals neither the goal cell nor an unvisited patch.

        Returns:
            `patch` and `cue` [..., D], `position` [..., 2], `steps_left` [..., 1], `action_mask`
            [..., A], and `match` [..., E] if there is a matcher.
        """
        tables, target, cell = self.tables, state.target, state.cell
        observation = {
            "patch": tables.patches[tables.get_patch_index(target, cell)],
            "cue": tables.cues[tables.cue[target]],
            "position": self.grid.position[cell],
            "steps_left": self._steps_left[state.left],
            "action_mask": self.grid.mask[cell],
        }
        if self.stop_action:
            observation["action_mask"] = observation["action_mask"] * self.get_action_mask(state)
        if tables.extractor.matcher is not None:
            observation["match"] = tables.get_evidence(target, cell)
        return observation

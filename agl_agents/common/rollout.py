"""Run agents on a list of tasks, in chunks of bounded memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from agl_agents.agent import Agent, Learner
from agl_env.core.grid import STOP_ACTION
from agl_env.core.simulator import SearchSimulator, State
from agl_env.core.tasks import TaskList
from agl_env.errors import AGLError
from agl_env.interfaces import is_goal_observer
from agl_env.training.cohort import split_by_device
from agl_env.training.stacking import stack_modules
from agl_env.utils.arrays import Array, convert_to_numpy, is_integer_array

CHUNK_STEPS = {"cpu": 20_000, "cuda": 2_000_000}  # episodes x budget in one chunk
MIN_CHUNK_EPISODES = 64
VALIDATION_EPISODES = 8000


@dataclass
class Episodes:
    """N finished episodes, as host arrays.

    Attributes:
        scene: The index into the scenes of the feature tables.
        corner: The lattice cell at the window's top left.
        goal: The goal cell.
        route: [N, B + 1] grid cells; the last repeats after termination.
        initial: The initial distance C.
        final: The final distance.
        weight: The task weights, which sum to 1.
        success: bool. With the stop action, it also requires a declaration.
        move_count: The number of moves, which excludes a declaration.
        confidence: The agent's `confidence` at its last step. NaN if it has none; None without the
            stop action.
    """

    scene: np.ndarray
    corner: np.ndarray
    goal: np.ndarray
    route: np.ndarray
    initial: np.ndarray
    final: np.ndarray
    weight: np.ndarray
    success: Array = None
    move_count: Array = None
    confidence: Array = None

    def __post_init__(self) -> None:
        # Without the stop action the route determines these, so stored routes may omit them.
        if self.success is None:
            self.success = self.final == 0
        if self.move_count is None:
            self.move_count = (self.route[..., :-1] != self.goal[:, None]).sum(1)

    @property
    def sr(self) -> float:
        """The weighted success rate."""
        return float(self.weight @ self.success)

    @property
    def sg(self) -> float:
        """The weighted mean final distance."""
        return float(self.weight @ self.final)


class ChunkResult(NamedTuple):
    """N episodes, on the simulator's device.

    Attributes:
        route: int16 [N, B + 1].
        is_valid: A scalar: whether every action was in range.
        declarations: With the stop action, the last three fields of `Episodes`; else empty.
    """

    route: Tensor
    is_valid: Tensor
    declarations: dict[str, Tensor]


def iterate_states(agent: Agent, simulator: SearchSimulator, state: State) -> Iterator[State]:
    """Yield the states of `iterate_steps`."""
    return (after for _, after in iterate_steps(agent, simulator, state))


def iterate_steps(
    agent: Agent, simulator: SearchSimulator, state: State
) -> Iterator[tuple[Tensor, State]]:
    """Yield each action and the state after it. Off the CPU, this does not synchronise.

    An episode in which the agent returned an action out of range gets a negative `left`.

    Raises:
        AGLError: If `act` returns the wrong shape or dtype.
    """
    device, is_invalid = state.cell.device, torch.zeros_like(state.cell, dtype=torch.bool)
    for move in range(simulator.max_steps):
        with torch.no_grad():
            observations = simulator.get_observation(state)
            if is_goal_observer(agent):
                observations["goal"] = simulator.grid.position[state.goal]
            if move == 0:
                agent.reset(observations, simulator.task_spec)
            action = torch.as_tensor(agent.act(observations), device=device)
        action_count = observations["action_mask"].shape[-1]
        if action.shape != state.cell.shape or not is_integer_array(action):
            raise _build_action_error(agent, simulator)
        valid_action = action.long().clamp(0, action_count - 1)
        is_invalid |= valid_action != action
        state = simulator.step(state, valid_action)
        yield valid_action, state._replace(left=state.left.masked_fill(is_invalid, -1))
        if device.type == "cpu" and not state.left.any():
            return


def _build_action_error(agent: Agent, simulator: SearchSimulator) -> AGLError:
    last_action = simulator.grid.action_count - 1
    return AGLError(
        f"{type(agent).__name__}.act must return one integer from 0 to {last_action} per episode"
    )


def run_chunk(agent: Agent, simulator: SearchSimulator, state: State) -> ChunkResult:
    """Run episodes from `state` to their end. Off the CPU, this does not synchronise."""
    cells, declarations = [state.cell], {}
    if simulator.stop_action:
        declarations = {
            "success": torch.zeros_like(state.cell, dtype=torch.bool),
            "move_count": torch.zeros_like(state.cell),
            "confidence": torch.full_like(state.cell, torch.nan, dtype=torch.float32),
        }
    for action, after in iterate_steps(agent, simulator, state):
        if declarations:
            active = state.left > 0
            declarations["success"] |= active & simulator.grid.is_success(action, after.distance)
            declarations["move_count"] += (state.left > 1) & (action != STOP_ACTION)
            confidence = getattr(agent, "confidence", None)
            if isinstance(confidence, Tensor) and confidence.shape == active.shape:
                declarations["confidence"] = confidence.where(active, declarations["confidence"])
        cells.append((state := after).cell)
    cells += cells[-1:] * (simulator.budget + 1 - len(cells))
    route = torch.stack(cells[: simulator.budget + 1], 1).short()
    return ChunkResult(route, (state.left >= 0).all(), declarations)


def _run_stack(
    agent: Agent, trial_count: int, simulator: SearchSimulator, tasks: TaskList
) -> Iterator[dict[str, np.ndarray]]:
    """Yield the routes and declarations of each trial, for a stack of `trial_count` agents."""
    chunk_steps = CHUNK_STEPS[simulator.tables.goal.device.type]
    chunk_size = max(chunk_steps // (simulator.budget * trial_count), MIN_CHUNK_EPISODES)
    fields: dict[str, np.ndarray] = {}  # [T, N, ...]
    for first in range(0, len(tasks.start), chunk_size):
        chunk = slice(first, first + chunk_size)
        target, start = (np.tile(each[chunk], trial_count) for each in (tasks.target, tasks.start))
        result = run_chunk(agent, simulator, simulator.create_state(target, start))
        if not result.is_valid:
            raise _build_action_error(agent, simulator)
        for name, tensor in {"route": result.route, **result.declarations}.items():
            values = convert_to_numpy(tensor.unflatten(0, (trial_count, -1)))
            if name not in fields:
                shape = (trial_count, len(tasks.start), *values.shape[2:])
                fields[name] = np.empty(shape, values.dtype)
            fields[name][:, chunk] = values
    for trial in range(trial_count):
        yield {name: values[trial] for name, values in fields.items()}


def _is_stackable(agents: Sequence[Any]) -> bool:
    keys = {
        (type(agent), agent.get_batch_key(agent.settings) if isinstance(agent, Learner) else None)
        for agent in agents
    }
    return len(keys) == 1 and keys.pop()[1] is not None


def run_episodes_batch(
    agents: Sequence[Any], simulator: SearchSimulator, tasks: TaskList
) -> list[Episodes]:
    """Run each agent on all `tasks`. Learners with one batch key run as a single stack.

    Args:
        agents: On the simulator's device.
        simulator: Over tables of tensors; see `FeatureTables.to`.
        tasks: The tasks and their weights.

    Raises:
        AGLError: If an agent returns invalid actions.
    """
    groups: list[Sequence[Any]] = [[agent] for agent in agents]
    if len(agents) > 1 and _is_stackable(agents):
        groups = split_by_device(agents, simulator.tables.goal.device)
    targets, distance = simulator.tables.targets, simulator.tasks.grid.distance
    goal = targets.goal[tasks.target]
    common = {
        "scene": targets.scene[tasks.target],
        "corner": targets.corner[tasks.target],
        "goal": goal,
        "initial": distance[tasks.start, goal],
        "weight": tasks.weight,
    }
    return [
        Episodes(**common, **fields, final=distance[fields["route"][:, -1], goal])
        for group in groups
        for fields in _run_stack(stack_modules(group), len(group), simulator, tasks)
    ]


def run_episodes(agent: Agent, simulator: SearchSimulator, tasks: TaskList) -> Episodes:
    """Run one agent on all `tasks`; see `run_episodes_batch`."""
    return run_episodes_batch([agent], simulator, tasks)[0]


def validate_agents(agents: Sequence[Agent], simulator: SearchSimulator) -> list[dict[str, float]]:
    """Return each agent's metadata for a `Round`, by which its stage selects the best weights."""
    tasks = simulator.tasks.enumerate_tasks(VALIDATION_EPISODES)
    return [
        {"score": episodes.sr, "sr": episodes.sr, "sg": episodes.sg}
        for episodes in run_episodes_batch(agents, simulator, tasks)
    ]


def validate_agent(agent: Agent, simulator: SearchSimulator) -> dict[str, float]:
    """`validate_agents` for one agent."""
    return validate_agents([agent], simulator)[0]

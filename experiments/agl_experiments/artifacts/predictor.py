"""Drive Gymnasium environments with an agent, whose batch of episodes must start together."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from agl_agents.agent import Agent, Learner
from agl_env.core.grid import STOP_ACTION
from agl_env.core.simulator import TaskSpec
from agl_env.errors import AGLError
from agl_env.utils.arrays import convert_to_numpy

COMMON_KEYS = ("position", "steps_left", "action_mask")


@dataclass
class EpisodeGroup:
    """The episodes that started at one step, with their own copy of the agent's memory.

    Attributes:
        agent: A shallow copy, which shares the weights.
        max_steps: Their first `steps_left`.
        rows: [M], their environments.
        observations: Their last observations [M, ...]; `steps_left` is 0 for one that has ended.
    """

    agent: Agent
    max_steps: int
    rows: Tensor
    observations: dict[str, Tensor]


class Predictor:
    """Tracks the episode of each environment by its `steps_left`.

    Args:
        agent: The agent, on `device`.
        device: Where it computes.
        get_task_spec: Maps the budget and whether there is a stop action to the task.
    """

    def __init__(
        self, agent: Agent, device: torch.device, get_task_spec: Callable[[int, bool], TaskSpec]
    ) -> None:
        self.agent, self.device, self.get_task_spec = agent, device, get_task_spec
        self.groups: list[EpisodeGroup] = []
        self.env_count = 0

    @torch.no_grad()
    def predict(self, observation: Mapping[str, Any]) -> Any:
        """See `LoadedAgent.predict`."""
        self._check_observation(observation)
        reference = observation["steps_left"]
        is_single = np.ndim(reference) == 1
        batch = {key: torch.as_tensor(x, device=self.device) for key, x in observation.items()}
        batch = {key: x[None] for key, x in batch.items()} if is_single else batch
        steps_left = batch["steps_left"][:, 0]
        if len(steps_left) != self.env_count:
            self.groups, self.env_count = [], len(steps_left)

        is_start, groups = steps_left > 0, []
        for group in self.groups:
            previous, current = group.observations["steps_left"][:, 0], steps_left[group.rows]
            if ((current == previous) & (current > 0) & (current < group.max_steps)).any():
                raise AGLError("predict got an observation twice; call it once for each step")
            continues = (current == previous - 1) & (current > 0)
            if continues.any():
                for key, last in group.observations.items():
                    mask = continues.view(-1, *[1] * (last.ndim - 1))
                    ended = torch.zeros_like(last) if key == "steps_left" else last
                    group.observations[key] = batch[key][group.rows].where(mask, ended)
                is_start[group.rows[continues]] = False
                groups.append(group)
        for step_count in steps_left[is_start].unique().long().tolist():
            rows = (is_start & (steps_left == step_count)).nonzero()[:, 0]
            group = EpisodeGroup(
                copy(self.agent), step_count, rows, {key: x[rows] for key, x in batch.items()}
            )
            stop_action = batch["action_mask"].shape[1] > STOP_ACTION
            task_spec = self.get_task_spec(step_count - stop_action, stop_action)
            _check_positions(group.observations["position"], task_spec.grid)
            group.agent.reset(dict(group.observations), task_spec)
            groups.append(group)
        self.groups = groups

        actions = torch.zeros_like(steps_left, dtype=torch.long)
        for group in groups:
            chosen = torch.as_tensor(group.agent.act(dict(group.observations)), device=self.device)
            is_running = group.observations["steps_left"][:, 0] > 0
            actions[group.rows[is_running]] = chosen.long()[is_running]
        if is_single:
            return int(actions[0])
        is_tensor = isinstance(reference, Tensor)
        return actions.to(reference.device) if is_tensor else convert_to_numpy(actions)

    def _check_observation(self, observation: Any) -> None:
        name = type(self.agent).__name__
        if not isinstance(observation, Mapping) or not observation.keys() >= set(COMMON_KEYS):
            raise AGLError(
                f"agent {name} needs the dict observation of an AGL environment without "
                f"observation wrappers, got {type(observation).__name__}"
            )
        batch_dimensions = np.ndim(observation["steps_left"]) - 1
        for key, size in self.agent.sizes.items() if isinstance(self.agent, Learner) else ():
            shape = tuple(observation[key].shape[batch_dimensions:]) if key in observation else None
            if shape != (size,):
                raise AGLError(
                    f"agent {name} expects the observation {key} with shape {(size,)}, got "
                    f"{shape}; create the environment with its make_env"
                )


def _check_positions(position: Tensor, grid: int) -> None:
    coordinates = position * (grid - 1)
    if (coordinates - coordinates.round()).abs().max() > 1e-3:
        raise AGLError(f"the positions are not cells of a {grid}x{grid} grid; call set_env(env)")

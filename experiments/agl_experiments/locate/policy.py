"""Run a loaded agent on images that arrive one at a time, without a simulator."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from agl_agents.belief.agent import Belief
from agl_env.core.grid import ACTION_COUNT, get_grid
from agl_env.core.simulator import TaskSpec
from agl_env.errors import AGLError
from agl_env.interfaces import is_goal_observer
from agl_experiments.artifacts.loaded_agent import LoadedAgent


@lru_cache(maxsize=4)
def _build_task_spec(shape: tuple[int, int], budget: int, stop_action: bool) -> TaskSpec:
    """Return the task on the smallest square grid, whose cells outside `shape` hold no goal."""
    grid = get_grid(max(shape))
    is_inside = (grid.row < shape[0]) & (grid.column < shape[1])
    prior = np.outer(is_inside, is_inside) & (stop_action | ~grid.only)
    return TaskSpec(grid.size, budget, prior / prior.sum(), stop_action)


class Policy:
    """One episode of an agent on a grid of `shape`, which need not be square.

    Args:
        model: The agent. It holds the episode's state, so it serves one `Policy` at a time.
        cue: An image or a text, as the agent's encoders take it.
        kind: The cue's kind.
        shape: Rows and columns.
        budget: The number of moves.
        stop_action: Whether the agent may declare. Otherwise it treats visited cells as wrong.

    Raises:
        AGLError: The agent needs the goal's position, or was trained on other features.
    """

    def __init__(
        self,
        model: LoadedAgent,
        cue: np.ndarray | str,
        kind: str,
        shape: tuple[int, int],
        budget: int,
        stop_action: bool,
    ) -> None:
        extractor = model.extractor
        if is_goal_observer(model.agent):
            raise AGLError(f"{model.config.agent} is told the goal, so it cannot locate a cue")
        spaces = extractor.encoder.space("aerial"), extractor.goal_encoder.space(kind)
        if model.spaces not in (None, spaces):
            raise AGLError(
                f"the model was trained on features of {' and '.join(model.spaces or ())}, but "
                f"{kind} cues give {' and '.join(spaces)}; use a run trained with --cue {kind}"
            )
        self.model, self.kind, self.shape = model, kind, shape
        self.task_spec = _build_task_spec(shape, budget, stop_action)
        self.grid = get_grid(max(shape), stop_action)
        self.step_count = 0
        items = [cue] if isinstance(cue, str) or kind == "ground" else cue[None]
        self.cue = self._upload(extractor.goal_encoder.encode(items, kind)).float()
        if extractor.matcher is not None:
            self.cue_description = self._upload(extractor.matcher.describe(items, kind))

    def select_action(self, row: int, column: int, image: np.ndarray) -> int:
        """Show the agent the image of its cell, and return its action."""
        observations = self._build_observations(row, column, image)
        return int(self.model.agent.act(observations)[0])

    def observe_patch(self, row: int, column: int, image: np.ndarray) -> None:
        """Update a `Belief` agent's posterior with the image of any cell, without planning."""
        assert isinstance(self.model.agent, Belief)
        self.model.agent.observe(self._build_observations(row, column, image))

    def get_posterior(self) -> np.ndarray | None:
        """Return the agent's posterior [rows, columns], or None if it keeps none."""
        posterior = getattr(self.model.agent, "posterior", None)
        if posterior is None:
            return None
        square = torch.as_tensor(posterior)[0].reshape(self.grid.size, -1).double().cpu().numpy()
        inside = square[: self.shape[0], : self.shape[1]] + 1e-12
        return inside / inside.sum()

    def _build_observations(self, row: int, column: int, image: np.ndarray) -> dict[str, Tensor]:
        extractor, grid = self.model.extractor, self.grid
        cell = row * grid.size + column
        destinations = grid.moves[cell]
        mask = (grid.row[destinations] < self.shape[0]) & (
            grid.column[destinations] < self.shape[1]
        )
        mask[:ACTION_COUNT] &= self.step_count < self.task_spec.budget
        steps_left = max(self.task_spec.max_steps - self.step_count, 1)
        observations = {
            "patch": self._upload(extractor.encoder.encode(image[None], "aerial")).float(),
            "cue": self.cue,
            "position": self._upload(grid.position[[cell]]),
            "steps_left": self._upload([[steps_left]]).float(),
            "action_mask": self._upload(grid.mask[[cell]] * mask),
        }
        if extractor.matcher is not None:
            patch = self._upload(extractor.matcher.describe(image[None], "aerial"))
            match = extractor.matcher.compare(self.cue_description, patch, self.kind)
            observations["match"] = match.float()
        if self.step_count == 0:
            self.model.agent.reset(observations, self.task_spec)
        self.step_count += 1
        return observations

    def _upload(self, values: Any) -> Tensor:
        return torch.tensor(values, device=self.model.device)

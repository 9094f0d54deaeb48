"""The remaining budget and the grid size as inputs, for agents that train on several of each."""

import torch
from torch import Tensor

from agl_agents.agent import Observations
from agl_agents.common.state_encoder import RestartableEncoder
from agl_env.core.simulator import TaskSpec

CONTEXT_KEY, CONTEXT_SIZE = "context", 6


def add_context(observations: Observations, grid_size: int) -> dict[str, Tensor]:
    """Return `observations` with `CONTEXT_KEY` [..., CONTEXT_SIZE], bounded for any K and B."""
    steps = observations["steps_left"]
    decays = [(-steps / scale).exp() for scale in (2, 6, 20)]
    coverage = (2 * steps / grid_size**2).tanh()
    cell_size = torch.full_like(steps, 5 / grid_size)
    context = torch.cat([*decays, coverage, cell_size, (steps / grid_size / 2).tanh()], -1)
    return {**observations, CONTEXT_KEY: 4 * context - 2}


class ContextEncoder:
    """Gives the context to `encoder`, and appends it to that encoder's states."""

    def __init__(self, encoder: RestartableEncoder, task_spec: TaskSpec) -> None:
        self.encoder, self.grid_size = encoder, task_spec.grid

    def start_episodes(self, observations: Observations) -> Tensor:
        inputs = add_context(observations, self.grid_size)
        return torch.cat([self.encoder.start_episodes(inputs), inputs[CONTEXT_KEY]], 1)

    def prepare_starts(self, observations: Observations) -> Tensor:
        inputs = add_context(observations, self.grid_size)
        return torch.cat([self.encoder.prepare_starts(inputs), inputs[CONTEXT_KEY]], 1)

    def restart_episodes(self, mask: Tensor, index: Tensor) -> None:
        self.encoder.restart_episodes(mask, index)

    def advance_episodes(
        self, action: Tensor, observations: Observations
    ) -> tuple[Tensor, Tensor | None]:
        inputs = add_context(observations, self.grid_size)
        states, error = self.encoder.advance_episodes(action, inputs)
        return torch.cat([states, inputs[CONTEXT_KEY]], 1), error

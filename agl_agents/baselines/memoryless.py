"""`ppo`: masked PPO on the cue and the current patch, with no history."""

from collections.abc import Mapping, Sequence
from typing import Self, cast

import torch
from torch import Tensor, nn

from agl_agents.agent import Observations, Training
from agl_agents.common.layers import (
    POSITION_CODE_SIZE,
    PositionCode,
    Standardise,
    sample_observations,
)
from agl_agents.ppo.learner import PPOLearner
from agl_agents.settings import AgentSettings
from agl_env.core.simulator import TaskSpec


class ObservationEncoder(nn.Module):
    """A `RestartableEncoder` whose state is the standardised current observation."""

    def __init__(self, sizes: Mapping[str, int], grid_size: int) -> None:
        super().__init__()
        self.position = PositionCode(grid_size)
        self.scales = nn.ModuleDict({name: Standardise(size) for name, size in sizes.items()})

    def start_episodes(self, observations: Observations) -> Tensor:
        # Unit norm, so that wide features do not dominate the position code.
        features = [
            scale(observations[name]) / observations[name].shape[-1] ** 0.5
            for name, scale in self.scales.items()
        ]
        return torch.cat([*features, self.position(observations["position"])], -1)

    prepare_starts = start_episodes

    def restart_episodes(self, mask: Tensor, index: Tensor) -> None:
        """There is no history to replace."""

    def advance_episodes(self, action: Tensor, observations: Observations) -> tuple[Tensor, None]:
        return self.start_episodes(observations), None


class Memoryless(PPOLearner):
    """The `ppo` agent."""

    stackable = True

    def __init__(self, settings: AgentSettings, sizes: Mapping[str, int]) -> None:
        super().__init__(settings, sizes, sum(sizes.values()) + POSITION_CODE_SIZE)
        self.glance = ObservationEncoder(sizes, settings.grid)  # the name is a stored key

    def create_state_encoder(self, episode_count: int, task_spec: TaskSpec) -> ObservationEncoder:
        return self.glance

    @classmethod
    def fit_encoders(
        cls, agents: Sequence[Self], trainings: Sequence[Training]
    ) -> list[Exception | None]:
        for agent, training in zip(agents, trainings, strict=True):
            sample = sample_observations(training.train, training.stage)
            for name, scale in agent.glance.scales.items():
                cast(Standardise, scale).fit(sample[name])
        return [None] * len(agents)

"""`belief-ppo`: a convolutional PPO policy on the egocentric posterior and visited map."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from agl_agents.agent import Observations, Training
from agl_agents.belief import calibrate
from agl_agents.belief.model import Likelihood, VisitStatistics
from agl_agents.common.offset_window import get_offset_window
from agl_agents.common.rewards import list_reward_settings
from agl_agents.history.sequence_model import overwrite_rows
from agl_agents.ppo.learner import PPO_SETTING_KEYS, PPOLearner
from agl_agents.ppo.policy import create_mlp
from agl_agents.settings import AgentSettings, list_setting_keys
from agl_env.core.grid import ACTION_COUNT
from agl_env.core.simulator import TaskSpec
from agl_env.errors import AGLError

MAP_RADIUS = 4  # cells farther away add their mass to the map's border, so K is arbitrary
MAP_SIDE, CHANNEL_COUNT = 2 * MAP_RADIUS + 1, 3
MAP_SIZE = CHANNEL_COUNT * MAP_SIDE**2
STATE_SIZE = MAP_SIZE + 2  # then q, and the log of the posterior's maximum
CONVOLUTION_WIDTHS = (16, 16)


class BeliefMemory(NamedTuple):
    """What N episodes have accumulated, all [N, ...]."""

    votes: Tensor
    summary: Tensor
    evidence: Tensor  # of the last visit
    visited: Tensor
    log_prior: Tensor


class BeliefMapEncoder:
    """The `RestartableEncoder` whose state is a set of maps centred on the agent.

    The channels are the square root of the posterior over its maximum, whether a cell is on the
    grid, and whether it has been visited.
    """

    def __init__(self, likelihood: Likelihood, task_spec: TaskSpec) -> None:
        self.likelihood, self.task_spec = likelihood, task_spec
        self.device = likelihood.standardise.mean.device
        self.window = get_offset_window(task_spec.grid, MAP_RADIUS, self.device)
        self.log_prior = calibrate.get_log_prior(task_spec, self.device)

    def _begin_episodes(self, observations: Observations) -> tuple[Tensor, BeliefMemory]:
        cell = self.task_spec.get_cell(observations["position"])
        log_prior = self.log_prior[cell]
        statistics = VisitStatistics.create_zeros(len(cell), self.task_spec.grid, self.device)
        visited = torch.zeros_like(log_prior, dtype=torch.bool)
        memory = BeliefMemory(*statistics, observations["match"], visited, log_prior)
        return self._add_visit(memory, torch.full_like(cell, -1), observations)

    def _add_visit(
        self, memory: BeliefMemory, action: Tensor, observations: Observations
    ) -> tuple[Tensor, BeliefMemory]:
        cell, evidence = self.task_spec.get_cell(observations["position"]), observations["match"]
        move = action.where(action < ACTION_COUNT, -1)
        votes, summary = self.likelihood.encode_visit(
            memory.evidence, evidence, move, cell, self.task_spec.grid
        ).scale(~memory.visited.gather(1, cell[:, None]))
        statistics = VisitStatistics(memory.votes + votes, memory.summary + summary)
        visited = memory.visited.scatter(1, cell[:, None], True)
        log_likelihood, q_logit = self.likelihood(statistics)
        logits = memory.log_prior + log_likelihood
        if not self.task_spec.stop_action:  # entering the goal would have ended the episode
            logits = logits.masked_fill(visited, -1e4)

        index, is_near = self.window.position[cell], self.window.is_inside[cell]
        cell_maps = torch.stack([logits.softmax(1), is_near, is_near & visited], 1)
        maps = cell_maps.new_zeros(len(cell), CHANNEL_COUNT, MAP_SIDE**2)
        maps.scatter_add_(2, index[:, None].expand_as(cell_maps), cell_maps)
        peak = maps[:, 0].amax(1, keepdim=True)
        scalars = [q_logit.sigmoid()[:, None], peak.log() / 2]
        state = torch.cat([(maps[:, 0] / peak).sqrt(), maps[:, 1:].flatten(1), *scalars], 1)
        return state, BeliefMemory(*statistics, evidence, visited, memory.log_prior)

    def start_episodes(self, observations: Observations) -> Tensor:
        state, self.memory = self._begin_episodes(observations)
        return state

    def prepare_starts(self, observations: Observations) -> Tensor:
        state, self.prepared = self._begin_episodes(observations)
        return state

    def restart_episodes(self, mask: Tensor, index: Tensor) -> None:
        # The evidence is also the observation of the last transition, which must stay intact.
        self.memory = self.memory._replace(evidence=self.memory.evidence.clone())
        for current, prepared in zip(self.memory, self.prepared, strict=True):
            overwrite_rows(current, prepared[index], mask)

    def advance_episodes(self, action: Tensor, observations: Observations) -> tuple[Tensor, None]:
        state, self.memory = self._add_visit(self.memory, action, observations)
        return state, None


class MapNetwork(nn.Module):
    """Maps states [..., W] to features [..., hidden[-1]]: two convolutions, then an MLP."""

    def __init__(self, state_size: int, hidden: Sequence[int]) -> None:
        super().__init__()
        first, second = CONVOLUTION_WIDTHS
        self.convolutions = nn.Sequential(
            nn.Conv2d(CHANNEL_COUNT, first, 3, stride=2),
            nn.ReLU(),
            nn.Conv2d(first, second, 2),
            nn.ReLU(),
        )
        self.mlp = create_mlp([9 * second + 25 + state_size - MAP_SIZE, *hidden])

    def forward(self, state: Tensor) -> Tensor:
        rows = state.reshape(-1, state.shape[-1])
        maps = rows[:, :MAP_SIZE].unflatten(1, (CHANNEL_COUNT, MAP_SIDE, MAP_SIDE))
        # The stride blurs single cells, so the posterior of the nearest ones also enters directly.
        nearest = F.pad(maps[:, 0], [2 - MAP_RADIUS] * 4)
        parts = [self.convolutions(maps).flatten(1), nearest.flatten(1), rows[:, MAP_SIZE:]]
        return self.mlp(torch.cat(parts, 1)).view(*state.shape[:-1], -1)


class BeliefPPO(PPOLearner):
    """The likelihood model of `belief`, with a learned policy in place of its planner."""

    always_uses_context = True

    def __init__(self, settings: AgentSettings, sizes: Mapping[str, int]) -> None:
        # Built first, so that its initial weights do not depend on the policy's size.
        likelihood = Likelihood(sizes["match"])
        super().__init__(settings, sizes, STATE_SIZE, MapNetwork)
        self.likelihood = likelihood

    @classmethod
    def check_settings(cls, settings: AgentSettings, has_matcher: bool) -> None:
        super().check_settings(settings, has_matcher)
        if not has_matcher:
            raise AGLError("belief-ppo needs a matcher; set --matcher")
        if not settings.ppo.hidden:
            raise AGLError("ppo.hidden is empty; belief-ppo needs at least one layer")

    @classmethod
    def get_used_settings(cls, settings: AgentSettings) -> frozenset[str]:
        if cls is not BeliefPPO:  # a subclass may read any setting
            return super().get_used_settings(settings)
        return list_setting_keys(*PPO_SETTING_KEYS, "belief") | list_reward_settings(settings)

    def create_state_encoder(self, episode_count: int, task_spec: TaskSpec) -> BeliefMapEncoder:
        return BeliefMapEncoder(self.likelihood, task_spec)

    @classmethod
    def fit_encoders(
        cls, agents: Sequence[Self], trainings: Sequence[Training]
    ) -> list[Exception | None]:
        for agent, training in zip(agents, trainings, strict=True):
            stage = training.shared.with_name(calibrate.STAGE_NAME)
            settings = agent.settings.belief
            calibrate.train_likelihood(agent.likelihood, training.train, settings, stage, dict)
        return [None] * len(agents)

"""`airloc`: an LSTM policy on a relative-position model of the patch and the cue.

As in AiRLoc, that model is pretrained on neighbouring patches and the policy learns by REINFORCE.
Unlike AiRLoc, it reads the encoders' features and has four moves.
"""

import time
from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from agl_agents.agent import Observations, Training
from agl_agents.common.layers import (
    POSITION_CODE_SIZE,
    PositionCode,
    Standardise,
    sample_observations,
)
from agl_agents.common.rewards import TrainingReward, list_reward_settings
from agl_agents.common.rollout import validate_agent
from agl_agents.common.state_encoder import StatefulPolicyAgent
from agl_agents.common.trajectories import compute_masked_mean
from agl_agents.ppo.learner import TERMS_KEY
from agl_agents.ppo.policy import MASKED_LOGIT
from agl_agents.settings import AgentSettings
from agl_env.core.simulator import SearchSimulator, TaskSpec
from agl_env.rewards import Transition
from agl_env.training.supervised import train_model

HIDDEN_SIZE = 128
DIRECTION_COUNT = 9  # the signs of the goal's row and column offsets
VALIDATION_PAIRS = 4096
PRETRAINING_STAGE_NAME, POLICY_STAGE_NAME = "relative-position", "reinforce"  # stored names
PPO_KEYS = ("steps", "envs", "lr", "gamma", "entropy", "value", "grad_clip", "rounds")


class RelativePositionModel(nn.Module):
    """Classifies the direction from the patch to the cue: logits [N, DIRECTION_COUNT]."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        super().__init__()
        self.patch, self.cue = Standardise(sizes["patch"]), Standardise(sizes["cue"])
        self.layers = nn.Sequential(
            nn.Linear(sizes["patch"] + sizes["cue"], HIDDEN_SIZE),
            nn.GELU(),
            nn.Linear(HIDDEN_SIZE, DIRECTION_COUNT),
        )

    def forward(self, observations: Observations) -> Tensor:
        pair = [self.patch(observations["patch"]), self.cue(observations["cue"])]
        return self.layers(torch.cat(pair, -1))

    def compute_loss(
        self, simulator: SearchSimulator, rng: np.random.Generator, count: int
    ) -> Tensor:
        """Return the cross-entropy on `count` random tasks."""
        state, grid = simulator.sample_state(rng, count), simulator.grid
        if simulator.stop_action:  # the policy also acts at the goal, which is a class of its own
            is_at_goal = torch.arange(count, device=state.cell.device) % DIRECTION_COUNT == 0
            state = state._replace(cell=state.goal.where(is_at_goal, state.cell))
        row_sign = (grid.row[state.goal] - grid.row[state.cell]).sign()
        column_sign = (grid.column[state.goal] - grid.column[state.cell]).sign()
        logits = self(simulator.get_observation(state)).float()
        return F.cross_entropy(logits, 3 * row_sign + column_sign + 4)


class LSTMStateEncoder:
    """The `StateEncoder` of `AiRLoc`, for episodes that start together."""

    def __init__(self, agent: AiRLoc) -> None:
        self.direction_model, self.position, self.lstm = agent.where, agent.position, agent.lstm

    def start_episodes(self, observations: Observations) -> Tensor:
        self.state: tuple[Tensor, Tensor] | None = None
        return self.advance_episodes(None, observations)[0]

    def advance_episodes(
        self, action: Tensor | None, observations: Observations
    ) -> tuple[Tensor, None]:
        with torch.no_grad():
            direction = self.direction_model(observations).softmax(-1)
        inputs = torch.cat([direction, self.position(observations["position"])], -1)
        self.state = hidden, _ = self.lstm(inputs, self.state)
        return hidden, None


class AiRLoc(StatefulPolicyAgent):
    """The `airloc` agent. Of the `ppo` settings it reads those in `PPO_KEYS`."""

    def __init__(self, settings: AgentSettings, sizes: Mapping[str, int]) -> None:
        super().__init__(settings, sizes)
        self.state_size = HIDDEN_SIZE
        # The attribute names of the layers are stored keys.
        self.where, self.position = RelativePositionModel(sizes), PositionCode(settings.grid)
        self.lstm = nn.LSTMCell(DIRECTION_COUNT + POSITION_CODE_SIZE, HIDDEN_SIZE)
        self.actor, self.baseline = (
            nn.Linear(HIDDEN_SIZE, settings.action_count),
            nn.Linear(HIDDEN_SIZE, 1),
        )

    @classmethod
    def get_used_settings(cls, settings: AgentSettings) -> frozenset[str]:
        keys = {"grid", "stop_action", "options", "pretrain.steps", "pretrain.batch", "pretrain.lr"}
        return list_reward_settings(settings) | keys | {f"ppo.{key}" for key in PPO_KEYS}

    def create_state_encoder(self, episode_count: int, task_spec: TaskSpec) -> LSTMStateEncoder:
        return LSTMStateEncoder(self)

    def compute_logits(self, state: Tensor) -> Tensor:
        return self.actor(state)

    def fit(self, training: Training) -> None:
        self._fit_relative_position(training)
        settings, stage = self.settings.ppo, training.stage.with_name(POLICY_STAGE_NAME)
        stage.reseed()  # for the initial weights of learned reward terms
        reward = TrainingReward([self.settings], self.term_sizes, stage.device)
        optimizer = torch.optim.Adam(self.parameters(), settings.lr)
        for current in stage.rounds(settings.rounds, self, optimizer, reward.list_learned_state()):
            reward.load_state(current.metadata.get(TERMS_KEY, {}))
            step = first_step = current.metadata.get("step", 0)
            start_time = time.perf_counter()
            while step < settings.steps * (current.index + 1) / settings.rounds:
                loss, move_count = self._compute_policy_loss(training.train, reward, current.rng)
                optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(self.parameters(), settings.grad_clip)
                optimizer.step()
                reward.update_terms()
                step += move_count
            rate = (step - first_step) / (time.perf_counter() - start_time)
            scores = validate_agent(self, training.val)
            current.metadata.update(scores | {"step": step, TERMS_KEY: reward.get_state()})
            stage.log_scalars(
                step, {"val_sr": scores["sr"], "val_sg": scores["sg"], "steps_per_second": rate}
            )

    def _fit_relative_position(self, training: Training) -> None:
        model, settings = self.where, self.settings.pretrain
        stage = training.stage.with_name(PRETRAINING_STAGE_NAME)
        sample = sample_observations(training.train, stage)
        model.patch.fit(sample["patch"])
        model.cue.fit(sample["cue"])
        train, val = (
            SearchSimulator(each.tables, [1, 2], stop_action=each.stop_action)
            for each in (training.train, training.val)
        )

        def compute_losses(rng: np.random.Generator) -> dict[str, Tensor]:
            return {"direction_loss": model.compute_loss(train, rng, settings.batch)}

        def validate() -> dict[str, float]:
            loss = model.compute_loss(val, np.random.default_rng(0), VALIDATION_PAIRS)
            return {"score": -float(loss)}

        train_model(model, compute_losses, settings, stage, validate)

    def _compute_policy_loss(
        self, simulator: SearchSimulator, reward: TrainingReward, rng: np.random.Generator
    ) -> tuple[Tensor, int]:
        """Run whole episodes, and return their REINFORCE loss and their number of moves."""
        settings, encoder = self.settings.ppo, LSTMStateEncoder(self)
        state, steps = simulator.sample_state(rng, settings.envs), []
        observation = simulator.get_observation(state)
        hidden = encoder.start_episodes(observation)
        for _ in range(simulator.max_steps):
            is_illegal = ~simulator.get_action_mask(state)
            logits = self.compute_logits(hidden).masked_fill(is_illegal, MASKED_LOGIT)
            pi = torch.distributions.Categorical(logits=logits, validate_args=False)
            action = pi.sample()
            after, active = simulator.step(state, action), state.left > 0
            next_observation = simulator.get_observation(after)
            next_hidden = encoder.advance_episodes(action, next_observation)[0]
            context = (observation, next_observation, hidden.detach(), next_hidden.detach())
            transition = Transition(simulator.grid, state, action, after, None, *context)
            with torch.no_grad():
                rewards = sum(reward(transition).values())
            value = self.baseline(hidden)[:, 0]
            steps.append((pi.log_prob(action), pi.entropy(), value, rewards * active, active))
            state, observation, hidden = after, next_observation, next_hidden
        log_pi, entropy, value, returns, active = map(torch.stack, zip(*steps, strict=True))
        for t in reversed(range(simulator.max_steps - 1)):
            returns[t] += settings.gamma * returns[t + 1]
        advantage = returns - value
        loss = -log_pi * advantage.detach() - settings.entropy * entropy
        loss = loss + settings.value * advantage.square()
        return compute_masked_mean(loss, active), int(active.sum())

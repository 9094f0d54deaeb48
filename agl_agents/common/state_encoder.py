"""Agents that encode observations into a state, and take the best legal action from it."""

from collections import defaultdict
from typing import Protocol

import torch
from torch import Tensor

from agl_agents.agent import Learner, Observations
from agl_agents.common.rewards import TrainingReward
from agl_agents.settings import AgentSettings, RewardSettings
from agl_env.core.simulator import TaskSpec
from agl_env.errors import AGLError


class StateEncoder(Protocol):
    """Turns the observations of N running episodes into the policy's input."""

    def start_episodes(self, observations: Observations) -> Tensor:
        """Start all episodes, and return their states [N, W]."""

    def advance_episodes(
        self, action: Tensor, observations: Observations
    ) -> tuple[Tensor, Tensor | None]:
        """Return the states [N, W] after a move, and its prediction error [N] if there is one."""


class RestartableEncoder(StateEncoder, Protocol):
    """A state encoder whose episodes restart one by one, with static shapes."""

    def prepare_starts(self, observations: Observations) -> Tensor:
        """Encode the first observations of M future episodes, and return their states [M, W]."""

    def restart_episodes(self, mask: Tensor, index: Tensor) -> None:
        """Where `mask` [N] is true, continue from the prepared episode `index` [N]."""


class StatefulPolicyAgent(Learner):
    """Acts greedily on the logits of a `StateEncoder`'s state."""

    predicts_features = False  # whether the encoder gives the error that curiosity needs
    state_size: int  # the width W of the encoder's state
    _encoder: StateEncoder

    @property
    def term_sizes(self) -> dict[str, int]:
        """The `sizes` that a reward term's constructor may take."""
        return {**self.sizes, "history": self.state_size, "action": self.settings.action_count}

    @classmethod
    def resolve_defaults[S: AgentSettings](cls, settings: S) -> S:
        if cls.predicts_features or settings.reward.terms != RewardSettings().terms:
            return settings
        terms = tuple(term for term in settings.reward.terms if term != "curiosity")
        reward = settings.reward.model_copy(update={"terms": terms})
        return settings.model_copy(update={"reward": reward})

    @classmethod
    def check_settings(cls, settings: AgentSettings, has_matcher: bool) -> None:
        if build_reward(settings).needs_error and not cls.predicts_features:
            raise AGLError(
                "curiosity needs an agent that predicts its next feature, such as dyncur; "
                "remove that term from reward.terms"
            )
        if settings.history.inputs == "match" and not has_matcher:
            raise AGLError("history.inputs is 'match' but there is no matcher; set --matcher")

    def create_state_encoder(self, episode_count: int, task_spec: TaskSpec) -> StateEncoder:
        """Return an encoder for `episode_count` episodes of this task."""
        raise NotImplementedError

    def create_policy_encoder(self, episode_count: int, task_spec: TaskSpec) -> StateEncoder:
        """Return the encoder of the policy's whole input; by default `create_state_encoder`."""
        return self.create_state_encoder(episode_count, task_spec)

    def compute_logits(self, state: Tensor) -> Tensor:
        """Map states [N, W] to action logits [N, actions]."""
        raise NotImplementedError

    def reset(self, observations: Observations, game: TaskSpec) -> None:
        if game.stop_action != self.settings.stop_action:
            raise AGLError(
                f"this agent was trained with stop_action={self.settings.stop_action}, so it "
                f"cannot act with stop_action={game.stop_action}; train one with that setting"
            )
        # nn.Module's setattr would add an encoder that is a module to the state_dict.
        vars(self)["_encoder"] = self.create_policy_encoder(len(observations["position"]), game)
        self._action: Tensor | None = None

    def act(self, observations: Observations) -> Tensor:
        if self._action is None:
            state = self._encoder.start_episodes(observations)
        else:
            state = self._encoder.advance_episodes(self._action, observations)[0]
        is_illegal = observations["action_mask"] == 0
        self._action = self.compute_logits(state).masked_fill(is_illegal, -torch.inf).argmax(-1)
        return self._action


def build_reward(settings: AgentSettings) -> TrainingReward:
    """Build a trial's reward for observations of width 1, which validates its terms."""
    return TrainingReward([settings], defaultdict(lambda: 1))

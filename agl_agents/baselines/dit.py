"""`dit`: a causal Transformer cloned from shortest paths, with the cue as its prefix."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from agl_agents.agent import Training
from agl_agents.common.layers import sample_observations
from agl_agents.common.rollout import validate_agent
from agl_agents.common.state_encoder import StatefulPolicyAgent
from agl_agents.common.trajectories import (
    compute_masked_mean,
    count_trajectory_draws,
    sample_trajectories,
)
from agl_agents.history.model import (
    BUILT_IN_MODELS,
    HistoryCache,
    HistoryEncoder,
    list_history_settings,
)
from agl_agents.settings import AgentSettings
from agl_env.core.simulator import TaskSpec
from agl_env.training.supervised import train_model

STAGE_NAME = "clone"  # a stored name
UNUSED_SETTINGS = {"pretrain.alpha", "pretrain.goal_weight", "pretrain.trajectories"}


class DiT(StatefulPolicyAgent):
    """Behaviour cloning of random shortest paths."""

    def __init__(self, settings: AgentSettings, sizes: Mapping[str, int]) -> None:
        super().__init__(settings, sizes)
        self.history = HistoryEncoder(settings, sizes)

    @classmethod
    def get_used_settings(cls, settings: AgentSettings) -> frozenset[str]:
        return list_history_settings(settings) - UNUSED_SETTINGS

    def create_state_encoder(self, episode_count: int, task_spec: TaskSpec) -> HistoryCache:
        return HistoryCache(self.history.get_inference_model(), episode_count, task_spec.max_steps)

    def compute_logits(self, state: Tensor) -> Tensor:
        return self.history.predict_actions(state)

    def fit(self, training: Training) -> None:
        model, settings = self.history, self.settings.pretrain
        stage = training.stage.with_name(STAGE_NAME)
        model.fit_scales(sample_observations(training.train, stage))
        shape = (settings.batch, count_trajectory_draws(training.train))

        def compute_losses(_: object) -> dict[str, Tensor]:
            uniform = torch.rand(shape, dtype=torch.float64, device=stage.device)
            batch = sample_trajectories(training.train, uniform, "optimal")
            features = model.encode_features(batch.observations)[:, :-1]
            states, _ = model(batch.observations["cue"][:, 0], features, batch.actions)
            logits = self.compute_logits(states).float()
            loss = F.cross_entropy(logits.mT, batch.actions, reduction="none")
            return {"action_loss": compute_masked_mean(loss, batch.active)}

        def validate() -> dict[str, float]:
            return validate_agent(self, training.val)

        capturable = self.settings.history.model in BUILT_IN_MODELS
        train_model(model, compute_losses, settings, stage, validate, capturable=capturable)

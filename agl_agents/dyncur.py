"""DynCur-Geo: masked PPO on a frozen history encoder."""

from collections.abc import Mapping, Sequence
from typing import Self

from agl_agents.agent import Training
from agl_agents.history.model import (
    BUILT_IN_MODELS,
    HistoryCache,
    HistoryEncoder,
    list_history_settings,
)
from agl_agents.history.pretraining import estimate_encoder_bytes, pretrain_encoders
from agl_agents.ppo.learner import PPOLearner
from agl_agents.settings import AgentSettings
from agl_env.core.simulator import TaskSpec

STAGE_NAME = "pretrain"  # a stored name


class DynCur(PPOLearner):
    """The agents `gomaa`, `geoexplorer`, `dyncur` and `dyncur-match`, which differ in settings."""

    predicts_features = True
    stackable = True

    def __init__(self, settings: AgentSettings, sizes: Mapping[str, int]) -> None:
        # Built first, so that its initial weights do not depend on the policy's size.
        history = HistoryEncoder(settings, sizes)
        super().__init__(settings, sizes, history.width)
        self.history = history

    def create_state_encoder(self, episode_count: int, task_spec: TaskSpec) -> HistoryCache:
        return HistoryCache(self.history.get_inference_model(), episode_count, task_spec.max_steps)

    @classmethod
    def get_used_settings(cls, settings: AgentSettings) -> frozenset[str]:
        return super().get_used_settings(settings) | list_history_settings(settings)

    @classmethod
    def get_batch_key(cls, settings: AgentSettings) -> str | None:
        is_built_in = settings.history.model in BUILT_IN_MODELS
        return super().get_batch_key(settings) if is_built_in else None

    @classmethod
    def estimate_trial_bytes(cls, settings: AgentSettings, budget: int) -> int:
        encoder_bytes = estimate_encoder_bytes(settings, budget)
        return super().estimate_trial_bytes(settings, budget) + encoder_bytes

    @classmethod
    def fit_encoders(
        cls, agents: Sequence[Self], trainings: Sequence[Training]
    ) -> list[Exception | None]:
        return pretrain_encoders(
            [agent.history for agent in agents],
            [trainings[0].train, *trainings[0].variants],
            trainings[0].val,
            agents[0].settings.pretrain,
            [training.shared.with_name(STAGE_NAME) for training in trainings],
            capturable=agents[0].settings.history.model in BUILT_IN_MODELS,
        )

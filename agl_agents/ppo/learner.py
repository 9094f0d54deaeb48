"""The base class of agents that are a PPO policy on a frozen state encoder."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from typing import Self

import torch
from torch import Tensor

from agl_agents.agent import Training
from agl_agents.common.rewards import (
    PER_TRIAL_REWARD_SETTINGS,
    TrainingReward,
    has_stackable_terms,
    list_reward_settings,
)
from agl_agents.common.rollout import validate_agents
from agl_agents.common.state_encoder import RestartableEncoder, StatefulPolicyAgent
from agl_agents.common.task_context import CONTEXT_SIZE, ContextEncoder
from agl_agents.ppo.algorithm import LOSS_NAMES, PER_TRIAL_PPO_SETTINGS, StackedPPO
from agl_agents.ppo.environment import TrainingEnvironment
from agl_agents.ppo.optimizer import StackedAdamSlice
from agl_agents.ppo.policy import ActorCritic, TrunkFactory, create_mlp_trunk
from agl_agents.settings import AgentSettings, list_setting_keys
from agl_env import store
from agl_env.core.simulator import SearchSimulator, TaskSpec
from agl_env.errors import AGLError
from agl_env.training.capture import CapturedFunction
from agl_env.training.cohort import Cohort, iterate_cohorts
from agl_env.training.stacking import share_weights, stack_modules
from agl_env.training.supervised import split_steps

log = logging.getLogger("agl")
STAGE_NAME, TERMS_KEY = "ppo", "terms"  # stored names
PPO_SETTING_KEYS = ("grid", "stop_action", "train_budgets", "train_grids", "options", "ppo")


class PPOLearner(StatefulPolicyAgent):
    """A subclass provides the state encoder, and trains it in `fit_encoders`.

    Args:
        settings: The run's settings.
        sizes: The width of each observation.
        state_size: The width of the encoder's state.
        create_trunk: Builds the hidden layers of the actor, and of the critic.
    """

    # Declares that the class can be stacked and captured. It is not inherited, since a subclass
    # may add layers or host code.
    stackable = False
    # The policy also receives the remaining budget and the grid size if this is true, or if
    # training mixes several of them.
    always_uses_context = False

    def __init__(
        self,
        settings: AgentSettings,
        sizes: Mapping[str, int],
        state_size: int,
        create_trunk: TrunkFactory = create_mlp_trunk,
    ) -> None:
        super().__init__(settings, sizes)
        self.uses_context = self.always_uses_context or settings.has_task_variants
        self.state_size = state_size + self.uses_context * CONTEXT_SIZE
        self.policy = ActorCritic(
            self.state_size, settings.ppo.hidden, settings.action_count, create_trunk
        )

    def compute_logits(self, state: Tensor) -> Tensor:
        return self.policy.compute_logits(state)

    def create_state_encoder(self, episode_count: int, task_spec: TaskSpec) -> RestartableEncoder:
        raise NotImplementedError

    def create_policy_encoder(self, episode_count: int, task_spec: TaskSpec) -> RestartableEncoder:
        encoder = self.create_state_encoder(episode_count, task_spec)
        return ContextEncoder(encoder, task_spec) if self.uses_context else encoder

    @classmethod
    def fit_encoders(
        cls, agents: Sequence[Self], trainings: Sequence[Training]
    ) -> list[Exception | None]:
        """Train the state encoders, which PPO then leaves unchanged. Returns each trial's error."""
        return [None] * len(agents)

    @classmethod
    def get_used_settings(cls, settings: AgentSettings) -> frozenset[str]:
        if not vars(cls).get("stackable"):
            return super().get_used_settings(settings)
        return list_setting_keys(*PPO_SETTING_KEYS) | list_reward_settings(settings)

    @classmethod
    def get_batch_key(cls, settings: AgentSettings) -> str | None:
        if not vars(cls).get("stackable") or not has_stackable_terms(settings):
            return None
        per_trial = {"ppo": set(PER_TRIAL_PPO_SETTINGS), "reward": PER_TRIAL_REWARD_SETTINGS}
        common = settings.model_dump(include=set(AgentSettings.model_fields), exclude=per_trial)
        return store.compute_digest(common)

    @classmethod
    def estimate_trial_bytes(cls, settings: AgentSettings, budget: int) -> int:
        ppo, state_size = settings.ppo, 1024  # an upper bound for the built-in encoders
        rollout = ppo.envs * ppo.rollout * (3 * state_size + 2 * sum(ppo.hidden) + 8 * ppo.epochs)
        weights = 2 * sum(
            a * b for a, b in zip((state_size, *ppo.hidden), ppo.hidden, strict=False)
        )
        return 4 * (rollout + 8 * weights)

    @classmethod
    def create_algorithm(cls, agents: Sequence[Self], *simulators: SearchSimulator) -> StackedPPO:
        """Stack `agents`, and return the PPO that trains their policies in place.

        Each simulator gets an equal share of `ppo.envs`, rounded up.
        """
        stacked, trials = stack_modules(agents), [agent.settings for agent in agents]
        env_count = -(-trials[0].ppo.envs // len(simulators))
        device = simulators[0].tables.goal.device
        reward = TrainingReward(trials, stacked.term_sizes, device, env_count)
        environments = [
            TrainingEnvironment(
                each, stacked.create_policy_encoder(len(agents) * env_count, each.task_spec), reward
            )
            for each in simulators
        ]
        algorithm = StackedPPO(stacked.policy, environments, [trial.ppo for trial in trials])
        share_weights(stacked.policy, [agent.policy for agent in agents])
        return algorithm

    def fit(self, training: Training) -> None:
        if error := self._fit_trials([self], [training])[0]:
            raise error

    @classmethod
    def fit_batch(
        cls, agents: Sequence[Self], trainings: Sequence[Training]
    ) -> list[Exception | None]:
        if cls.get_batch_key(agents[0].settings) is None:
            return super().fit_batch(agents, trainings)
        return cls._fit_trials(agents, trainings)

    @classmethod
    def _fit_trials(
        cls, agents: Sequence[Self], trainings: Sequence[Training]
    ) -> list[Exception | None]:
        errors = cls.fit_encoders(agents, trainings)
        stages = [training.stage.with_name(STAGE_NAME) for training in trainings]
        for cohort in iterate_cohorts(stages, errors):
            _train_policies(cohort.select_members(agents), cohort, trainings[0])
        return errors


def _train_policies(agents: Sequence[PPOLearner], cohort: Cohort, training: Training) -> None:
    first, stage, settings = agents[0], cohort.stages[0], agents[0].settings.ppo
    stage.reseed()  # for the initial weights of learned reward terms
    algorithm = first.create_algorithm(agents, training.train, *training.variants)
    reward, size = algorithm.reward, algorithm.sample_count
    capturable = first.get_batch_key(first.settings) is not None
    if not capturable and stage.device.type == "cuda":
        log.info("this agent or reward cannot be stacked or captured, so PPO runs eagerly")
    iterate = CapturedFunction(
        algorithm.run_iteration, stage.device, capturable and stage.cuda_graphs
    )
    spans = split_steps(-(-settings.steps // size), settings.rounds)
    policies = [agent.policy for agent in agents]
    optimizers = [StackedAdamSlice(algorithm.optimizer, trial) for trial in range(len(agents))]
    for rounds in cohort.iterate_rounds(
        len(spans), policies, optimizers, reward.list_learned_state()
    ):
        span, start_time = spans[next(iter(rounds.values())).index], time.perf_counter()
        for trial, current in rounds.items():
            reward.load_state(current.metadata.get(TERMS_KEY, {}), trial)
        algorithm.uniform.seed_streams({trial: each.rng for trial, each in rounds.items()})
        algorithm.uniform.draw_values()
        algorithm.start_episodes()  # so that a round depends on nothing but its checkpoint
        history = []
        for update in span:
            algorithm.uniform.draw_values()
            algorithm.progress.fill_((update + 1) * size / (settings.steps + 2 * size))
            history.append(iterate().clone())
        metrics = torch.stack(history, 1).tolist()
        rate = len(span) * size / (time.perf_counter() - start_time)
        is_finite = algorithm.optimizer.weights.isfinite().all(1).tolist()
        scores = validate_agents(agents, training.val)
        for trial, current in rounds.items():
            scalars = [_name_metrics(algorithm, trial, row) for row in metrics[trial]]
            losses = sum(each[name] for each in scalars for name in LOSS_NAMES)
            if not (is_finite[trial] and math.isfinite(losses)):
                message = "the ppo loss is no longer finite; lower ppo.lr, or check the reward"
                cohort.errors[trial] = AGLError(message)
                continue
            scalars[-1] |= {"val_sr": scores[trial]["sr"], "val_sg": scores[trial]["sg"]}
            for update, each in zip(span, scalars, strict=True):
                each["steps_per_second"] = rate
                cohort.stages[trial].log_scalars((update + 1) * size, each)
            current.metadata.update(scores[trial], step=span.stop * size)
            current.metadata[TERMS_KEY] = reward.get_state(trial)


def _name_metrics(algorithm: StackedPPO, trial: int, values: list[float]) -> dict[str, float]:
    scalars = {
        name: value
        for (term, name), value in zip(algorithm.metric_keys, values, strict=True)
        if algorithm.reward.has_term(trial, term)
    }
    terminated, success = scalars.pop("terminated"), scalars.pop("success")
    return scalars | ({"train_sr": success / terminated} if terminated else {})

"""The `Agent` protocol, and the base class of agents that train."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self, runtime_checkable

from torch import Tensor, nn

from agl_agents.settings import AgentSettings, list_setting_keys
from agl_env.core.simulator import SearchSimulator, TaskSpec
from agl_env.training.stage import TrainingStage

# Tensors [N, ...] on the agent's device: patch, cue, position, steps_left, action_mask, and match
# if there is a matcher.
type Observations = Mapping[str, Tensor]


@runtime_checkable
class Agent(Protocol):
    """Acts in N episodes at once. A terminated episode stays in the batch, with `steps_left` 0."""

    def reset(self, observations: Observations, game: TaskSpec) -> None:
        """Start new episodes. The first `act` receives the same observations."""

    def act(self, observations: Observations) -> Any:
        """Return integer actions [N], as a tensor or an array."""


@dataclass(frozen=True)
class Training:
    """The argument of `Learner.fit`.

    Attributes:
        train: The simulator of the training scenes, on the stage's device.
        val: The simulator of the validation scenes.
        stage: This trial's stage.
        shared: The stage for work that does not depend on `agent`, `ppo` or `reward`. Trials of a
            sweep that agree on all other settings share its checkpoints, so it runs once.
        variants: Simulators of the training scenes for `train_budgets` and `train_grids`.
    """

    train: SearchSimulator
    val: SearchSimulator
    stage: TrainingStage
    shared: TrainingStage
    variants: Sequence[SearchSimulator] = ()


class Learner(nn.Module):
    """An agent that trains. A run stores its `state_dict`.

    Args:
        settings: The run's settings.
        sizes: The width of each observation: patch, cue, and match if there is a matcher.
    """

    def __init__(self, settings: AgentSettings, sizes: Mapping[str, int]) -> None:
        super().__init__()
        self.settings, self.sizes = settings, sizes

    @classmethod
    def resolve_defaults[S: AgentSettings](cls, settings: S) -> S:
        """Return `settings` without the defaults that do not apply to this class."""
        return settings

    @classmethod
    def check_settings(cls, settings: AgentSettings, has_matcher: bool) -> None:
        """Raise `AGLError` for settings that this agent cannot train with, before any work."""

    @classmethod
    def get_used_settings(cls, settings: AgentSettings) -> frozenset[str]:
        """Return the dotted keys of `AgentSettings` that training reads; by default all."""
        return list_setting_keys(*AgentSettings.model_fields)

    @classmethod
    def get_batch_key(cls, settings: AgentSettings) -> str | None:
        """Return a key that is equal for trials that `fit_batch` can stack; None if it cannot."""
        return None

    @classmethod
    def estimate_trial_bytes(cls, settings: AgentSettings, budget: int) -> int:
        """Return the approximate device memory of one trial, without feature tables; 0: unknown."""
        return 0

    def fit(self, training: Training) -> None:
        """Train the agent."""
        raise NotImplementedError

    @classmethod
    def fit_batch(
        cls, agents: Sequence[Self], trainings: Sequence[Training]
    ) -> list[Exception | None]:
        """Train several trials that share their simulators and their batch key.

        Returns:
            For each trial, the exception that ended it, or None. The other trials continue.
        """
        errors: list[Exception | None] = []
        for agent, training in zip(agents, trainings, strict=True):
            try:
                agent.fit(training)
            except Exception as error:
                errors.append(error)
            else:
                errors.append(None)
        return errors

    def reset(self, observations: Observations, game: TaskSpec) -> None:
        """Start new episodes."""

    def act(self, observations: Observations) -> Tensor:
        """Return actions [N]."""
        raise NotImplementedError

"""The settings of the trained agents. This module imports no torch, so `--help` is fast."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from agl_env.settings import SettingsModel, SupervisedSettings, UnitInterval

BatchSize = Annotated[int, Field(ge=1, le=1 << 20)]
LayerWidth = Annotated[int, Field(ge=1, le=1 << 14)]
MAX_ROLLOUT_STEPS = 1 << 26  # envs x rollout


class HistorySettings(SettingsModel):
    """The history encoder."""

    model: str = "transformer"
    """Its sequence model: transformer, gru, or module:attribute."""
    inputs: Literal["features", "match"] = "features"
    """What the tokens carry: the encoders' features, as in the paper, or a matcher's evidence."""
    layers: Annotated[int, Field(ge=1, le=128)] = 2
    """Layers of the sequence model."""
    width: LayerWidth = 64
    """Width of the tokens."""
    heads: PositiveInt = 4
    """Query heads. They share one key and value head."""
    mlp: Annotated[int, Field(ge=1, le=1 << 16)] = 256
    """Hidden width of each feed-forward block."""

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width {self.width} must be a multiple of heads {self.heads}")
        return self


class BeliefSettings(SupervisedSettings):
    """Training of the belief agent's likelihood model."""

    steps: PositiveInt = 2000
    """Optimizer steps."""
    batch: BatchSize = 256
    """Trajectories per step."""
    lr: PositiveFloat = 6e-3
    """Peak learning rate."""


class PretrainSettings(SupervisedSettings):
    """Supervised training of the history encoder."""

    batch: BatchSize = 128
    """Trajectories per step."""
    alpha: NonNegativeFloat = 1.0
    """Weight of next-feature prediction beside action prediction."""
    goal_weight: NonNegativeFloat = 0.0
    """Weight of predicting the goal's offset from the current cell."""
    trajectories: Literal["random", "coverage"] = "random"
    """Random legal moves, or those of a noisy planner that seeks unexplored cells."""


class PPOSettings(SettingsModel):
    """Masked PPO."""

    steps: PositiveInt = 480_000
    """Environment steps, rounded up to whole updates."""
    envs: BatchSize = 512
    """Parallel environments."""
    rollout: Annotated[int, Field(ge=1, le=4096)] = 10
    """Steps of each environment between updates."""
    minibatch: Annotated[int, Field(ge=2)] = 1024
    """Samples per gradient step."""
    epochs: Annotated[int, Field(ge=1, le=100)] = 4
    """Passes over each rollout."""
    lr: PositiveFloat = 5e-3
    """Initial learning rate."""
    anneal: bool = True
    """Lower the learning rate linearly to 0."""
    gamma: UnitInterval = 0.93
    """The discount, which PBRS uses too."""
    gae_lambda: UnitInterval = 0.95
    """The lambda of generalised advantage estimation."""
    clip: PositiveFloat = 0.2
    """Clipping range of the probability ratio."""
    entropy: NonNegativeFloat = 0.03
    """Weight of the entropy bonus."""
    value: NonNegativeFloat = 0.5
    """Weight of the value loss."""
    grad_clip: PositiveFloat = 0.5
    """Maximum gradient norm."""
    target_kl: PositiveFloat = 0.02
    """An update stops once its approximate KL divergence exceeds 1.5 times this."""
    hidden: tuple[LayerWidth, ...] = (64, 64)
    """Widths of the tanh layers of the actor, and of the critic."""
    rounds: PositiveInt = 12
    """Number of validations and checkpoints."""

    @model_validator(mode="after")
    def _check_rollout_size(self) -> Self:
        if (size := self.envs * self.rollout) > MAX_ROLLOUT_STEPS:
            raise ValueError(f"envs x rollout must be at most {MAX_ROLLOUT_STEPS:,}, got {size:,}")
        # The standard deviation of one advantage is NaN, which would reach every weight.
        if self.envs * self.rollout % self.minibatch == 1:
            raise ValueError(
                "envs x rollout leaves a last minibatch of one sample; change minibatch"
            )
        return self


class RewardSettings(SettingsModel):
    """The training reward."""

    terms: Annotated[tuple[str, ...], Field(min_length=1)] = ("progress", "curiosity", "pbrs")
    """Terms to add: sparse, progress, curiosity, pbrs, rnd, icm, count, or module:attribute."""
    progress: Literal["manhattan", "reference"] = "manhattan"
    """The test for progress; reference is the published code's."""
    gate: Literal["linear", "constant", "sine", "power", "ungated"] = "linear"
    """How curiosity decays with the remaining distance."""
    lambda_min: UnitInterval = 0.405
    """The gate's minimum."""
    gate_at: Literal["before", "after"] = "before"
    """Measure the gate's distance before the move or after it."""
    psi: Literal["running", "reference"] = "running"
    """Scale the prediction error by running statistics, or as 5e - 4.25."""
    psi_offset: float = 0.0
    """Added to psi. A positive offset rewards every step that does not terminate."""
    curiosity_weight: NonNegativeFloat = 1.0
    """Multiplies the curiosity term."""
    beta: NonNegativeFloat = 0.10
    """The weight of PBRS."""
    keep_potential: bool = False
    """Keep Phi when the budget runs out, where the default sets it to 0."""


class AgentSettings(SettingsModel):
    """All settings that a built-in learner can read."""

    grid: int = 5
    """K: cells along a side."""
    stop_action: bool = False
    """Add a fifth action that declares the goal. Only a correct declaration succeeds."""
    train_budgets: tuple[PositiveInt, ...] = ()
    """Further budgets that a PPO agent trains with, on the run's grid."""
    train_grids: tuple[PositiveInt, ...] = ()
    """Further grid sizes that a PPO agent trains on, each with its published budget."""
    history: HistorySettings = HistorySettings()
    pretrain: PretrainSettings = PretrainSettings()
    ppo: PPOSettings = PPOSettings()
    reward: RewardSettings = RewardSettings()
    belief: BeliefSettings = BeliefSettings()
    options: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Constructor arguments of plugins, by plugin name, such as options.rnd.weight."""

    @property
    def has_task_variants(self) -> bool:
        """Whether training mixes budgets or grid sizes, which then become inputs of the agent."""
        return bool(self.train_budgets or self.train_grids)

    @property
    def action_count(self) -> int:
        """The four moves, and the stop action if it is enabled."""
        return 4 + self.stop_action


def list_setting_keys(*names: str) -> frozenset[str]:
    """Expand each name of a table of `AgentSettings` to its dotted keys; keep other names."""
    keys: set[str] = set()
    for name in names:
        field = AgentSettings.model_fields.get(name)
        table = getattr(field and field.annotation, "model_fields", None)
        keys.update([f"{name}.{key}" for key in table] if table else [name])
    return frozenset(keys)

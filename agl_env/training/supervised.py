"""The supervised training loop of agents and encoders, for one model or a stack of them."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from agl_env.errors import AGLError
from agl_env.settings import SupervisedSettings
from agl_env.training.capture import CapturedFunction, UniformBuffer
from agl_env.training.checkpoint import OptimizerState
from agl_env.training.cohort import Cohort, iterate_cohorts
from agl_env.training.devices import autocast, benefits_from_bf16
from agl_env.training.stacking import OptimizerSlice, clip_gradient_norms
from agl_env.training.stage import Round, TrainingStage

WARM_UP_FRACTION = 0.05
MAX_GRADIENT_NORM = 1.0

type LossFunction = Callable[[np.random.Generator], Mapping[str, Tensor]]


def compute_cosine_schedule(progress: float) -> float:
    """Return the learning-rate factor at `progress` in [0, 1]: linear warm-up, cosine decay."""
    return min(progress / WARM_UP_FRACTION, (1 + math.cos(math.pi * progress)) / 2)


def split_steps(step_count: int, round_count: int) -> list[range]:
    """Split `range(step_count)` into at most `round_count` ranges, the longer ones first."""
    length, remainder = divmod(step_count, round_count := min(round_count, step_count))
    starts = [index * length + min(index, remainder) for index in range(round_count + 1)]
    return [range(starts[index], starts[index + 1]) for index in range(round_count)]


@dataclass
class SupervisedLoop:
    """Minimises the sum of `losses`, and keeps the weights with the highest validation "score".

    Attributes:
        model: A module, or the result of `stack_modules`.
        losses: Samples a batch, and returns named losses: scalars, or [T] for a stack.
        settings: The number of steps, the batch size and the peak learning rate.
        validate: Returns each trial's validation metrics after a round.
        optimizer: By default AdamW. A parameter group's "boost" multiplies its learning rate.
        rounds: The number of validations and checkpoints.
        capturable: Declares that `losses` and `optimizer` meet the conditions of
            `CapturedFunction`. `losses` then draws from torch or `uniform`, not from its argument.
        prepare_round: Called before each round. It may replace tensors that `losses` reads.
        schedule: Maps the fraction of steps done to a learning-rate factor.
        mixed_precision: Whether to use bf16 where that is faster.
        max_gradient_norm: None disables clipping.
        uniform: Refilled before each step, from each trial's own stream.
    """

    model: nn.Module
    losses: LossFunction
    settings: SupervisedSettings
    validate: Callable[[], Sequence[Mapping[str, float]]]
    optimizer: torch.optim.Optimizer | None = None
    rounds: int = 10
    capturable: bool = False
    prepare_round: Callable[[np.random.Generator], None] | None = None
    schedule: Callable[[float], float] = compute_cosine_schedule
    mixed_precision: bool = True
    max_gradient_norm: float | None = MAX_GRADIENT_NORM
    uniform: UniformBuffer | None = None

    def train(self, cohort: Cohort, models: Sequence[nn.Module]) -> None:
        """Train the cohort's `models`, which share their weights with `model`."""
        self._stage, self._trial_count = cohort.stages[0], len(models)
        self._optimizer = optimizer = self.optimizer or torch.optim.AdamW(
            self.model.parameters(), betas=(0.9, 0.98), fused=True
        )
        states: list[OptimizerState] = [optimizer]
        if len(models) > 1:
            states = [OptimizerSlice(optimizer, trial) for trial in range(len(models))]
        spans, step = split_steps(self.settings.steps, self.rounds), None
        for rounds in cohort.iterate_rounds(len(spans), models, states):
            first, start_time = next(iter(rounds.values())), time.perf_counter()
            self._rng, span = first.rng, spans[first.index]
            if self.prepare_round:
                self.prepare_round(first.rng)
            if step is None or self.prepare_round:
                step = self._create_step()
            mean_losses = self._train_round(step, span, rounds)
            rate = len(span) * self.settings.batch / (time.perf_counter() - start_time)
            for trial in rounds:
                if not math.isfinite(sum(mean_losses[trial].values())):
                    message = f"the {self._stage.name} loss is no longer finite; lower its lr"
                    cohort.errors[trial] = AGLError(message)
            if not (live_trials := sorted(rounds.keys() - cohort.errors.keys())):
                continue
            self.model.eval()
            with torch.no_grad():
                metrics = self._stage.process_group.broadcast_value(self.validate())
            for trial in live_trials:
                rounds[trial].metadata.update(metrics[trial], step=span.stop)
                scalars = mean_losses[trial] | {"examples_per_second": rate}
                scalars |= {f"val_{name}": value for name, value in metrics[trial].items()}
                cohort.stages[trial].log_scalars(span.stop, scalars)
        self.model.eval()

    def _create_step(self) -> CapturedFunction[Tensor]:
        stage = self._stage
        self._uses_bf16 = self.mixed_precision and benefits_from_bf16(self.model, stage.device)
        enabled = self.capturable and stage.cuda_graphs and stage.process_group.size == 1
        step = CapturedFunction(self._take_step, stage.device, enabled)
        if step.enabled:
            for group in self._optimizer.param_groups:
                group.update(lr=torch.zeros((), device=stage.device), capturable=True)
        return step

    def _train_round(
        self, step: CapturedFunction[Tensor], span: range, rounds: Mapping[int, Round]
    ) -> list[dict[str, float]]:
        """Take the steps of `span`, and return each trial's mean losses."""
        self.model.train()
        if self.uniform:
            self.uniform.seed_streams({trial: each.rng for trial, each in rounds.items()})
        total = torch.zeros((), device=self._stage.device)
        for index in span:
            rate = self.settings.lr * self.schedule((index + 0.5) / self.settings.steps)
            for group in self._optimizer.param_groups:
                if step.enabled:
                    group["lr"].fill_(rate * group.get("boost", 1))
                else:
                    group["lr"] = rate * group.get("boost", 1)
            if self.uniform:
                self.uniform.draw_values()
            total = total + step()
        means = (total / len(span)).view(-1, self._trial_count).T.tolist()
        return [dict(zip(self._loss_names, row, strict=True)) for row in means]

    def _take_step(self) -> Tensor:
        with autocast(self._stage.device, self._uses_bf16):
            losses = self.losses(self._rng)
        self._loss_names, values = list(losses), torch.stack(list(losses.values()))
        self._optimizer.zero_grad()
        values.sum().backward()
        self._stage.process_group.average_gradients(self.model.parameters())
        if self.max_gradient_norm is not None:
            clip_gradient_norms(self.model.parameters(), self.max_gradient_norm, self._trial_count)
        self._optimizer.step()
        return values.detach()


def train_model(
    model: nn.Module,
    losses: LossFunction,
    settings: SupervisedSettings,
    stage: TrainingStage,
    validate: Callable[[], Mapping[str, float]],
    optimizer: torch.optim.Optimizer | None = None,
    rounds: int = 10,
    **options: Any,
) -> None:
    """Train one model in `stage`. The other arguments are the attributes of `SupervisedLoop`.

    Raises:
        AGLError: If a loss is not finite, or the checkpoint is damaged.
    """
    loop = SupervisedLoop(
        model, losses, settings, lambda: [validate()], optimizer, rounds, **options
    )
    errors: list[Exception | None] = [None]
    for cohort in iterate_cohorts([stage], errors):
        loop.train(cohort, [model])
    if errors[0]:
        raise errors[0]

"""Pretraining of history encoders on trajectories that do not depend on the goal."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from agl_agents.common.layers import sample_observations
from agl_agents.common.offset_window import get_offset_window
from agl_agents.common.task_context import add_context
from agl_agents.common.trajectories import Trajectories, count_trajectory_draws, sample_trajectories
from agl_agents.history.model import GOAL_RADIUS, HistoryEncoder
from agl_agents.settings import AgentSettings, PretrainSettings
from agl_env.core.simulator import SearchSimulator
from agl_env.training.capture import UniformBuffer
from agl_env.training.cohort import iterate_cohorts
from agl_env.training.stacking import share_weights, stack_modules
from agl_env.training.stage import TrainingStage
from agl_env.training.supervised import SupervisedLoop

VALIDATION_TRAJECTORIES = 1024


def compute_dynamics_losses(
    model: HistoryEncoder,
    simulator: SearchSimulator,
    batch: Trajectories,
    settings: PretrainSettings,
    trial_count: int = 1,
) -> dict[str, Tensor]:
    """Return the weighted losses, each [T].

    They are BCE(which actions reduce the distance), alpha * MSE(next feature), and, if its weight
    is positive, the cross-entropy of the goal's offset.
    """
    observations = batch.observations
    if model.uses_context:
        observations = add_context(observations, simulator.grid.size)
    features = model.encode_features(observations)
    at_observation, at_action = model(
        batch.observations["cue"][:, 0], features[:, :-1], batch.actions
    )
    cell, goal = batch.state.cell[:, :-1], batch.state.goal[:, :-1]
    labels = simulator.grid.get_approaching_actions(cell, goal).float()
    logits = model.predict_actions(at_observation).float()
    bce = F.binary_cross_entropy_with_logits(logits, labels, reduction="none").mean(-1)
    mse = (model.predict_next(at_action) - features[:, 1:]).square().mean(-1)
    active = batch.active.reshape(trial_count, -1)
    weight = active / active.sum(1, keepdim=True)
    losses = {"action_loss": bce, "feature_loss": settings.alpha * mse}
    if settings.goal_weight:
        window = get_offset_window(simulator.grid.size, GOAL_RADIUS, cell.device)
        offset = window.position[cell, goal]
        log_p = model.predict_goal(at_observation).float().log_softmax(-1)
        losses["goal_loss"] = -settings.goal_weight * log_p.gather(2, offset[..., None])
    return {name: (weight * loss.view_as(weight)).sum(1) for name, loss in losses.items()}


def create_pretraining_loop(
    models: Sequence[HistoryEncoder],
    train: Sequence[SearchSimulator],
    val: SearchSimulator,
    settings: PretrainSettings,
    capturable: bool = True,
) -> SupervisedLoop:
    """Stack `models`, and return the loop that trains the stack.

    Each simulator in `train` gets an equal share of a batch, rounded up.
    """
    model, trial_count = stack_modules(models), len(models)
    share_weights(model, models)
    device, batch_size = val.tables.goal.device, -(-settings.batch // len(train))
    sizes = [batch_size * count_trajectory_draws(simulator) for simulator in train]
    uniform = UniformBuffer(trial_count, sum(sizes), device)
    val_batch_count = -(-VALIDATION_TRAJECTORIES // settings.batch)
    shape = (val_batch_count, settings.batch, count_trajectory_draws(val))
    val_draws = torch.rand(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    val_batches = [
        sample_trajectories(val, draws.repeat(trial_count, 1), settings.trajectories)
        for draws in val_draws.to(device)
    ]

    def compute_losses(_: object) -> dict[str, Tensor]:
        losses = []
        for simulator, draws in zip(train, uniform.values.split(sizes, 1), strict=True):
            rows = draws.reshape(trial_count * batch_size, -1)
            batch = sample_trajectories(simulator, rows, settings.trajectories)
            losses.append(compute_dynamics_losses(model, simulator, batch, settings, trial_count))
        return {name: torch.stack([each[name] for each in losses]).mean(0) for name in losses[0]}

    def validate() -> list[dict[str, float]]:
        losses = [
            compute_dynamics_losses(model, val, batch, settings, trial_count)
            for batch in val_batches
        ]
        means = torch.stack([torch.stack(list(each.values()), 1) for each in losses]).mean(0)
        return [dict(zip(losses[0], row, strict=True), score=-sum(row)) for row in means.tolist()]

    return SupervisedLoop(
        model, compute_losses, settings, validate, capturable=capturable, uniform=uniform
    )


def pretrain_encoders(
    models: Sequence[HistoryEncoder],
    train: Sequence[SearchSimulator],
    val: SearchSimulator,
    settings: PretrainSettings,
    stages: Sequence[TrainingStage],
    capturable: bool = True,
) -> list[Exception | None]:
    """Pretrain each model in its stage, and keep the weights with the lowest validation loss.

    Models whose stages have one seed and one checkpoint are trained once.

    Returns:
        For each model, the error that ended its training, or None.
    """
    keys = [(stage.seed, stage.checkpoint_path) for stage in stages]
    distinct = list(dict.fromkeys(keys))
    trained = [models[keys.index(key)] for key in distinct]
    distinct_stages = [stages[keys.index(key)] for key in distinct]
    # Under the training protocol, so that the model never sees the distances of the test.
    val = SearchSimulator(
        val.tables, train[0].tasks.protocol, train[0].budget, train[0].stop_action
    )
    errors: list[Exception | None] = [None] * len(distinct)
    for cohort in iterate_cohorts(distinct_stages, errors):
        members = cohort.select_members(trained)
        for model, stage in zip(members, cohort.stages, strict=True):
            model.fit_scales(sample_observations(train[0], stage))
        create_pretraining_loop(members, train, val, settings, capturable).train(cohort, members)
    for model, key in zip(models, keys, strict=True):
        model.zero_grad()
        model.load_state_dict(trained[distinct.index(key)].state_dict())
    return [errors[distinct.index(key)] for key in keys]


def estimate_encoder_bytes(settings: AgentSettings, budget: int) -> int:
    """Return the approximate peak memory of one history encoder in pretraining and in PPO."""
    history, token_count = settings.history, 2 * budget + 2
    weights = history.layers * history.width * (3 * history.width + 2 * history.mlp)
    per_token = 10 * history.width + 2 * history.mlp
    pretraining = settings.pretrain.batch * token_count * history.layers * per_token
    cache = history.layers * token_count * 2 * history.width // history.heads
    rollout = settings.ppo.envs * (cache + settings.ppo.rollout * per_token // 2)
    return 4 * (5 * weights + max(pretraining, rollout))

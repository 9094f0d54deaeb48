"""Train the likelihood model on random walks, by cross-entropy with the true goal."""

import math
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, pad

from agl_agents.belief.model import CENTRE_VOTE, Likelihood, VisitStatistics
from agl_agents.common.trajectories import compute_masked_mean
from agl_agents.settings import BeliefSettings
from agl_env.core.grid import ACTION_COUNT
from agl_env.core.simulator import SearchSimulator, State, TaskSpec
from agl_env.training.stage import TrainingStage
from agl_env.training.supervised import train_model
from agl_env.utils.arrays import is_host_device, match_array_backend

# Stored: they name checkpoints and seed their random generators.
STAGE_NAME, DECLARATION_STAGE_NAME = "belief", "declaration"
MAX_WALK_LENGTH = 12  # visits; votes are local, so longer walks add no information
STATISTICS_BATCH_COUNT, STATISTICS_BATCH_SIZE = 16, 256  # walks for the closed-form layers
Q_LOSS_WEIGHT = 0.3
DECLARATION_STEP_SHARE, DECLARATION_LEARNING_RATE = 0.1, 0.1


class RandomWalks(NamedTuple):
    """N walks of T visits.

    Attributes:
        state: Fields [N, T, ...].
        action: [N, T], the action that led to each visit; -1 at the start.
        evidence: [N, T, E].
        previous_evidence: [N, T, E], the evidence of the visit before.
    """

    state: State
    action: Tensor
    evidence: Tensor
    previous_evidence: Tensor


@lru_cache(maxsize=2)
def get_log_prior(task_spec: TaskSpec, device: torch.device) -> Tensor:
    """Return the log prior [start, goal]. It is finite, so the posterior is always defined."""
    return torch.as_tensor(np.log(task_spec.prior + 1e-30), dtype=torch.float32, device=device)


def _sample_walks(simulator: SearchSimulator, rng: np.random.Generator, count: int) -> RandomWalks:
    """Sample walks that prefer unvisited cells, as the planner's routes do."""
    grid, device = simulator.grid, simulator.grid.moves.device
    moves, legal = grid.moves[:, :ACTION_COUNT], grid.legal[:, :ACTION_COUNT]  # never stop
    if is_host_device(device):
        uniform = rng.random((count, 2))
    else:
        uniform = torch.rand(count, 2, dtype=torch.float64, device=device)
    states = [simulator.create_random_state(uniform)]
    actions = [torch.full_like(states[0].cell, -1)]
    move_count = min(simulator.max_steps, MAX_WALK_LENGTH) - 1
    for noise in torch.rand(move_count, count, ACTION_COUNT, device=device):
        state = states[-1]
        is_unvisited = ~state.visited.gather(1, moves[state.cell])
        actions.append((noise + is_unvisited + legal[state.cell]).argmax(1))
        states.append(simulator.step(state, actions[-1]))
    state = State._make(torch.stack(field, 1) for field in zip(*states, strict=True))
    evidence = simulator.tables.get_evidence(state.target, state.cell)
    return RandomWalks(state, torch.stack(actions, 1), evidence, evidence.roll(1, 1))


def _fit_closed_form_layers(
    model: Likelihood, simulator: SearchSimulator, rng: np.random.Generator
) -> None:
    batches = []
    for _ in range(STATISTICS_BATCH_COUNT):
        state, action, current, previous = _sample_walks(simulator, rng, STATISTICS_BATCH_SIZE)
        active = state.left > 0
        batches.append([field[active] for field in (previous, current, action, state.target)])
    previous, current, action, target = map(torch.cat, zip(*batches, strict=True))
    tables = simulator.tables
    is_contiguous = [
        not (scene.gap or (scene.perturbation and scene.perturbation.position))
        for scene in tables.scenes
    ]
    touching = np.array(is_contiguous)[tables.targets.scene]
    model.standardise.fit(current)
    previous, current = model.standardise(previous), model.standardise(current)
    model.continuity.fit(previous, current, action, match_array_backend(touching, target)[target])


def compute_losses(
    model: Likelihood,
    simulator: SearchSimulator,
    log_prior: Tensor,
    batch_size: int,
    rng: np.random.Generator,
) -> dict[str, Tensor]:
    """Compute the scalar losses "goal" and "q" on `batch_size` new walks.

    Both cover the visits before the goal's. With the stop action, walks continue past the goal, and
    the loss "declaration" covers all visits, with visited cells as candidates.

    `log_prior` is the result of `get_log_prior`. On a GPU, `rng` is unused, shapes are static, and
    nothing synchronises with the host or is copied from it.
    """
    state, action, evidence, previous_evidence = _sample_walks(simulator, rng, batch_size)
    visit_count = state.visited.sum(-1)
    is_new = visit_count.diff(prepend=torch.zeros_like(visit_count[:, :1]))[..., None]
    visits = model.encode_visit(
        previous_evidence, evidence, action, state.cell, simulator.grid.size
    )
    statistics = VisitStatistics._make(field.cumsum(1) for field in visits.scale(is_new))
    log_likelihood, q_logit = model(statistics)
    logits, is_searching = log_prior[state.start] + log_likelihood, state.least > 0
    goal_log_probability = _select_goal(logits.masked_fill(state.visited, -1e4), state.goal)
    q_loss = binary_cross_entropy_with_logits(
        q_logit[:, :-1], goal_log_probability[:, 1:].detach().exp(), reduction="none"
    )
    is_adjacent = (state.distance[:, 1:] == 1) & is_searching[:, 1:]
    losses = {
        "goal": -compute_masked_mean(goal_log_probability, is_searching),
        "q": Q_LOSS_WEIGHT * (q_loss * is_adjacent).sum() / is_adjacent.sum().clamp(min=1),
    }
    if simulator.stop_action:
        losses["declaration"] = -_select_goal(logits, state.goal).mean()
    return losses


def _select_goal(logits: Tensor, goal: Tensor) -> Tensor:
    """Return the log probability [...] of `goal` under `logits` [..., cells]."""
    return logits.log_softmax(-1).gather(-1, goal[..., None])[..., 0]


def train_likelihood(
    model: Likelihood,
    simulator: SearchSimulator,
    settings: BeliefSettings,
    stage: TrainingStage,
    validate: Callable[[], Mapping[str, float]],
) -> None:
    """Fit the closed-form layers of `model`, then train the others by gradient descent.

    Args:
        model: The model, on the device of `simulator`.
        simulator: The training scenes, with a matcher.
        settings: Steps, batch size and learning rate.
        stage: Seeds, checkpoints and logs the training.
        validate: Returns validation metrics after each round.
    """
    _fit_closed_form_layers(model, simulator, stage.reseed())
    log_prior = get_log_prior(simulator.task_spec, stage.device)
    loss_function = partial(compute_losses, model, simulator, log_prior, settings.batch)
    # Without an evidence table, each step calls the matcher, which may not support graph capture.
    capturable = simulator.tables.evidence_table is not None
    train_model(model, loss_function, settings, stage, validate, capturable=capturable)
    if not simulator.stop_action:
        simulator = SearchSimulator(
            simulator.tables, simulator.tasks.protocol, simulator.budget, stop_action=True
        )
        stage = stage.with_name(DECLARATION_STAGE_NAME)
        _train_centre_vote(model, simulator, log_prior, settings, stage, capturable)


def _train_centre_vote(
    model: Likelihood,
    simulator: SearchSimulator,
    log_prior: Tensor,
    settings: BeliefSettings,
    stage: TrainingStage,
    capturable: bool,
) -> None:
    """Adapt `model` to the stop action, changing only weights that no other task reads."""
    frozen, vote = deepcopy(model).requires_grad_(False), model.vote
    stage.reseed()
    residual = nn.Linear(vote.in_features, CENTRE_VOTE.stop - CENTRE_VOTE.start).to(stage.device)
    padding = (CENTRE_VOTE.start, vote.out_features - CENTRE_VOTE.stop)
    frozen.vote.register_forward_hook(lambda _, args, votes: votes + pad(residual(*args), padding))

    def compute_declaration_loss(rng: np.random.Generator) -> dict[str, Tensor]:
        losses = compute_losses(frozen, simulator, log_prior, settings.batch, rng)
        return {"declaration": losses["declaration"]}

    steps = math.ceil(DECLARATION_STEP_SHARE * settings.steps)
    schedule = settings.model_copy(update={"steps": steps, "lr": DECLARATION_LEARNING_RATE})
    train_model(
        residual, compute_declaration_loss, schedule, stage, dict, rounds=1, capturable=capturable
    )
    with torch.no_grad():
        vote.weight[CENTRE_VOTE] += residual.weight
        vote.bias[CENTRE_VOTE] += residual.bias

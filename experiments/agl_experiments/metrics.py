"""Compute the metrics of a result row from episodes: SR, SG, lift, intervals and failure kinds."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from agl_agents.common.rollout import Episodes
from agl_env.core.blind_optimum import (
    BlindOptimum,
    compute_random_hit_probability,
    get_blind_optimum,
)
from agl_env.core.grid import get_grid
from agl_env.core.simulator import TaskSpec
from agl_experiments import intervals

# Rounding removes only the noise of summation order, so that equal scores compare equal.
SCORE_DECIMALS = 12
RESIDUAL_DECIMALS = 8


@dataclass(frozen=True)
class ReferenceScores:
    """What can be scored without imagery. The arrays are [start, goal]."""

    blind: BlindOptimum
    blind_final_distance: np.ndarray
    random_sr: float


def compute_metrics(episodes: Episodes, task_spec: TaskSpec) -> dict[str, Any]:
    """Return the measured fields of a result row.

    Args:
        episodes: All tasks of `task_spec`, or a sample of them, with their weights.
        task_spec: The grid, budget and task distribution that the references are solved for.
    """
    references = _compute_references(task_spec)
    distances = get_grid(task_spec.grid).distance
    by_distance = {
        str(distance): _score_subset(
            episodes,
            np.flatnonzero(episodes.initial == distance),
            task_spec.prior * (distances == distance),
            task_spec.grid,
            references,
        )
        for distance in np.unique(episodes.initial)
    }
    residuals = intervals.compute_scene_residuals(episodes.success, episodes.weight, episodes.scene)
    return {
        "episodes": len(episodes.weight),
        **_score_subset(episodes, slice(None), task_spec.prior, task_spec.grid, references),
        "blind_exact": references.blind.exact,
        "random_sr": references.random_sr,
        "by_distance": by_distance,
        **analyze_routes(episodes, task_spec.grid),
        "sr_residuals": intervals.fold_residuals(residuals).round(RESIDUAL_DECIMALS).tolist(),
    }


def analyze_routes(episodes: Episodes, grid_size: int) -> dict[str, Any]:
    """Return the failure kinds as fractions of all episodes, the revisit rate and the excess steps.

    A failure counts once, as the first kind that applies.
    """
    route, weights, success = episodes.route, episodes.weight, episodes.success
    distances = get_grid(grid_size).distance.astype(np.int16)[route, episodes.goal[:, None]]
    move_counts = episodes.move_count
    revisit_counts = move_counts - np.count_nonzero(np.diff(np.sort(route), axis=1), axis=1)
    closest = distances.min(1)
    kinds = {
        "near_miss": closest == 1,
        "loop": revisit_counts >= 2,
        "lost_progress": (2 * closest <= episodes.initial) & (episodes.final >= closest + 2),
        "non_convergent": episodes.final >= episodes.initial,
        "partial_progress": ~success,
    }
    first_kind = np.argmax(list(kinds.values()), axis=0)
    fractions = np.bincount(first_kind, weights * ~success, len(kinds))
    # With the stop action an agent may never move, and then has no revisits.
    move_weights = weights * move_counts if move_counts.any() else weights
    revisit_rate = intervals.estimate_mean(
        revisit_counts / move_counts.clip(1), move_weights, episodes.scene
    )
    analysis = {
        "failures": dict(zip(kinds, fractions.tolist(), strict=True)),
        **_describe_estimate("revisit_rate", revisit_rate, 1),
    }
    if not success.any():
        return analysis | {"excess_steps": None, "excess_steps_ci": None}
    excess_steps = intervals.estimate_mean(
        move_counts - episodes.initial, weights * success, episodes.scene
    )
    return analysis | _describe_estimate("excess_steps", excess_steps, route.shape[1] - 1)


@lru_cache(maxsize=4)  # the trials of a batch share one TaskSpec
def _compute_references(task_spec: TaskSpec) -> ReferenceScores:
    size, budget, stop_action = task_spec.grid, task_spec.budget, task_spec.stop_action
    grid = get_grid(size, stop_action)
    blind = get_blind_optimum(size, budget, task_spec.prior, stop_action)
    cells = np.arange(grid.cells)
    for actions in blind.actions.T:
        cells = grid.moves[cells, actions]
    random_hit = compute_random_hit_probability(size, budget, stop_action)
    random_sr = float((task_spec.prior * random_hit).sum())
    return ReferenceScores(blind, grid.distance[cells] * ~blind.hit, random_sr)


def _score_subset(
    episodes: Episodes,
    subset: np.ndarray | slice,
    prior: np.ndarray,
    grid_size: int,
    references: ReferenceScores,
) -> dict[str, Any]:
    """Score the episodes at the indices `subset`, whose tasks follow `prior` [start, goal]."""
    weights, scenes, final = episodes.weight[subset], episodes.scene[subset], episodes.final[subset]
    success = episodes.success[subset].astype(float)
    blind_success = references.blind.hit[episodes.route[subset, 0], episodes.goal[subset]]
    sr, sg, lift = (
        intervals.estimate_mean(values, weights, scenes)
        for values in (success, final, success - blind_success)
    )
    blind_sr = _round_score(np.average(references.blind.hit, weights=prior))
    return {
        **_describe_estimate("sr", sr, 1),
        **_describe_estimate("sg", sg, get_grid(grid_size).diameter),
        "blind_sr": blind_sr,
        "blind_sg": _round_score(np.average(references.blind_final_distance, weights=prior)),
        # On a sample of tasks, the paired mean can leave the range that the exact blind SR allows.
        "lift": _round_score(min(max(lift.mean, -blind_sr), 1 - blind_sr)),
        "lift_ci": list(map(_round_score, intervals.compute_lift_interval(lift, sr, blind_sr))),
    }


def _describe_estimate(name: str, estimate: intervals.Estimate, maximum: float) -> dict[str, Any]:
    interval = intervals.compute_bounded_interval(estimate, maximum)
    return {name: _round_score(estimate.mean), f"{name}_ci": list(map(_round_score, interval))}


def _round_score(value: float) -> float:
    return round(float(value), SCORE_DECIMALS) + 0.0  # adding 0.0 turns -0.0 into 0.0

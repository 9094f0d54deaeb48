"""95% confidence intervals over scenes, sampled tasks and seeds.

A score is a weighted mean over episodes, and the episodes of one scene are correlated, so the scene
is the sampling unit. Task sampling is independent between scenes, so the variance between scenes
contains its noise. Where scenes are few, that variance is often zero or far too small, and a floor
applies: the variance of a mean of independent episodes.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from scipy import special

TAIL_PROBABILITY = 0.025
NORMAL_QUANTILE = float(special.ndtri(1 - TAIL_PROBABILITY))
# J scenes count as at most this times J^2 independent episodes: a few similar scenes do not show
# that scenes are similar. This and PSEUDO_COUNT were chosen in coverage simulations.
EPISODES_PER_SQUARED_SCENE = 8
# Unobserved outcomes that each bound allows for, since scores near a limit are skewed.
PSEUDO_COUNT = 2
MAX_RESIDUAL_COUNT = 64

type Interval = tuple[float, float]


@dataclass(frozen=True)
class Estimate:
    """A weighted mean and its uncertainty.

    Attributes:
        mean: The point estimate.
        variance: The variance of `mean`.
        scene_count: The effective number of scenes; the degrees of freedom are one fewer.
        episode_count: The effective number of episodes.
    """

    mean: float
    variance: float
    scene_count: float
    episode_count: float


def compute_t_quantile(sample_count: Any, tail_probability: float = TAIL_PROBABILITY) -> Any:
    """Return the t quantile for the mean of `sample_count` values; NaN for a single value."""
    return special.stdtrit(sample_count - 1, 1 - tail_probability)


def limit_episode_count(episode_count: Any, scene_count: Any) -> Any:
    """Return the number of independent episodes that the episodes of these scenes count as."""
    return np.minimum(episode_count, EPISODES_PER_SQUARED_SCENE * scene_count**2)


def compute_scene_residuals(
    values: np.ndarray, weights: np.ndarray, scenes: np.ndarray
) -> np.ndarray:
    """Return [scenes]: terms whose squares sum to the variance of the weighted mean (CR2).

    Args:
        values: [N], one per episode.
        weights: [N], with any positive sum.
        scenes: [N] scene indices.
    """
    weights = weights / weights.sum()
    leverages = np.bincount(scenes, weights)
    residuals = np.bincount(scenes, weights * (values - weights @ values))
    return (residuals / np.sqrt(np.maximum(1 - leverages, 1e-12)))[leverages > 0]


def estimate_mean(values: np.ndarray, weights: np.ndarray, scenes: np.ndarray) -> Estimate:
    """Estimate a weighted mean over episodes. The arguments are `compute_scene_residuals`'s."""
    weights = weights / weights.sum()
    mean = weights @ values
    scene_weights = np.bincount(scenes, weights)
    scene_count = 1 / (scene_weights @ scene_weights)  # Kish's effective sample size
    if np.count_nonzero(scene_weights) > 1:
        scene_count = max(scene_count, 2)
    episode_count = limit_episode_count(1 / (weights @ weights), scene_count)
    residuals = compute_scene_residuals(values, weights, scenes)
    variance = max(residuals @ residuals, weights @ (values - mean) ** 2 / episode_count)
    return Estimate(float(mean), float(variance), float(scene_count), float(episode_count))


def compute_bounded_interval(estimate: Estimate, maximum: float = 1) -> Interval:
    """Return the interval of a mean of values in [0, `maximum`].

    This is Korn and Graubard's interval: Clopper-Pearson's at the effective sample size, which is
    reduced by the ratio of the normal to the t quantile, squared. One scene gives the whole range.
    """
    if estimate.scene_count < 2:
        return 0.0, float(maximum)
    p, variance = min(max(estimate.mean / maximum, 0), 1), estimate.variance / maximum**2
    has_variance = variance > 1e-20 and 0 < p < 1
    n = p * (1 - p) / variance if has_variance else estimate.episode_count
    n *= (NORMAL_QUANTILE / compute_t_quantile(estimate.scene_count)) ** 2

    def compute_lower_bound(p: float) -> float:
        if p < 1e-12:
            return 0.0
        failures = n * (1 - p) + 1 + PSEUDO_COUNT * p
        return float(special.betaincinv(n * p, failures, TAIL_PROBABILITY))

    return maximum * compute_lower_bound(p), maximum * (1 - compute_lower_bound(1 - p))


def compute_paired_margin(
    variance: Any, scene_count: Any, episode_count: Any, tail_probability: float = TAIL_PROBABILITY
) -> Any:
    """Return the half width for a mean of paired differences in success; NaN for one scene.

    The second term allows for tasks on which the pair differs, although none was sampled.
    """
    quantile = compute_t_quantile(scene_count, tail_probability)
    return quantile * variance**0.5 + PSEUDO_COUNT * quantile**2 / (2 * episode_count)


def compute_lift_interval(lift: Estimate, sr: Estimate, blind_sr: float) -> Interval:
    """Return the interval of lift, within its range [-`blind_sr`, 1 - `blind_sr`].

    Args:
        lift: The mean of the agent's success minus the blind route's, on the same tasks.
        sr: The mean of the agent's success. Lift inherits the skew of its interval.
        blind_sr: The exact SR of the blind routes.
    """
    if lift.scene_count < 2:
        return -blind_sr, 1 - blind_sr
    margin = compute_paired_margin(lift.variance, lift.scene_count, lift.episode_count)
    scale = (lift.variance / max(lift.variance, sr.variance, 1e-20)) ** 0.5
    sr_low, sr_high = compute_bounded_interval(sr)
    low = lift.mean - max(margin, scale * (sr.mean - sr_low))
    high = lift.mean + max(margin, scale * (sr_high - sr.mean))
    low, high = np.clip([low, high], -blind_sr, 1 - blind_sr).tolist()
    return low, high


def combine_margins(
    scene_margin: Any,
    seed_deviation: Any,
    seed_count: Any,
    tail_probability: float = TAIL_PROBABILITY,
) -> Any:
    """Add the t interval over seeds to a margin over scenes, in quadrature.

    Each term keeps its own t quantile (Banerjee's rule), since pooled degrees of freedom cover too
    little with two seeds or scenes. A single seed adds nothing.
    """
    quantile = compute_t_quantile(seed_count, tail_probability)
    seed_margin = quantile * seed_deviation / seed_count**0.5
    return np.hypot(scene_margin, np.nan_to_num(seed_margin))


def fold_residuals(residuals: np.ndarray, max_count: int = MAX_RESIDUAL_COUNT) -> np.ndarray:
    """Sum scene residuals in at most `max_count` fixed, pseudo-random groups of scenes."""
    if len(residuals) <= max_count:
        return residuals
    return np.bincount(_shuffle_indices(len(residuals)) % max_count, residuals)


def average_residuals(residual_lists: list[Any]) -> np.ndarray:
    """Return the residuals of an unweighted mean of scores, from those of each score."""
    count = min(map(len, residual_lists))
    return np.mean([fold_residuals(np.asarray(each), count) for each in residual_lists], axis=0)


@cache
def _shuffle_indices(count: int) -> np.ndarray:
    # NumPy guarantees the stream of a bit generator, unlike that of Generator.permutation.
    return np.argsort(np.random.PCG64(0).random_raw(count), kind="stable")

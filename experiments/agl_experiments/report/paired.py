"""Paired differences between variants: their intervals, tests and minimum detectable effects.

A difference is paired by seed and, for SR, by scene. Its p-value is the level at which its interval
reaches zero, so the test and the interval agree before Holm's correction.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import exp, inf, isfinite, isnan, log, nan
from typing import Any

import numpy as np
from scipy import optimize, special

from agl_experiments import intervals
from agl_experiments.artifacts.result_schema import RESIDUALS_COLUMN, ResultRow

SIGNIFICANCE_LEVEL = 2 * intervals.TAIL_PROBABILITY
POWER = 0.8
MIN_P_VALUE = 1e-12
ZERO_TOLERANCE = 1e-9

type SeedRows = Mapping[int, ResultRow]  # the rows of one variant in one setting, by seed


@dataclass(frozen=True)
class PairedDifference:
    """A mean of paired differences, and its two sources of error.

    Attributes:
        mean: The point estimate.
        pair_count: The number of paired seeds.
        seed_deviation: The standard deviation of the seeds' differences.
        scene_variance: The variance of `mean` over scenes; infinite if it cannot be estimated.
        scene_count: The number of scenes.
        episode_count: The number of independent episodes that the evaluation counts as.
    """

    mean: float = nan
    pair_count: int = 0
    seed_deviation: float = nan
    scene_variance: float = 0.0
    scene_count: float = inf
    episode_count: float = inf

    def compute_margin(self, level: float = SIGNIFICANCE_LEVEL) -> float:
        """Return the half width of the interval with coverage 1 - `level`."""
        if self.pair_count < 2:  # one pair cannot separate the variant's effect from the seed's
            return nan
        if not isfinite(self.scene_variance):
            return inf
        scene_margin = intervals.compute_paired_margin(
            self.scene_variance, self.scene_count, self.episode_count, level / 2
        )
        return float(
            intervals.combine_margins(scene_margin, self.seed_deviation, self.pair_count, level / 2)
        )

    def compute_p_value(self) -> float:
        """Return the two-sided p-value of a zero difference; NaN with fewer than two pairs."""

        def compute_excess(log_level: float) -> float:
            return abs(self.mean) - ZERO_TOLERANCE - self.compute_margin(exp(log_level))

        if self.pair_count < 2:
            return nan
        if compute_excess(0) <= 0:
            return 1.0
        if compute_excess(log(MIN_P_VALUE)) >= 0:
            return MIN_P_VALUE
        return exp(optimize.brentq(compute_excess, log(MIN_P_VALUE), 0, xtol=1e-8))

    def compute_detectable_effect(self, level: float) -> float:
        """Return the true difference that a test at `level` detects with probability `POWER`.

        This is the margin with each t quantile replaced by the noncentrality that gives that power.
        """
        if not isfinite(margin := self.compute_margin(level)):
            return margin
        # The part of the scene margin that does not vary between samples.
        scene_effect = intervals.compute_paired_margin(
            0, self.scene_count, self.episode_count, level / 2
        )
        if self.scene_variance:
            scene_effect += _find_noncentrality(self.scene_count, level) * self.scene_variance**0.5
        seed_error = self.seed_deviation / self.pair_count**0.5
        seed_effect = _find_noncentrality(self.pair_count, level) * seed_error
        return float(np.hypot(scene_effect, seed_effect))


def estimate_difference(
    treatments: Sequence[SeedRows], controls: Sequence[SeedRows], metric: str
) -> PairedDifference:
    """Estimate the mean `metric` of the treatments minus that of the controls.

    Args:
        treatments: The rows of one or more variants, in one setting.
        controls: Those of the variants to compare them with.
        metric: A column. Only "sr" has an error over scenes.

    Returns:
        The difference over the seeds at which every variant has `metric`.
    """
    variants = [*treatments, *controls]
    seeds = [
        seed
        for seed in variants[0]
        if all(seed in rows and not isnan(rows[seed][metric]) for rows in variants)
    ]
    if not seeds:
        return PairedDifference()
    treated, control = (
        np.mean([[rows[seed][metric] for seed in seeds] for rows in side], axis=0)
        for side in (treatments, controls)
    )
    differences = treated - control
    mean, deviation = float(differences.mean()), differences.std(ddof=1) if seeds[1:] else nan
    if metric != "sr":
        return PairedDifference(mean, len(seeds), deviation)
    sides = [[rows[seed] for rows in side for seed in seeds] for side in (treatments, controls)]
    return PairedDifference(mean, len(seeds), deviation, *_estimate_scene_error(mean, sides))


def compute_test_results(family: Sequence[PairedDifference]) -> list[dict[str, Any]]:
    """Test differences together, with a family-wise error rate of `SIGNIFICANCE_LEVEL`.

    Returns:
        For each difference: `low` and `high`, its uncorrected 95% interval; `p` and `p_holm`;
        `significant`; and `detectable`, at the strictest level of Holm's procedure. One with fewer
        than two pairs is not tested, and does not count in the correction.
    """
    p_values = np.array([each.compute_p_value() for each in family])
    level = SIGNIFICANCE_LEVEL / max(1, np.isfinite(p_values).sum())
    return [
        {
            "low": float(np.clip(each.mean - each.compute_margin(), -1, 1)),
            "high": float(np.clip(each.mean + each.compute_margin(), -1, 1)),
            "p": p_value,
            "p_holm": adjusted,
            "significant": bool(adjusted < SIGNIFICANCE_LEVEL),
            "detectable": float(np.minimum(each.compute_detectable_effect(level), 1)),
        }
        for each, p_value, adjusted in zip(family, p_values, adjust_holm(p_values), strict=True)
    ]


def adjust_holm(p_values: np.ndarray) -> np.ndarray:
    """Return Holm's adjusted p-values [N]. NaN stays NaN, and is not counted as a test."""
    test_count = np.isfinite(p_values).sum()
    order, adjusted = np.argsort(p_values)[:test_count], np.full(len(p_values), nan)
    scaled = p_values[order] * np.arange(test_count, 0, -1)
    adjusted[order] = np.minimum(np.maximum.accumulate(scaled), 1)
    return adjusted


def average_stored_residuals(residual_lists: Any) -> np.ndarray | None:
    """Average scene residuals. Rows of the first release have none, which gives None."""
    if all(isinstance(each, list | np.ndarray) for each in residual_lists):
        return intervals.average_residuals(list(residual_lists))
    return None


def _estimate_scene_error(
    mean: float, sides: Sequence[Sequence[ResultRow]]
) -> tuple[float, float, float]:
    """Return the variance over scenes of a difference in SR, and the scene and episode counts."""
    first = sides[0][0]
    own, other = (average_stored_residuals([row[RESIDUALS_COLUMN] for row in s]) for s in sides)
    if first["scenes"] < 2:
        return inf, 1, inf
    if own is None or other is None or len(own) != len(other):
        # Without residuals the scenes cannot be paired, and both intervals count in full.
        margin = np.hypot(*(np.mean(list(map(_get_sr_margin, side))) for side in sides))
        return (margin / intervals.compute_t_quantile(first["scenes"])) ** 2, first["scenes"], inf
    if len(own) < 2:
        return inf, 1, inf
    episode_count = intervals.limit_episode_count(first["episodes"], first["scenes"])
    # The second term is the least variance that differences of -1, 0 and 1 can have.
    variance = max(np.sum((own - other) ** 2), abs(mean) * (1 - abs(mean)) / episode_count)
    return variance, len(own), episode_count


def _get_sr_margin(row: ResultRow) -> float:
    return max(row["sr"] - row["sr_ci.low"], row["sr_ci.high"] - row["sr"])


def _find_noncentrality(sample_count: float, level: float) -> float:
    """Return the effect, in standard errors, at which a two-sided t test has `POWER`."""
    quantile = intervals.compute_t_quantile(sample_count, level / 2)
    return float(special.nctdtrinc(sample_count - 1, 1 - POWER, quantile))

"""Seeded simulations of the intervals' coverage. With `-s`, they print the measured values."""

import numpy as np
import pytest
from scipy import special

from agl_agents.common.rollout import Episodes
from agl_env.core.grid import get_grid
from agl_env.core.simulator import TaskSpec
from agl_experiments import intervals
from agl_experiments.artifacts.result_schema import upgrade_rows
from agl_experiments.artifacts.results import compute_macro_averages
from agl_experiments.metrics import compute_metrics
from agl_experiments.report import summarise
from agl_experiments.report.loading import build_table
from result_fixtures import convert_to_release_row, make_row

MIN_COVERAGE, REPETITION_COUNT = 0.93, 200
DISTANCE, BUDGET = 4, 6
IS_TASK = get_grid(5).distance == DISTANCE
TASK_SPEC = TaskSpec(5, BUDGET, IS_TASK / IS_TASK.sum())


def draw_scene_rates(rng, mean, concentration, shape):
    return rng.beta(mean * concentration, (1 - mean) * concentration, shape)


def simulate_rows(rng, scene_rates, tasks_per_scene, **fields):
    """One row per line of `scene_rates` [seeds, scenes], all on the same sample of tasks."""
    scene_count = scene_rates.shape[1]
    scenes = np.repeat(np.arange(scene_count), tasks_per_scene)
    starts, goals = rng.choice(np.argwhere(IS_TASK), len(scenes)).T
    difficulties, weights = rng.random(len(scenes)), np.full(len(scenes), 1 / len(scenes))
    rows = []
    for seed, rates in enumerate(scene_rates):
        success = difficulties < rates[scenes]
        has_arrived = success[:, None] & (np.arange(BUDGET + 1) >= DISTANCE)
        routes = np.where(has_arrived, goals[:, None], starts[:, None])
        initial = np.full(len(scenes), DISTANCE)
        episodes = Episodes(scenes, scenes * 0, goals, routes, initial, initial * ~success, weights)
        metrics = compute_metrics(episodes, TASK_SPEC)
        rows.append(make_row(0.5, seed, scenes=scene_count, sampled=True, **fields) | metrics)
    return rows


def perturb_by_seed(rng, scene_rates, seed_count, strength):
    """Return [seeds, scenes], with the expectation `scene_rates`."""
    shifts = rng.normal(0, strength, (seed_count, 1)).clip(-1, 1)
    return scene_rates + shifts * np.minimum(scene_rates, 1 - scene_rates)


def measure_summary_coverage(summary, column, expected):
    low, high = summary[f"{column}.low"], summary[f"{column}.high"]
    return measure_coverage(column, low, high, expected)


def measure_coverage(name, low, high, expected):
    coverage = np.mean((low <= expected) & (expected <= high))
    print(f"{name} {coverage:.3f}", end=" ")
    return coverage


def simulate_scene_coverage(scene_count, mean, concentration):
    """One seed, with 50 episodes on each of `scene_count` unequally weighted scenes."""
    rng, scenes = np.random.default_rng(0), np.repeat(np.arange(scene_count), 50)
    bounds = []
    for rates in draw_scene_rates(rng, mean, concentration, (500, scene_count)):
        success = rng.random(len(scenes)) < rates[scenes]
        estimate = intervals.estimate_mean(success, 1 + scenes % 3, scenes)
        bounds.append(intervals.compute_bounded_interval(estimate))
    return measure_coverage("sr", *np.transpose(bounds), mean)


@pytest.mark.parametrize(
    ("scene_count", "seed_count", "tasks_per_scene", "mean", "concentration", "seed_strength"),
    [
        (2, 1, 5, 0.8, 5, 0),
        (3, 1, 100, 0.95, 5, 0),
        (2, 3, 25, 0.6, 5, 0.2),
        (10, 2, 25, 0.8, 5, 0.3),
        (30, 3, 5, 0.8, 1000, 0),  # only task sampling, which the seeds share
        (100, 3, 5, 0.6, 20, 0.3),  # mostly seeds
    ],
)
def test_summary_intervals_cover_the_true_scores(
    scene_count, seed_count, tasks_per_scene, mean, concentration, seed_strength
):
    rng, rows = np.random.default_rng(0), []
    for repetition in range(REPETITION_COUNT):
        rates = draw_scene_rates(rng, mean, concentration, scene_count)
        rates = perturb_by_seed(rng, rates, seed_count, seed_strength)
        rows += simulate_rows(rng, rates, tasks_per_scene, variant=str(repetition))
    summary = summarise(build_table(upgrade_rows(rows)))
    blind_sr = rows[0]["blind_sr"]
    for column, expected, minimum, maximum in [
        ("sr", mean, 0, 1),
        ("by_distance.4.sr", mean, 0, 1),
        ("sg", DISTANCE * (1 - mean), 0, 8),
        ("lift", mean - blind_sr, -blind_sr, 1 - blind_sr),
    ]:
        low, high = summary[f"{column}.low"], summary[f"{column}.high"]
        assert measure_summary_coverage(summary, column, expected) >= MIN_COVERAGE, column
        assert (low - minimum).min() > -1e-9 and (high - maximum).max() < 1e-9, column
        assert summary[column].between(low, high).all(), column
    if scene_count >= 30:
        mean_width = (summary["sr.high"] - summary["sr.low"]).mean()
        assert mean_width < 2.5 * (2 * intervals.NORMAL_QUANTILE * summary["sr"].std())


@pytest.mark.parametrize("scene_count", [2, 3, 5, 10, 30, 100])
@pytest.mark.parametrize(("mean", "concentration"), [(0.5, 2), (0.8, 3), (0.95, 10), (0.99, 50)])
def test_the_scene_interval_covers_skewed_scores(scene_count, mean, concentration):
    assert simulate_scene_coverage(scene_count, mean, concentration) >= MIN_COVERAGE


@pytest.mark.parametrize(("scene_count", "min_coverage"), [(10, 0.85), (30, MIN_COVERAGE)])
def test_rare_failing_scenes_need_more_scenes_to_be_covered(scene_count, min_coverage):
    assert simulate_scene_coverage(scene_count, 0.95, 2) >= min_coverage


@pytest.mark.parametrize("scene_count", [2, 30])
def test_the_interval_of_a_difference_covers_and_cancels_shared_scene_effects(scene_count):
    rng, rows, gain = np.random.default_rng(0), [], 0.02
    for repetition in range(100):
        rates = 0.1 + 0.8 * draw_scene_rates(rng, 0.5, 2, scene_count)
        gains = rng.uniform(-0.03, 0.03, scene_count) + gain
        seed_rates = perturb_by_seed(rng, rates, 4, 0.01) + [[0], [0], [1], [1]] * gains
        for index, row in enumerate(simulate_rows(rng, seed_rates, 50, data=str(repetition))):
            rows.append(row | {"variant": "new" if index > 1 else "old", "seed": index % 2})
    summary = summarise(build_table(upgrade_rows(rows)), "old").query("variant == 'new'")
    assert measure_summary_coverage(summary, "difference", gain) >= MIN_COVERAGE
    if scene_count == 30:
        widths = {
            k: (summary[f"{k}.high"] - summary[f"{k}.low"]).mean() for k in ("difference", "sr")
        }
        assert widths["difference"] < 0.4 * widths["sr"]


@pytest.mark.parametrize("scene_count", [2, 3, 5, 30])
def test_a_release_bootstrap_interval_is_widened_to_cover(scene_count):
    rng, rows = np.random.default_rng(0), []
    tail = special.ndtr(
        -((scene_count / (scene_count - 1)) ** 0.5) * intervals.compute_t_quantile(scene_count)
    )
    for scores in rng.binomial(260, draw_scene_rates(rng, 0.8, 5, (400, scene_count))) / 260:
        resampled_means = rng.choice(scores, (500, scene_count)).mean(1)
        bootstrap = np.quantile(resampled_means, [tail, 1 - tail]).tolist()
        row = make_row(float(scores.mean()), scenes=scene_count, episodes=260 * scene_count)
        rows.append(convert_to_release_row(row) | {"sr_ci": bootstrap})
    low, high = np.array([row["sr_ci"] for row in upgrade_rows(rows)]).T
    assert measure_coverage("sr", low, high, 0.8) >= MIN_COVERAGE


def test_a_release_macro_average_is_as_uncertain_as_its_datasets():
    rows = [make_row(0.6, data=name, scenes=2, episodes=520) for name in "ab"]
    rows = list(map(convert_to_release_row, rows + compute_macro_averages(rows)))
    first, _, average = upgrade_rows(rows)
    assert average["sr_ci"] == pytest.approx(first["sr_ci"])


def test_folded_residuals_keep_the_variance_of_sorted_scenes():
    residuals = np.linspace(-1, 1, 1500)
    folded = intervals.fold_residuals(residuals)
    assert len(folded) == intervals.MAX_RESIDUAL_COUNT
    assert folded @ folded == pytest.approx(residuals @ residuals, rel=0.4)

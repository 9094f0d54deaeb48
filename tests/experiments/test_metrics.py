import numpy as np
import pytest

from agl_agents.common.rollout import Episodes
from agl_env.core.grid import get_grid
from agl_env.core.simulator import TaskSpec
from agl_experiments import report
from agl_experiments.evaluate import evaluate
from agl_experiments.metrics import analyze_routes, compute_metrics
from agl_experiments.report import tables

SUCCESS, FAILURE = [23, 24], [0, 1]
TOY_DATA = {"data": ["toys:LabelledDataset"], "split": "all", "device": "cpu"}
TOY_SETTINGS = {"encoder": "toys:ColourEncoder"}


def make_episodes(routes, scenes=None):
    """Equally weighted episodes on a 5x5 grid with the goal in cell 24."""
    padded = np.array([route + route[-1:] * (11 - len(route)) for route in routes])
    count, distances = len(padded), get_grid(5).distance[24]
    scenes = np.zeros(count, int) if scenes is None else np.array(scenes)
    initial, final = distances[padded[:, 0]], distances[padded[:, -1]]
    goals, weights = np.full(count, 24), np.full(count, 1 / count)
    return Episodes(scenes, scenes * 0, goals, padded, initial, final, weights)


def score_routes(routes, scenes=None):
    prior = np.zeros((25, 25))
    prior[[SUCCESS[0], FAILURE[0]], 24] = 0.5
    return compute_metrics(make_episodes(routes, scenes), TaskSpec(5, 10, prior))


@pytest.mark.parametrize(
    ("kind", "route"),
    [
        ("near_miss", [4, 9, 14, 19, 18, 17, 16, 15, 10, 5, 0]),
        ("loop", [4, 3, 4, 3, 4, 3, 4, 3, 4, 3, 4]),
        ("lost_progress", [4, 9, 14, 13, 12, 11, 10, 5, 0, 1, 2]),
        ("non_convergent", [4, 3, 2, 1, 0, 5, 6, 7, 12, 11, 10]),
        ("partial_progress", [0, 1, 2, 3, 8, 7, 6, 11, 12, 13, 18]),
    ],
)
def test_a_failure_counts_as_exactly_one_kind(kind, route):
    failures = analyze_routes(make_episodes([route, SUCCESS]), 5)["failures"]
    assert {name: fraction for name, fraction in failures.items() if fraction} == {kind: 0.5}


def test_revisits_are_counted_per_move_and_excess_steps_per_success():
    analysis = analyze_routes(make_episodes([[22, 21, 22, 23, 24], [14, 19, 24]]), 5)
    assert analysis["revisit_rate"] == pytest.approx(1 / 6)
    assert analysis["excess_steps"] == pytest.approx(1)


def test_sg_counts_a_success_as_zero():
    metrics = score_routes([SUCCESS, FAILURE, [0, 5, 10, 15]])
    assert (metrics["sr"], metrics["sg"]) == pytest.approx((1 / 3, (0 + 7 + 5) / 3))


def test_the_interval_widens_when_outcomes_cluster_by_scene():
    scenes = np.arange(400) // 40
    mixed = score_routes([SUCCESS, FAILURE] * 200, scenes)["sr_ci"]
    clustered = score_routes([SUCCESS] * 200 + [FAILURE] * 200, scenes)["sr_ci"]
    assert mixed == pytest.approx([0.44, 0.56], abs=0.01)
    assert clustered == pytest.approx([0.11, 0.89], abs=0.02)


def test_one_scene_gives_the_whole_range():
    metrics = score_routes([SUCCESS, FAILURE])
    assert (metrics["sr_ci"], metrics["sg_ci"], metrics["lift_ci"]) == ([0, 1], [0, 8], [-1, 0])


def test_a_few_perfect_scenes_do_not_prove_a_perfect_agent():
    low, high = score_routes([SUCCESS] * 400, np.arange(400) // 100)["sr_ci"]
    assert low < 0.9 and high == 1


def test_the_blind_agent_has_no_lift_on_sampled_tasks(tmp_path):
    for seed in range(3):
        settings = TOY_SETTINGS | {"seed": seed}
        (row,) = evaluate("blind", tmp_path / str(seed), settings=settings, trials=5, **TOY_DATA)
    assert abs(row["sr"] - row["blind_sr"]) > 0.001
    assert {row["lift"], *(each["lift"] for each in row["by_distance"].values())} == {0}
    (summary,) = report.summarise(report.load(tmp_path)).to_dict("records")
    assert summary["seeds"] == 3 and tables.classify_interval(summary, "lift") == ""
    assert summary["sr.low"] < summary["blind_sr"] < summary["sr.high"]


def test_blind_sg_is_the_sg_of_the_blind_agent():
    (row,) = evaluate("blind", settings=TOY_SETTINGS, **TOY_DATA)
    for scores in (row, *row["by_distance"].values()):
        assert scores["blind_sg"] == pytest.approx(scores["sg"])
    assert row["blind_sg"] > 0.1

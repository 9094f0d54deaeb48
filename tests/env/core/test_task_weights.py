"""Custom task distributions: their sources, sampling, blind optimum and trust."""

import sys
from itertools import product

import gymnasium as gym
import numpy as np
import pytest
import torch

import toys
from agl_env import AGLError, plugins
from agl_env.core.blind_optimum import get_blind_optimum
from agl_env.core.grid import get_grid
from agl_env.core.task_weights import compute_protocol_digest, load_task_weights
from meta_device import GUARDED_DEVICES

WEIGHTS = np.random.default_rng(0).integers(4, size=(9, 9)) ** 2 * ~np.eye(9, dtype=bool) / 2
PRIOR = WEIGHTS / WEIGHTS.sum()


def get_weights(grid):
    return WEIGHTS


def count_pairs(start, goal, weights=None):
    counts = np.bincount(np.asarray(9 * start + goal), weights, 81).reshape(9, 9)
    return counts / counts.sum()


@pytest.mark.parametrize(
    "protocol",
    [WEIGHTS.tolist(), torch.tensor(WEIGHTS), WEIGHTS + np.eye(9), get_weights]
    + [f"{__name__}:{name}" for name in ("WEIGHTS", "get_weights")],
    ids=["list", "tensor", "diagonal", "callable", "imported-matrix", "imported-callable"],
)
def test_prior_equals_the_weights(protocol):
    assert toys.make_simulator(2, 3, protocol).tasks.prior == pytest.approx(PRIOR)


def format_rows(rows, delimiter=","):
    return "\n".join(delimiter.join(map(str, row)) for row in rows)


@pytest.mark.parametrize(
    "text",
    [
        format_rows(WEIGHTS),
        format_rows(WEIGHTS, " "),
        "\ufeffTask weights;;\n"
        + format_rows(WEIGHTS, ";").replace(".", ",").replace("\n", ";\r\n\r\n"),
        format_rows([["", *range(9)], *([i, *row] for i, row in enumerate(WEIGHTS))]),
    ],
    ids=["plain", "savetxt", "spreadsheet", "pandas"],
)
def test_csv_files_give_the_weights(tmp_path, text):
    (path := tmp_path / "weights.csv").write_text(text, encoding="utf-8")
    assert load_task_weights(str(path), 3) == pytest.approx(PRIOR)


def test_bad_csv_value_is_located(tmp_path):
    (path := tmp_path / "weights.csv").write_text(format_rows(WEIGHTS).replace("0.0", "x", 1))
    with pytest.raises(AGLError, match="line 1: goal 0 must be a number"):
        load_task_weights(path, 3)


def test_digest_follows_the_content_of_a_file(tmp_path):
    digests = []
    for weights in (WEIGHTS, WEIGHTS.T):
        np.save(path := tmp_path / "weights.npy", weights)
        digests.append(compute_protocol_digest(str(path), 3))
    assert digests[0] == compute_protocol_digest(WEIGHTS, 3) != digests[1]
    assert compute_protocol_digest("standard", 3) is None


@pytest.mark.parametrize(
    ("protocol", "message"),
    [
        ([[4]], r"weights of shape \(9, 9\) for grid 3, got int64 of shape \(1, 1\)"),
        ([[1, 2], [3]], "is no matrix"),
        (-WEIGHTS, "at start 0, goal 1; weights must be finite and at least 0"),
        (WEIGHTS * np.nan, "has the weight nan"),
        (np.eye(9), "no positive weight outside its diagonal"),
        (lambda start, goal: 1, "must take one argument, grid"),
        (lambda grid: None, r"protocol <lambda> must give .* got object of shape \(\)"),
        ("missing.npy", "missing.npy"),
    ],
)
def test_invalid_weights_are_refused(protocol, message):
    with pytest.raises(AGLError, match=message):
        gym.make(toys.ENV_ID, grid=3, protocol=protocol)


def test_enumerated_and_sampled_tasks_follow_the_weights():
    simulator = toys.make_simulator([toys.make_labelled_scene(0, (3, 4))], 3, WEIGHTS)
    goals, tasks = simulator.tasks.targets.goal, simulator.tasks.enumerate_tasks()
    assert len(tasks.start) == 2 * np.count_nonzero(WEIGHTS)
    assert count_pairs(tasks.start, goals[tasks.target], tasks.weight) == pytest.approx(PRIOR)
    tasks = simulator.tasks.enumerate_tasks(trials=20_000)
    sampled = count_pairs(tasks.start, goals[tasks.target], tasks.weight)
    assert sampled == pytest.approx(PRIOR, abs=0.003) and not sampled[WEIGHTS == 0].any()


def test_goals_without_a_cue_are_dropped():
    scenes = [toys.make_labelled_scene(i, (3, 3), goals=g) for i, g in enumerate([(1,), (1, 5)])]
    expected = WEIGHTS * np.isin(np.arange(9), [1, 5])
    assert toys.make_simulator(scenes, 3, WEIGHTS).tasks.prior == pytest.approx(
        expected / expected.sum()
    )


@pytest.mark.parametrize("device", [None, "cpu"])
def test_resets_follow_the_weights(device):
    envs = gym.make_vec(toys.ENV_ID, 50_000, grid=3, protocol=WEIGHTS, device=device)
    envs.reset(seed=0, options={"start": 4})
    assert count_pairs(envs.state.start, envs.state.goal)[4] == pytest.approx(
        PRIOR[4] / PRIOR[4].sum(), abs=0.01
    )
    envs.reset(options={"reset_mask": np.ones(50_000, bool)})
    assert count_pairs(envs.state.start, envs.state.goal) == pytest.approx(PRIOR, abs=0.004)


@pytest.mark.parametrize(("device", "guard"), GUARDED_DEVICES)
def test_sampling_stays_on_the_device(device, guard):
    simulator = toys.make_simulator(1, 3, WEIGHTS, device=device)
    with guard():
        uniform = torch.rand(8, 2, dtype=torch.float64, device=device)
        assert simulator.create_random_state(uniform).cell.shape == (8,)


def test_blind_optimum_equals_an_enumeration_of_all_routes():
    grid, best = get_grid(3), np.zeros(9)
    for actions in product(range(4), repeat=3):
        cell, visited = np.arange(9), grid.only
        for action in actions:
            cell = grid.moves[cell, action]
            visited = visited | grid.only[cell]
        best = np.maximum(best, (PRIOR * visited).sum(1))
    optimum = get_blind_optimum(3, 3, toys.make_simulator(1, 3, WEIGHTS).tasks.prior)
    assert optimum.exact and optimum.sr == pytest.approx(best.sum())


def test_stored_settings_cannot_import_a_protocol(tmp_path, monkeypatch):
    (tmp_path / "far_tasks.py").write_text("def far(grid):\n    return grid.distance > 3\n")
    monkeypatch.syspath_prepend(tmp_path)
    with plugins.restrict_plugins("run"), pytest.raises(AGLError, match="--trust-code"):
        load_task_weights("far_tasks:far", 3)
    assert "far_tasks" not in sys.modules
    with plugins.restrict_plugins("run", trusted_specs=["far_tasks:far"]):
        assert np.count_nonzero(load_task_weights("far_tasks:far", 3)) == 4

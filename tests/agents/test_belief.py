"""The belief agent: equals the blind optimum without a matcher, near optimal with a perfect one."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import toys
from agl_agents.agent import Training
from agl_agents.belief import agent as agent_module
from agl_agents.belief import calibrate, exact
from agl_agents.belief.agent import Belief
from agl_agents.belief.model import Continuity
from agl_agents.common.rollout import iterate_states, run_episodes
from agl_agents.settings import AgentSettings
from agl_env.core import blind_optimum
from agl_env.core.grid import ACTION_OFFSETS
from agl_env.core.simulator import SearchSimulator
from agl_env.core.tasks import TaskList
from agl_env.data.scene import ArrayImage
from agl_env.training.stage import TrainingStage
from meta_device import GUARDED_DEVICES

SETTINGS = AgentSettings(belief={"steps": 120, "batch": 64, "lr": 2e-2})


class AdjacencyMatcher(toys.OffsetMatcher):
    """A perfect sensor of the four cells adjacent to the current one, within one scene."""

    def compare(self, cue, patch, kind):
        offsets = torch.as_tensor(np.pad(ACTION_OFFSETS, ((0, 0), (1, 0))))
        return ((cue - patch)[:, None] == offsets).all(-1).float()


def make_sensor_simulator(*args, **kwargs):
    return toys.make_simulator(*args, matcher=AdjacencyMatcher(), device=toys.CPU, **kwargs)


def run_all_tasks(agent, simulator):
    return run_episodes(agent, simulator, simulator.tasks.enumerate_tasks())


@pytest.fixture(scope="module")
def trained_agent():
    torch.manual_seed(0)
    agent = Belief(SETTINGS, {"match": 4})
    agent.fit(
        Training(
            make_sensor_simulator(1, 5, "train"),
            make_sensor_simulator(1, 5, "short", 2),
            TrainingStage(),
            TrainingStage(),
        )
    )
    return agent.eval()


@pytest.mark.parametrize(
    ("size", "protocol", "budget"),
    [
        (5, "standard", 10),
        (5, "standard", 6),
        (5, "uniform", 10),
        (4, "train", 13),  # one move by beam search, then exact ones
        (2, "uniform", 7),
        (7, "standard", 11),
    ],
)
def test_agent_without_a_matcher_attains_the_blind_optimum(size, protocol, budget):
    simulator = toys.make_simulator(1, size, protocol, budget, device=toys.CPU)
    best = blind_optimum.get_blind_optimum(size, budget, simulator.tasks.prior)
    assert best.exact
    assert run_all_tasks(Belief(SETTINGS, {}), simulator).sr == pytest.approx(best.sr, abs=1e-9)


@pytest.mark.parametrize(("protocol", "optimal_sr"), [("standard", 0.998), ("uniform", 0.948)])
def test_agent_with_a_perfect_sensor_is_near_optimal(trained_agent, protocol, optimal_sr):
    assert (
        optimal_sr - 0.01
        < run_all_tasks(trained_agent, make_sensor_simulator(1, 5, protocol)).sr
        < optimal_sr + 0.001
    )
    assert trained_agent.q.median() > 0.9


def test_posterior_is_calibrated_and_zero_on_visited_cells(trained_agent):
    simulator = make_sensor_simulator(1, 5, "uniform")
    tasks = simulator.tasks.enumerate_tasks()
    before = simulator.create_state(tasks.target, tasks.start)
    for after in iterate_states(trained_agent, simulator, before):
        active = before.left > 0
        posterior = trained_agent.posterior[active]
        assert torch.allclose(posterior.sum(1), torch.ones(1))
        assert (posterior[before.visited[active]] == 0).all()
        confidence, prediction = posterior.max(1)
        assert abs(confidence.mean() - (prediction == before.goal[active]).float().mean()) < 0.03
        before = after


@pytest.mark.parametrize(("size", "budget", "min_sr"), [(10, 32, 0.7), (25, 60, 0.2)])
def test_agent_generalises_to_larger_grids(trained_agent, monkeypatch, size, budget, min_sr):
    monkeypatch.setattr(blind_optimum, "MAX_STATE_COUNT", 0)
    monkeypatch.setattr(blind_optimum, "INITIAL_BEAM_WIDTH", 4)
    simulator = make_sensor_simulator(1, size, "uniform", budget)
    tasks = TaskList(
        *simulator.tasks.sample_tasks(np.random.default_rng(0), 120), np.full(120, 1 / 120)
    )
    episodes = run_episodes(trained_agent, simulator, tasks)
    assert episodes.sr > min_sr > 2 * budget / (size**2 - 1)
    stayed = episodes.route[:, 1:] == episodes.route[:, :-1]
    assert (stayed == (episodes.route[:, :-1] == episodes.goal[:, None])).all()


@pytest.mark.parametrize("control", ["wrong-cue", "wrong-scene"])
def test_controls_remove_the_lift(trained_agent, control):
    simulator = SearchSimulator(make_sensor_simulator(3).tables.apply_control(control))
    assert (
        run_all_tasks(trained_agent, simulator).sr
        <= blind_optimum.get_blind_optimum(5, 10, simulator.tasks.prior).sr + 1e-9
    )


def test_actions_do_not_depend_on_unvisited_patches(trained_agent):
    simulator = make_sensor_simulator(1)
    (scene,), original = simulator.tables.scenes, run_all_tasks(trained_agent, simulator)
    for i in (5, 100, 200):
        unvisited = ~np.isin(np.arange(25), original.route[i]).reshape(5, 5)
        image = scene.search.read().copy()
        image[unvisited.repeat(4, 0).repeat(4, 1)] = 200
        modified = run_all_tasks(
            trained_agent,
            make_sensor_simulator([replace(scene, search=ArrayImage(image), before=scene.search)]),
        )
        assert (modified.route[i] == original.route[i]).all()
        assert (modified.route != original.route).any()


def test_continuity_separates_touching_from_distant_patches():
    torch.manual_seed(0)
    previous, current = torch.randn(2, 4000, 40)
    action, touching = torch.randint(4, (4000,)), torch.rand(4000) < 0.5
    shared = (torch.arange(40) // 8 == action[:, None]) & touching[:, None]
    current = torch.where(shared, -previous + 0.1 * current, current)
    continuity = Continuity(40)
    continuity.fit(previous, current, action, touching)
    mismatch = continuity(previous, current, action)[:, 0]
    assert ((mismatch < mismatch.mean()) == touching).float().mean() > 0.97


def run_full_budget(agent, simulator, state):
    """Act until the budget is spent, even if every episode has ended. Yields after each action."""
    agent.reset(simulator.get_observation(state), simulator.task_spec)
    for _ in range(simulator.budget):
        action = agent.act(simulator.get_observation(state))
        state = simulator.step(state, action)
        yield action, agent.posterior, agent.q


@pytest.mark.parametrize(("size", "budget"), [(2, 7), (4, 6), (6, 5)])
def test_static_shapes_give_the_same_actions_and_posteriors(
    trained_agent, monkeypatch, size, budget
):
    simulator = make_sensor_simulator(1, size, "uniform", budget)
    state = simulator.sample_state(np.random.default_rng(0), 64)
    expected = list(run_full_budget(trained_agent, simulator, state))
    for module in (agent_module, exact):
        monkeypatch.setattr(module, "is_host_device", lambda device: False)
    torch.testing.assert_close(list(run_full_budget(trained_agent, simulator, state)), expected)


@pytest.mark.parametrize(("device", "guard"), GUARDED_DEVICES)
@pytest.mark.parametrize(("size", "budget"), [(3, 3), (6, 3)], ids=["exact", "beam"])
def test_reset_and_act_stay_on_the_device(size, budget, device, guard):
    simulator = toys.make_simulator(
        1, size, "uniform", budget, "aerial", AdjacencyMatcher(), device
    )
    agent = Belief(SETTINGS, {"match": 4}).to(device)
    state = simulator.sample_state(np.random.default_rng(0), 8)
    list(run_full_budget(agent, simulator, state))  # builds the device tables
    with guard():
        *_, (action, posterior, _) = run_full_budget(agent, simulator, state)
    assert (action.shape, posterior.shape) == ((8,), (8, size * size))


@pytest.mark.parametrize(("device", "guard"), GUARDED_DEVICES)
def test_training_step_stays_on_the_device(device, guard):
    simulator = toys.make_simulator(1, 3, matcher=AdjacencyMatcher(), device=device)
    model = Belief(SETTINGS, {"match": 4}).likelihood.to(device)
    log_prior = calibrate.get_log_prior(simulator.task_spec, device)
    with guard():
        losses = calibrate.compute_losses(model, simulator, log_prior, 8, np.random.default_rng(0))
        sum(losses.values()).backward()
    assert all(weight.grad.device.type == device.type for weight in model.parameters())

"""Every agent acts legally, and the learners learn."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import toys
from agl_agents.agent import Training
from agl_agents.common import rollout
from agl_agents.common.rollout import run_episodes
from agl_env import plugins, store
from agl_env.core import blind_optimum
from agl_env.data.scene import ArrayImage
from agl_env.errors import AGLError
from agl_env.training.stage import CHECKPOINT_SUFFIX, TrainingStage
from agl_experiments.config import Config

SMALL = {
    "history": {"layers": 1, "width": 32, "mlp": 64},
    "pretrain": {"steps": 150, "batch": 32, "lr": 1e-2},
    "ppo": {"steps": 12_000, "envs": 64, "minibatch": 160, "rounds": 2, "lr": 5e-3},
}


def run_all_tasks(agent, simulator):
    return run_episodes(agent, simulator, simulator.tasks.enumerate_tasks())


def test_the_fixed_agents_score_the_exact_values():
    simulator = toys.make_simulator(40, device=toys.CPU)
    torch.manual_seed(0)
    assert run_all_tasks(plugins.build_plugin("agent", "blind"), simulator).sr == pytest.approx(
        0.79667, abs=1e-5
    )
    assert run_all_tasks(plugins.build_plugin("agent", "random"), simulator).sr == pytest.approx(
        0.0624, abs=0.012
    )
    oracle = run_all_tasks(plugins.build_plugin("agent", "oracle"), simulator)
    assert (oracle.sr, oracle.sg) == (pytest.approx(1), 0)
    assert ((oracle.route != oracle.goal[:, None]).sum(1) == oracle.initial).all()


def test_chunks_change_nothing(monkeypatch):
    simulator, agent = toys.make_simulator(device=toys.CPU), plugins.build_plugin("agent", "blind")
    whole = run_all_tasks(agent, simulator)
    monkeypatch.setitem(rollout.CHUNK_STEPS, "cpu", 1)
    assert (run_all_tasks(agent, simulator).route == whole.route).all()


class RecordingAgent:
    def __init__(self, action=1):
        self.action = action

    def reset(self, observations, game):
        self.received = set(observations), set(vars(game))

    def act(self, observations):
        return np.full(len(observations["patch"]), self.action)


def test_an_agent_gets_observations_and_the_task_spec_only():
    agent = RecordingAgent()
    run_all_tasks(agent, toys.make_simulator(device=toys.CPU))
    assert agent.received == (
        {"patch", "cue", "position", "steps_left", "action_mask"},
        {"grid", "budget", "prior", "stop_action"},
    )


@pytest.mark.parametrize("action", [4, -1, 1.0])
def test_invalid_actions_are_named(action):
    with pytest.raises(AGLError, match=r"RecordingAgent\.act must return"):
        run_all_tasks(RecordingAgent(action), toys.make_simulator(device=toys.CPU))


@pytest.fixture(
    scope="module",
    params=["ppo", "dit", "airloc", "gomaa", "geoexplorer", "dyncur", "dyncur-match"],
)
def trained(request):
    config = Config.load(agent=request.param, **SMALL)
    matcher = toys.OffsetMatcher() if config.matcher != "none" else None
    simulator = toys.make_simulator(1, 4, "uniform", 6, matcher=matcher, device=toys.CPU)
    torch.manual_seed(0)
    sizes = {"patch": 3, "cue": 3} | ({"match": 2} if matcher else {})
    agent = plugins.build_plugin("agent", config.agent, config, sizes)
    agent.fit(Training(simulator, simulator, TrainingStage(), TrainingStage()))
    return agent, simulator, matcher


def test_learners_beat_the_blind_optimum_on_informative_features(trained):
    agent, simulator, _ = trained
    assert (
        run_all_tasks(agent, simulator).sr
        > blind_optimum.get_blind_optimum(4, 6, simulator.tasks.prior).sr + 0.2
    )


def test_learners_act_legally_on_a_larger_grid_and_budget(trained):
    agent, _, matcher = trained
    episodes = run_all_tasks(agent, toys.make_simulator(1, 8, matcher=matcher, device=toys.CPU))
    stayed = episodes.route[:, 1:] == episodes.route[:, :-1]
    assert episodes.route.shape[1] == 25
    assert (stayed == (episodes.route[:, :-1] == episodes.goal[:, None])).all()


def test_actions_do_not_depend_on_unvisited_patches(trained):
    agent, simulator, matcher = trained
    original = run_all_tasks(agent, simulator)
    for i in (5, 100, 200):
        (scene,) = simulator.tables.scenes
        unvisited = ~np.isin(np.arange(16), [*original.route[i], original.goal[i]]).reshape(4, 4)
        image = scene.search.read().copy()
        image[unvisited.repeat(4, 0).repeat(4, 1)] = 200
        altered = [replace(scene, search=ArrayImage(image))]
        again = run_all_tasks(
            agent, toys.make_simulator(altered, 4, "uniform", 6, matcher=matcher, device=toys.CPU)
        )
        assert (again.route[i] == original.route[i]).all()


class CountingTerm:
    """An integer term that grows with every call, and replaces its state to do so."""

    def __init__(self):
        self.state = {"calls": 0}

    def __call__(self, transition):
        self.state = {"calls": self.state["calls"] + 1}
        return (transition.after.distance == 0) * self.state["calls"]


@pytest.mark.parametrize("name", ["ppo", "airloc"])
def test_a_reward_terms_state_survives_a_restart(name, tmp_path):
    config = Config.load(
        agent=name,
        pretrain={"steps": 2},
        ppo={"steps": 600, "envs": 16, "rounds": 3},
        reward={"terms": [f"{__name__}:CountingTerm"]},
    )
    simulator = toys.make_simulator(1, 3, device=toys.CPU)

    def train(directory, logger=None):
        torch.manual_seed(0)
        agent = plugins.build_plugin("agent", name, config, {"patch": 3, "cue": 3})
        stage = TrainingStage(checkpoint_directory=tmp_path / directory, logger=logger)
        agent.fit(Training(simulator, simulator, stage, stage))

    def interrupt(stage, step, scalars):
        if step > 400:
            raise KeyboardInterrupt

    train("whole")
    with pytest.raises(KeyboardInterrupt):
        train("resumed", interrupt)
    train("resumed")
    file = {"ppo": "ppo", "airloc": "reinforce"}[name] + CHECKPOINT_SUFFIX
    whole, resumed = (
        store.read_arrays(tmp_path / directory / file) for directory in ("whole", "resumed")
    )
    np.testing.assert_equal(resumed, whole)
    assert whole[1]["rounds"][-1]["terms"]["countingterm"]["calls"] > 0

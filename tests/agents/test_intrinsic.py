from contextlib import suppress

import numpy as np
import pytest
import torch

import toys
from agl_agents import DynCur, PPOLearner
from agl_agents.agent import Training
from agl_agents.intrinsic import ICM, RND, Count
from agl_agents.settings import AgentSettings
from agl_env import Transition, plugins, store
from agl_env.training.stage import TrainingStage

SIZES = {"patch": 3, "cue": 3}


def create_transition(patches):
    observation = {"patch": torch.as_tensor(patches, dtype=torch.float32)}
    action = torch.zeros(len(patches), dtype=torch.long)
    return Transition(None, None, action, None, None, observation, observation)


@pytest.mark.parametrize("term_class", [RND, ICM])
def test_a_new_patch_earns_more_than_a_familiar_one(term_class):
    torch.manual_seed(0)
    term, patches = term_class({"patch": 16, "action": 4}), torch.randn(16, 16)
    familiar = create_transition(patches[:8])
    with torch.no_grad():
        assert term(familiar).mean() == pytest.approx(term.weight)
    for _ in range(100):
        term.update(familiar)
    with torch.no_grad():
        familiar_reward, new_reward = term(create_transition(patches)).view(2, 8).mean(1)
    assert new_reward > 3 * familiar_reward


def test_the_count_bonus_decays_as_the_inverse_square_root():
    term, transition = Count({"patch": 2}, weight=1.0), create_transition([[0, 1], [1, 0]])
    assert [term(transition)[0].item() for _ in range(4)] == pytest.approx(np.arange(1, 5) ** -0.5)


class TransitionChecker:
    batch_sizes = []  # noqa: RUF012

    def __call__(self, transition):
        return torch.zeros(len(transition.action))

    def update(self, transitions):
        position = transitions.grid.position
        assert transitions.observation["position"].equal(position[transitions.before.cell])
        assert transitions.next_observation["position"].equal(position[transitions.after.cell])
        continues = transitions.after.left[:-8] > 0
        assert transitions.next_history[:-8][continues].equal(transitions.history[8:][continues])
        self.batch_sizes.append(len(transitions.action))


def train(name, terms, directory=None, logger=None, **settings):
    torch.manual_seed(0)
    settings = AgentSettings(
        history={"layers": 1, "width": 16},
        pretrain={"steps": 1, "batch": 1024},
        ppo={"steps": 240, "envs": 8, "rounds": 3},
        reward={"terms": terms},
        **settings,
    )
    simulator = toys.make_simulator(1, 3, device=toys.CPU)
    stage = TrainingStage(checkpoint_directory=directory, logger=logger)
    plugins.build_plugin("agent", name, settings, SIZES).fit(
        Training(simulator, simulator, stage, stage)
    )


def test_update_receives_each_rollout_with_its_observations_and_history():
    train("dyncur", [f"{__name__}:TransitionChecker"])
    assert TransitionChecker.batch_sizes == [80] * 3


@pytest.mark.parametrize(("name", "stage_name"), [("ppo", "ppo"), ("airloc", "reinforce")])
def test_learned_terms_resume_exactly(name, stage_name, tmp_path):
    def interrupt(stage, step, scalars):
        if stage == stage_name and step > 200:
            raise KeyboardInterrupt

    terms = ["progress", "rnd", "icm", "count"]
    train(name, terms, tmp_path / "whole")
    with suppress(KeyboardInterrupt):
        train(name, terms, tmp_path / "resumed", interrupt)
    train(name, terms, tmp_path / "resumed")
    expected, actual = (
        store.read_arrays(tmp_path / run / f"{stage_name}.checkpoint.safetensors")
        for run in ("whole", "resumed")
    )
    assert expected[0]["auxiliary/rnd/optimizer/0/step"] >= 3
    np.testing.assert_equal(actual, expected)


def test_a_term_takes_its_options():
    rewards = []
    train(
        "ppo",
        ["rnd"],
        logger=lambda stage, step, scalars: rewards.append(scalars["reward_rnd"]),
        options={"rnd": {"weight": 7.0}},
    )
    assert rewards[0] == pytest.approx(7, rel=0.2)


def test_the_default_curiosity_is_dropped_for_an_agent_that_predicts_nothing():
    assert PPOLearner.resolve_defaults(AgentSettings()).reward.terms == ("progress", "pbrs")
    assert DynCur.resolve_defaults(AgentSettings()) == AgentSettings()

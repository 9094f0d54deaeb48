from copy import deepcopy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pydantic import ValidationError
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.distributions import MaskableCategoricalDistribution
from stable_baselines3.common.vec_env import VecEnv

import toys
from agl_agents.agent import Training
from agl_agents.dyncur import DynCur
from agl_agents.ppo.algorithm import compute_advantages
from agl_agents.settings import AgentSettings, HistorySettings, PPOSettings, PretrainSettings
from agl_env.errors import AGLError
from agl_env.training.stage import TrainingStage

SIZES = {"patch": 3, "cue": 3}
TINY = {"layers": 1, "width": 16, "heads": 2, "mlp": 32}


def create_algorithm(reward=None, **ppo):
    torch.manual_seed(0)
    settings = AgentSettings(history=TINY, ppo={"envs": 8} | ppo, reward=reward or {})
    simulator = toys.make_simulator(protocol="train", device=toys.CPU)
    algorithm = DynCur.create_algorithm([DynCur(settings, SIZES)], simulator)
    algorithm.uniform.values.uniform_()
    algorithm.start_episodes()
    return algorithm


class SB3Environment(VecEnv):
    """A `TrainingEnvironment` behind SB3's interface."""

    render_mode = None
    close = set_attr = env_is_wrapped = None

    def __init__(self, environment):
        self.environment = environment
        super().__init__(8, spaces.Box(-np.inf, np.inf, (16,), np.float32), spaces.Discrete(4))

    def reset(self):
        return self.environment.features.numpy().copy()

    def step_async(self, actions):
        self.actions = torch.as_tensor(actions)

    @torch.no_grad()
    def step_wait(self):
        reward, terminated, _ = self.environment.step(self.actions)
        return self.reset(), reward.numpy(), terminated.numpy(), [{} for _ in range(8)]

    def env_method(self, name):
        return list(self.environment.get_action_mask().numpy())

    def get_attr(self, name, indices=None):
        return [None] * 8


@pytest.mark.parametrize("target_kl", [10.0, 0.002])
def test_weights_equal_those_of_stock_maskable_ppo(target_kl, monkeypatch):
    ppo = {"rollout": 12, "minibatch": 40, "epochs": 3, "lr": 3e-3, "target_kl": target_kl}
    ours, source = create_algorithm(**ppo), create_algorithm(**ppo)
    stock = MaskablePPO(
        "MlpPolicy",
        SB3Environment(source.environments[0]),
        **{"n_steps": 12, "batch_size": 40, "n_epochs": 3, "gamma": 0.93, "ent_coef": 0.03},
        **{"learning_rate": 3e-3, "target_kl": target_kl, "device": "cpu"},
    )
    initial = deepcopy(ours.policy.state_dict())
    stock.policy.load_state_dict(initial)
    noise, orders = [], []
    monkeypatch.setattr(np.random, "permutation", lambda _: orders.pop(0))
    monkeypatch.setattr(
        MaskableCategoricalDistribution,
        "sample",
        lambda self: (self.distribution.logits - (-noise.pop(0).log()).log()).argmax(-1),
    )
    for _ in range(4):
        ours.uniform.values.uniform_()
        noise[:] = ours.action_draws[0].view(8, 12, 4).unbind(1)
        orders[:] = ours.order_draws.view(3, 96).argsort().numpy()
        with torch.no_grad():
            source.environments[0].prepare_episodes(ours.task_draws[0])
        stock.learn(96, reset_num_timesteps=False)
        ours.run_iteration()
    assert (ours.optimizer.step_count.item() == 4 * 9) == (target_kl == 10)
    for name, weights in stock.policy.state_dict().items():
        assert (weights - initial[name]).abs().max() > 1e-3
        torch.testing.assert_close(ours.policy.state_dict()[name], weights, atol=2e-5, rtol=0)


def test_the_update_uses_the_mask_of_the_rollout():
    algorithm = create_algorithm(rollout=30, lr=1e-30)
    samples, _ = algorithm.collect_rollout()
    assert samples.is_illegal.any()
    assert not samples.is_illegal.gather(2, samples.actions).any()
    assert algorithm.update_policy(samples)[0, 3] == pytest.approx(0, abs=1e-7)


def test_returns_stop_at_a_termination():
    rewards, values = torch.tensor([[[1.0, 2, 4, 8]]]), torch.tensor([[[100.0] * 4 + [32]]])
    terminated = torch.tensor([[[False, True, False, False]]])
    advantages = compute_advantages(
        rewards, values, terminated, torch.tensor([[0.5]]), torch.ones(1, 1)
    )
    assert (advantages + 100).flatten().tolist() == [2, 2, 16, 24]


@torch.no_grad()
def test_training_episodes_get_the_whole_budget():
    algorithm = create_algorithm({"terms": ["sparse"]}, envs=1, minibatch=5)
    environment = algorithm.environments[0]
    environment.prepare_episodes(algorithm.task_draws[0])
    environment.state = environment.simulator.create_state(np.array([24]), np.array([0]))
    terminated = [environment.step(torch.tensor([0]))[1].item() for _ in range(10)]
    assert terminated == [False] * 9 + [True]
    assert environment.state.left == 10


def test_neighbouring_seeds_share_no_stream():
    stages = [TrainingStage("ppo", seed) for seed in range(3)]
    assert len({stage.reseed(index).random() for stage in stages for index in range(3)}) == 9


class WithoutPretraining(DynCur):
    @classmethod
    def fit_encoders(cls, agents, trainings):
        return [None]


def test_ppo_leaves_the_history_encoder_unchanged():
    settings = AgentSettings(history=TINY, ppo={"steps": 600, "envs": 16, "rounds": 2})
    agent, simulator = WithoutPretraining(settings, SIZES), toys.make_simulator(device=toys.CPU)
    before = deepcopy(agent.state_dict())
    agent.fit(Training(simulator, simulator, TrainingStage(), TrainingStage()))
    changed = {name for name, value in agent.state_dict().items() if not value.equal(before[name])}
    assert changed == {name for name in before if name.startswith("policy.")}


def compute_column_reward(transition):
    return transition.after.distance[:, None]


def test_a_reward_of_the_wrong_shape_is_named():
    algorithm = create_algorithm({"terms": [f"{__name__}:compute_column_reward"]})
    with pytest.raises(AGLError, match=r"compute_column_reward .* \(8,\), got .* \(8, 1\)"):
        algorithm.run_iteration()


@pytest.mark.parametrize(
    ("model", "values", "message"),
    [
        (PPOSettings, {"envs": 13, "rollout": 5, "minibatch": 64}, "minibatch of one"),
        (PPOSettings, {"envs": 10**9}, "less than or equal"),
        (PPOSettings, {"envs": 10**6, "rollout": 1000}, "envs x rollout"),
        (PretrainSettings, {"batch": 10**9}, "less than or equal"),
        (HistorySettings, {"width": 10**6}, "less than or equal"),
    ],
)
def test_impossible_sizes_are_refused(model, values, message):
    with pytest.raises(ValidationError, match=message):
        model(**values)

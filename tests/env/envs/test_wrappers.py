"""The flat observation with episode memory, alone and under stock libraries' wrappers."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from sb3_contrib import MaskablePPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import toys
from agl_encoders.matchers.offsets import CLASS_COUNT, arrange_offset_logits, classify_offset
from agl_env import Action, AGLError
from agl_env.wrappers import SearchFeatures, VectorSearchFeatures
from meta_device import GUARDED_DEVICES


class ScoringMatcher(toys.OffsetMatcher):
    """Each visit doubles the odds of the goal's true offset class."""

    score_offsets = staticmethod(arrange_offset_logits)

    def compare(self, cue, patch, kind):
        offsets = super().compare(cue, patch, kind).long()
        span = range(-4, 5)
        table = torch.tensor([[classify_offset(down, right) for right in span] for down in span])
        classes = table.to(cue.device)[offsets[:, 0] + 4, offsets[:, 1] + 4]
        return np.log(2) * (classes[:, None] == torch.arange(CLASS_COUNT, device=cue.device))


OPTIONS = {"grid": 3, "budget": 4, "protocol": "uniform", "matcher": ScoringMatcher()}


def make_env(keys=None, **options):
    return SearchFeatures(gym.make(toys.ENV_ID, **OPTIONS | options), keys)


def test_goal_map_is_the_posterior_around_the_agent_and_counts_each_cell_once():
    env = make_env(["visited", "goal_map"])
    for _ in range(2):  # the second episode starts with an empty memory
        env.reset(options={"start": 0, "goal": 4})
        *_, (observation, *_) = map(env.step, [Action.RIGHT, Action.LEFT, Action.RIGHT])
        expected = np.zeros((5, 5))
        expected[2:, 1:4] = [[0, 0, 0.1], [0.1, 0.4, 0.1], [0.1, 0.1, 0.1]]
        assert observation == pytest.approx([1, 1, *[0] * 7, *expected.ravel()], abs=1e-6)


@pytest.mark.parametrize(
    ("options", "width"),
    [
        ({}, 16 + 25),
        ({"stop_action": True}, 17 + 25),
        ({"matcher": toys.OffsetMatcher()}, 16 + 2),
        ({"matcher": None, "encoder": None, "patch_size": 2}, 16 + 24),
    ],
)
@pytest.mark.filterwarnings("ignore:.*different from the unwrapped version")
def test_default_observation_passes_the_gymnasium_checker(options, width):
    env = make_env(**options)
    check_env(env, skip_render_check=True)
    assert env.observation_space.shape == (width,)


@pytest.mark.parametrize(
    ("keys", "message"),
    [(["visted"], "did you mean 'visited'"), (["goal_map"], "needs a matcher with score_offsets")],
)
def test_unavailable_keys_are_refused(keys, message):
    with pytest.raises(AGLError, match=message):
        make_env(keys, matcher=None)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_vector_wrapper_equals_wrapped_single_environments(mode):
    native = VectorSearchFeatures(gym.make_vec(toys.ENV_ID, 3, autoreset_mode=mode, **OPTIONS))
    reference = gym.vector.SyncVectorEnv([make_env] * 3, autoreset_mode=mode)
    assert native.reset(seed=[1, 2, 3])[0] == pytest.approx(reference.reset(seed=[1, 2, 3])[0])
    for actions in np.random.default_rng(0).integers(4, size=(20, 3)):
        (actual, *_, info), (expected, *_, expected_info) = (
            envs.step(actions) for envs in (native, reference)
        )
        assert actual == pytest.approx(expected)
        for row in np.flatnonzero(expected_info.get("_final_obs", [])):
            assert info["final_obs"][row] == pytest.approx(expected_info["final_obs"][row])


def test_tensors_equal_arrays():
    results = []
    for device in (None, "cpu"):
        envs = VectorSearchFeatures(gym.make_vec(toys.ENV_ID, 8, device=device, **OPTIONS))
        envs.reset(seed=0)
        results.append(np.asarray(envs.step(np.arange(8) % 4)[0]))
    assert results[0] == pytest.approx(results[1], abs=1e-6)


@pytest.mark.parametrize(("device", "guard"), GUARDED_DEVICES)
def test_vector_wrapper_stays_on_the_device(device, guard):
    envs = gym.make_vec(toys.ENV_ID, 4, autoreset_mode="SameStep", device=device, **OPTIONS)
    envs = VectorSearchFeatures(envs)
    envs.reset(seed=0)
    with guard():
        observations, *_, info = envs.step(torch.zeros(4, dtype=torch.long, device=device))
    assert observations.shape == info["final_obs"].shape == (4, 41)


def test_gymnasium_normalises_the_observation():
    vector = VectorSearchFeatures(gym.make_vec(toys.ENV_ID, 64, **OPTIONS))
    observations = gym.wrappers.vector.NormalizeObservation(vector).reset(seed=0)[0]
    assert observations[:, 0].std() == pytest.approx(1, abs=0.01)
    single = gym.wrappers.NormalizeObservation(make_env())
    assert single.reset(seed=0)[0] in single.observation_space


def test_maskable_ppo_learns_under_default_normalisation_and_frame_stacking():
    envs = VecFrameStack(VecNormalize(make_vec_env(lambda: make_env(budget=3), 8, seed=0)), 2)
    model = MaskablePPO("MlpPolicy", envs, 3e-3, n_steps=64, batch_size=128, gamma=0.9, seed=0)
    assert np.mean(model.learn(4000).ep_success_buffer) > 0.55  # the blind optimum is 3 / 8

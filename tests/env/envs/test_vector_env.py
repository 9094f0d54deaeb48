import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from agl_env import Action, AGLError
from agl_env.utils.random_streams import advance_streams, compute_uniform
from meta_device import GUARDED_DEVICES, META, ForbidHostData, requires_cuda
from toys import ENV_ID

AUTORESET_MODES = [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP]
TORCH_DEVICES = ["cpu", pytest.param("cuda", marks=requires_cuda)]
BACKENDS = [None, "cpu"]
FULL_ARGUMENTS = {"reward": "progress+pbrs", "matcher": "toys:OffsetMatcher", "protocol": "train"}


def sample_actions(step_count, env_count):
    return np.random.default_rng(0).integers(4, size=(step_count, env_count))


@pytest.mark.parametrize("device", [None, *TORCH_DEVICES])
def test_batched_steps_equal_single_steps(device):
    envs = gym.make_vec(ENV_ID, 16, device=device, **FULL_ARGUMENTS)
    singles = [gym.make(ENV_ID, **FULL_ARGUMENTS) for _ in range(16)]
    envs.reset(seed=list(range(16)))
    for seed, env in enumerate(singles):
        env.reset(seed=seed)
    active = np.ones(16, bool)
    for actions in sample_actions(10, 16):
        observations, rewards, terminated, _, info = envs.step(actions)
        for i in np.flatnonzero(active):
            observation, reward, is_terminal, _, single_info = singles[i].step(actions[i])
            for name, value in observation.items():
                assert observations[name][i].tolist() == value.tolist()
            assert rewards[i].item() == pytest.approx(reward)
            assert terminated[i].item() == is_terminal
            if is_terminal:
                assert info["distance"][i].item() == single_info["distance"]
                assert info["is_success"][i].item() == single_info["is_success"]
            active[i] = not is_terminal
    assert not active.any()


@pytest.mark.parametrize("mode", AUTORESET_MODES)
@pytest.mark.parametrize(
    ("env_count", "seed", "step_limit"), [(1, 3, None), (3, [7, 1, 7], None), (3, [0, 1, 2], 3)]
)
def test_results_equal_gymnasium_sync_vector_env(mode, env_count, seed, step_limit):
    arguments = {"grid": 3, "render_mode": "ansi", "max_episode_steps": step_limit}
    native = gym.make_vec(ENV_ID, env_count, autoreset_mode=mode, **arguments)
    reference = gym.make_vec(ENV_ID, env_count, "sync", {"autoreset_mode": mode}, **arguments)
    assert native.metadata["autoreset_mode"] is mode
    np.testing.assert_equal(native.reset(seed=seed)[0], reference.reset(seed=seed)[0])
    truncation_count = 0
    for actions in sample_actions(60, env_count):
        *actual, info = native.step(actions)
        *expected, expected_info = reference.step(actions)
        np.testing.assert_equal(actual, expected)
        assert native.render() == reference.render()
        truncation_count += actual[3].sum()
        if (actual[2] | actual[3]).any():
            infos = (info, expected_info)
            np.testing.assert_equal(*(list(each.get("final_obs", [])) for each in infos))
            np.testing.assert_equal(*(each.get("final_info", each) for each in infos))
    assert (truncation_count > 0) == (step_limit is not None)


def test_gymnasium_vector_wrappers_record_returns():
    envs = RecordEpisodeStatistics(gym.make_vec(ENV_ID, 4, budget=2))
    envs.reset(seed=0, options={"start": 0, "goal": 24})
    envs.step(np.ones(4, int))
    observations, *_, info = envs.step(np.ones(4, int))
    assert observations in envs.observation_space
    assert info["episode"]["r"].tolist() == [2] * 4


@pytest.mark.parametrize("device", BACKENDS)
def test_disabled_autoreset_requires_a_masked_reset(device):
    envs = gym.make_vec(ENV_ID, 2, autoreset_mode="Disabled", device=device)
    envs.reset(options={"start": 0, "goal": 1})
    terminated = envs.step([Action.RIGHT, Action.DOWN])[2]
    assert terminated.tolist() == [True, False]
    with pytest.raises(AGLError, match="reset_mask"):
        envs.step([1, 2])
    observations, _ = envs.reset(options={"reset_mask": terminated})
    assert observations["steps_left"].tolist() == [[10], [9]]
    assert terminated.tolist() == [True, False]
    envs.reset(options={"reset_mask": ~terminated, "start": 7})
    assert envs.state.cell[1] == 7
    assert envs.step([1, 2])[0]["steps_left"].tolist() == [[9], [9]]


@pytest.mark.parametrize("device", BACKENDS)
def test_seed_list_makes_an_environment_independent_of_the_others(device):
    histories = []
    for seeds in ([5, 1, 2], [5, None, 9]):
        envs = gym.make_vec(ENV_ID, 3, device=device, grid=3, protocol="uniform")
        envs.reset(seed=seeds)
        cues = [envs.step(actions)[0]["cue"].tolist() for actions in sample_actions(40, 3)]
        histories.append(np.array(cues))
    assert (histories[0][:, 0] == histories[1][:, 0]).all()
    assert (histories[0][:, 2] != histories[1][:, 2]).any()
    assert len(np.unique(histories[0][:, 0], axis=0)) > 3


@pytest.mark.parametrize("device", BACKENDS)
def test_integer_seed_overrides_an_earlier_seed_list(device):
    reused, new = (gym.make_vec(ENV_ID, 4, device=device, budget=2) for _ in range(2))
    reused.reset(seed=[1, 2, 3, 4])
    reused.reset(seed=0), new.reset(seed=0)
    for actions in sample_actions(12, 4):
        assert reused.step(actions)[0]["cue"].tolist() == new.step(actions)[0]["cue"].tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_envs": 0}, "num_envs must be an integer from 1"),
        ({"num_envs": 10**9}, "num_envs must be an integer from 1"),
        ({"max_episode_steps": 0}, "max_episode_steps must be an integer from 1 .* got 0"),
        ({"autoreset_mode": "samestep"}, "did you mean 'SameStep'"),
        ({"device": "gpu"}, "device 'gpu' is not available"),
        ({"device": "cuda:99"}, "device 'cuda:99' is not available"),
    ],
)
def test_invalid_vector_arguments_are_rejected(arguments, message):
    with pytest.raises(AGLError, match=message):
        gym.make_vec(ENV_ID, **arguments)


@pytest.mark.parametrize("seed", [[1, 2], [1, 2, -3], [1, 2, 0.5], 1.5, -1, "abc"])
def test_invalid_seeds_are_rejected(seed):
    with pytest.raises(AGLError, match="list of 3"):
        gym.make_vec(ENV_ID, 3).reset(seed=seed)


@pytest.mark.parametrize("device", BACKENDS)
@pytest.mark.parametrize("mask", [[1, 2, 0], [True, False], True])
def test_invalid_reset_masks_are_rejected(mask, device):
    envs = gym.make_vec(ENV_ID, 3, autoreset_mode="Disabled", device=device)
    envs.reset()
    with pytest.raises(AGLError, match="3 booleans"):
        envs.reset(options={"reset_mask": np.array(mask)})


@pytest.mark.parametrize("device", BACKENDS)
@pytest.mark.parametrize("actions", [[0, -1], [0, 4], [0.0, 1.0], [True, False], [0], [[0], [1]]])
def test_invalid_action_batches_are_rejected(actions, device):
    envs = gym.make_vec(ENV_ID, 2, device=device)
    envs.reset()
    with pytest.raises(AGLError, match="2 integers from 0 to 3"):
        envs.step(actions)


@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_torch_same_step_autoreset_reports_final_observations(device):
    envs = gym.make_vec(
        ENV_ID, 2, autoreset_mode="SameStep", device=device, max_episode_steps=2, render_mode="ansi"
    )
    envs.reset(options={"start": 0, "goal": 1})
    actions = torch.tensor([Action.RIGHT, Action.DOWN], dtype=torch.uint8, device=device)
    observations, rewards, terminated, _, info = envs.step(actions)
    assert (rewards.dtype, rewards.device.type) == (torch.float32, device)
    assert terminated.tolist() == info["_final_obs"].tolist() == [True, False]
    assert info["final_info"]["is_success"].tolist() == [True, False]
    assert info["final_obs"]["position"][0].tolist() == [0, 0.25]
    assert observations["steps_left"].tolist() == [[10], [9]]
    assert envs.render()[1].startswith("S G . . .\nA .")
    observations, _, _, truncated, info = envs.step(actions)
    assert truncated.tolist() == [False, True]
    assert (info["final_obs"]["steps_left"][1], observations["steps_left"][1]) == (8, 10)


@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_torch_autoreset_samples_the_protocol(device):
    envs = gym.make_vec(ENV_ID, 20_000, device=device, grid=3, budget=1, protocol="train")
    envs.reset(seed=0, options={"start": 0, "goal": 8})
    pairs = []
    for _ in range(4):
        assert envs.step(np.zeros(20_000, int))[2].all()
        _, rewards, terminated, _, info = envs.step(np.zeros(20_000, int))  # the reset step
        assert not (rewards.any() or terminated.any() or info["_rewards"].any())
        pairs.append((envs.state.start * 9 + envs.state.goal).cpu().numpy())
    prior = envs.simulator.tasks.prior.ravel()
    frequency = np.bincount(np.concatenate(pairs), minlength=81) / 80_000
    assert (np.abs(frequency - prior) <= 4.5 * np.sqrt(prior / 80_000)).all()
    assert (pairs[0] == pairs[1]).mean() == pytest.approx((prior**2).sum(), abs=0.005)


@requires_cuda
def test_cuda_and_cpu_give_the_same_episodes():
    on_cuda, on_cpu = (gym.make_vec(ENV_ID, 256, device=device) for device in ("cuda", "cpu"))
    on_cuda.reset(seed=0), on_cpu.reset(seed=0)
    for actions in sample_actions(30, 256):
        assert torch.equal(on_cuda.step(actions)[0]["cue"].cpu(), on_cpu.step(actions)[0]["cue"])


@pytest.mark.parametrize(("device", "guard"), GUARDED_DEVICES)
@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_torch_step_stays_on_the_device(mode, device, guard):
    envs = gym.make_vec(
        ENV_ID, 8, autoreset_mode=mode, device=device, max_episode_steps=4, **FULL_ARGUMENTS
    )
    observations, _ = envs.reset(seed=0)
    with guard():
        for _ in range(2):
            actions = observations["action_mask"].argmax(1)
            observations, _, terminated, truncated, _ = envs.step(actions)
            if mode is AutoresetMode.DISABLED:
                observations, _ = envs.reset(options={"reset_mask": terminated | truncated})
    assert (observations["match"].shape, observations["match"].device.type) == ((8, 2), device.type)


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: bool(x.any()),
        lambda x: x.tolist(),
        lambda x: torch.as_tensor(np.ones(3), device=x.device),
        lambda x: torch.ones(3).to(x),
    ],
)
def test_meta_device_guard_detects_host_access(operation):
    with ForbidHostData(), pytest.raises((RuntimeError, NotImplementedError)):
        operation(torch.ones(3, device=META))


def test_random_streams_equal_splitmix64_on_python_integers():
    counters, state = torch.tensor([1234567, 1234567]), 1234567
    for _ in range(50):
        counters = advance_streams(counters, torch.tensor([True, False]))
        state = (state + 0x9E3779B97F4A7C15) % 2**64
        bits = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        assert compute_uniform(counters)[0].item() == ((bits ^ bits >> 31) >> 11) / 2**53
    assert counters[1] == 1234567

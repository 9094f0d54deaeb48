import pickle
import subprocess
import sys
from inspect import signature

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from stable_baselines3.common.env_checker import check_env as sb3_check_env

import agl_env
from agl_env import Action, AGLError, SearchEnv, SearchVectorEnv
from agl_env.envs import rendering
from toys import ENV_ID


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"encoder": None, "patch_size": 36},
        {"cue": "text", "grid": 3, "budget": 40},
        {"cue": "ground", "grid": 2, "reward": "progress+pbrs"},
        {"encoder": "toys:ColourEncoder", "matcher": "toys:OffsetMatcher", "gap": 0.08},
    ],
)
def test_gymnasium_and_sb3_checkers_pass(arguments):
    env = gym.make("AGL/Synthetic-v0", split="val", **arguments).unwrapped
    check_env(env)
    sb3_check_env(env)


def test_numpy_environments_do_not_import_torch():
    code = (
        "import sys, gymnasium as gym;"
        "env = gym.make('agl_env:AGL/Synthetic-v0', split='val', grid=2);"
        "envs = gym.make_vec('AGL/Synthetic-v0', 1, split='val', grid=2);"
        "env.reset(); env.step(0); envs.reset(); envs.step([0]); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_public_export_resolves():
    assert set(agl_env.__all__) <= set(dir(agl_env))
    for name in set(agl_env.__all__) - {"ENV_IDS"}:
        assert getattr(getattr(agl_env, name), "__name__", name) == name
    assert not hasattr(agl_env, "Missing")


def test_vector_signature_has_every_single_parameter_and_default():
    single, vector = (signature(cls).parameters for cls in (SearchEnv, SearchVectorEnv))
    assert single["grid"].default == 5
    assert all(vector[name] == parameter for name, parameter in single.items())


def test_episode_returns_expected_observations_and_rewards():
    env = gym.make(ENV_ID, budget=3)
    observation, _ = env.reset(seed=0, options={"scene": 2, "start": 0, "goal": 6})
    assert {name: value.tolist() for name, value in observation.items()} == {
        "patch": [2, 0, 0],
        "cue": [2, 1, 1],
        "position": [0, 0],
        "steps_left": [3],
        "action_mask": [0, 1, 1, 0],
    }
    assert env.get_wrapper_attr("action_masks")().tolist() == [False, True, True, False]
    assert env.step(Action.UP)[1:4] == (-1, False, False)  # illegal: it only costs a move
    assert env.step(Action.RIGHT)[1:4] == (1, False, False)
    observation, reward, terminated, truncated, info = env.step(Action.DOWN)  # the last move
    assert (reward, terminated, truncated) == (2, True, False)
    assert (info["is_success"], info["distance"]) == (True, 0)
    assert observation["position"].tolist() == [0.25, 0.25]
    with pytest.raises(AGLError, match="has ended"):
        env.step(Action.UP)


def test_exhausted_budget_terminates_without_truncation():
    env = gym.make(ENV_ID, grid=25, budget=300)
    env.reset(options={"start": 0, "goal": 624})
    results = [env.step(Action.UP)[2:] for _ in range(300)]
    assert [result[:2] for result in results] == [(False, False)] * 299 + [(True, False)]
    assert (results[-1][2]["is_success"], results[-1][2]["distance"]) == (False, 48)


@pytest.mark.parametrize("options", [{"start": 12}, {"start": 12.0}, {"goal": 12}])
def test_unspecified_reset_options_follow_the_protocol(options):
    env = gym.make(ENV_ID).unwrapped
    for seed in range(10):
        observation, _ = env.reset(seed=seed, options={"scene": "scene-3", **options})
        assert 12 in (env.state.start, env.state.goal)
        assert (env.state.distance, observation["cue"][0]) == (4, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"reward": "progress+curiosity"}, "prediction error"),
        ({"encoder": "textur"}, "did you mean 'texture'"),
        ({"encoder": None, "cue": "text"}, "set goal_encoder"),
        ({"encoder": None, "patch_size": 0.5}, "patch_size must be an integer from 1 to 1024"),
        ({"cue": "ground"}, "no ground cues"),
        ({"protocol": "12"}, "protocol '12' is impossible"),
        ({"grid": 1}, "from 2 to 50, got 1"),
        ({"grid": [5]}, r"from 2 to 50, got \[5\]"),
        ({"budget": 0}, "from 1 to 1000, got 0"),
        ({"gap": 1}, r"gap must be in \[0, 1\), got 1"),
        ({"split": "valid"}, "did you mean 'val'"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(AGLError, match=message):
        gym.make(ENV_ID, **arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": 25}, "start must be a cell from 0 to 24"),
        ({"start": 3.5}, "start must be a cell"),
        ({"goal": np.arange(2)}, "goal must be a cell"),
        ({"start": 3, "goal": 3}, "must differ"),
        ({"scene": 4}, "index from 0 to 3"),
        ({"scene": np.arange(2)}, "scene must be"),
        ({"strat": 0}, "did you mean 'start'"),
    ],
)
def test_invalid_reset_options_are_rejected(options, message):
    with pytest.raises(AGLError, match=message):
        gym.make(ENV_ID).reset(options=options)


@pytest.mark.parametrize("action", [-1, 4, 1.5, "up", None, np.array([1, 2])])
def test_invalid_actions_are_rejected(action):
    env = gym.make(ENV_ID).unwrapped
    env.reset()
    with pytest.raises(AGLError, match="0 to 3"):
        env.step(action)


def test_modifying_an_observation_does_not_affect_the_environment():
    env = gym.make(ENV_ID)
    original = pickle.dumps(observation := env.reset(seed=1)[0])
    for value in observation.values():
        value[...] = 9
    assert data_equivalence(env.reset(seed=1)[0], pickle.loads(original))


def test_unpickled_environment_continues_the_episode():
    env = gym.make("AGL/Synthetic-v0", split="val", grid=3).unwrapped
    env.reset(seed=0)
    restored = pickle.loads(pickle.dumps(env))
    assert data_equivalence([env.step(1), env.reset()], [restored.step(1), restored.reset()])


def test_render_shows_start_route_and_goal():
    frames = {}
    for mode in ("ansi", "rgb_array"):
        env = gym.make(ENV_ID, grid=3, render_mode=mode)
        env.reset(options={"start": 0, "goal": 8})
        env.step(Action.RIGHT), env.step(Action.DOWN)
        frames[mode] = env.render()
    assert frames["ansi"] == "S o .\n. A .\n. . G\n"
    image = frames["rgb_array"]
    side = len(image) // 3
    assert tuple(image[side // 2, side // 2 - 8]) == rendering.START_COLOUR
    assert tuple(image[side, side + side // 2]) == rendering.ROUTE_COLOUR
    assert tuple(image[2 * side + 1, 2 * side + 20]) == rendering.GOAL_COLOUR

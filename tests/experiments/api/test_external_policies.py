"""External policies get the tasks and the scores of built-in agents, through any wrapper."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import agl_env
from agl_env import AGLError, store
from agl_env.wrappers import SearchFeatures, VectorSearchFeatures
from agl_experiments import evaluate_agent, read_results
from agl_experiments.cli.main import main

ID = "Test/Labelled-v0"
TASK = {"grid": 3, "budget": 4, "protocol": "2-4", "encoder": "toys:ColourEncoder"}
SMALL = {"seed": 0, "device": "cpu", "policy_kwargs": {"net_arch": [8]}}


@pytest.fixture(scope="module", autouse=True)
def registered_id():
    agl_env.register(ID, "toys:LabelledDataset", **TASK)
    yield
    del gym.registry[ID]


def choose_action(observation):
    """Depends on the imagery, the position and the time. It takes one observation or a batch."""
    values = observation["cue"].sum(-1) * 255 + observation["position"][..., 0] * 2
    return (np.asarray(values + observation["steps_left"][..., 0] // 2 + 0.5) % 4).astype(int)


class ReferenceAgent:
    def reset(self, observations, game):
        pass

    def act(self, observations):
        return choose_action({key: value.numpy() for key, value in observations.items()})


def get_scores(results):
    return [{key: value for key, value in row.items() if key != "agent"} for row in results]


@pytest.fixture(scope="module")
def expected(registered_id):
    return get_scores(evaluate_agent(ReferenceAgent(), ID, control=["none", "wrong-cue"]))


class Copy(gym.ObservationWrapper):
    def observation(self, observation):
        return dict(observation)


ENVIRONMENTS = {
    "id": lambda: ID,
    "single": lambda: gym.make(ID),
    "wrapped": lambda: Copy(gym.make(ID)),
    "native vector": lambda: gym.vector.VectorWrapper(gym.make_vec(ID, 50)),
    "same step": lambda: gym.vector.VectorWrapper(gym.make_vec(ID, 50, autoreset_mode="SameStep")),
    "disabled": lambda: gym.vector.VectorWrapper(gym.make_vec(ID, 50, autoreset_mode="Disabled")),
    "tensors": lambda: gym.vector.VectorWrapper(gym.make_vec(ID, 50, device="cpu")),
    "sync": lambda: gym.make_vec(ID, 7, vectorization_mode="sync", wrappers=[Copy]),
    "sb3": lambda: make_vec_env(ID, 7, wrapper_class=Copy, env_kwargs={"render_mode": None}),
}


@pytest.mark.parametrize("name", ENVIRONMENTS)
def test_a_callable_scores_as_the_same_agent_in_any_environment(name, expected):
    results = evaluate_agent(choose_action, ENVIRONMENTS[name](), control=["none", "wrong-cue"])
    assert get_scores(results) == expected and 0 < expected[0]["sr"] != expected[1]["sr"]
    assert (results[0]["agent"], results[0]["split"]) == ("choose_action", "test")


def test_a_batched_callable_gets_all_episodes_at_once(expected):
    sizes = set()

    def policy(observations):
        sizes.add(len(observations["cue"]))
        return choose_action(observations)

    assert get_scores(evaluate_agent(policy, ID, batched=True)) == expected[:1]
    assert sizes == {expected[0]["episodes"]}


def test_an_action_wrapper_and_a_policy_with_memory_are_applied(expected):
    class Turn(gym.ActionWrapper):
        def action(self, action):
            return (action + 1) % 4

    class Policy:
        def reset(self):
            self.steps_left = 5

        def predict(self, observation):
            self.steps_left -= 1
            return choose_action(observation | {"steps_left": np.array([self.steps_left])}) - 1

    assert get_scores(evaluate_agent(Policy(), Turn(gym.make(ID)))) == expected[:1]


def test_the_environment_keeps_its_own_scenes_and_statistics():
    env = gym.wrappers.NormalizeObservation(SearchFeatures(gym.make(ID)))
    env.reset(seed=0)
    simulator, count = env.unwrapped.simulator, env.obs_rms.count
    evaluate_agent(lambda observation: 1, env)
    assert env.unwrapped.simulator is simulator and env.update_running_mean
    assert env.obs_rms.count == count


def test_unknown_training_scenes_are_none_and_known_ones_are_counted():
    def count(**arguments):
        return evaluate_agent(choose_action, ID, batched=True, **arguments)[0]["seen_scenes"]

    env = gym.make(ID)
    train_count = len(env.unwrapped.simulator.tables.scenes)
    assert [count(), count(training_env=env)] == [None, 0]
    assert count(training_env=env, split="train") == train_count
    assert evaluate_agent("blind", ID)[0]["seen_scenes"] == 0


def replay_in_environment(model, env, directory):
    """Check the stored routes against SB3's own loop."""
    routes = store.read_arrays(directory / "routes.safetensors")[0]
    for index in range(0, len(routes["0/goal"]), 11):
        route = routes["0/route"][index, : routes["0/move_count"][index] + 1].tolist()
        task = {"scene": routes["0/scene"][index], "goal": routes["0/goal"][index]}
        observation, state, done = env.reset(options=task | {"start": route[0]})[0], None, False
        while not done:
            is_masked = isinstance(model, MaskablePPO)
            masks = {"action_masks": env.unwrapped.action_masks()} if is_masked else {}
            action, state = model.predict(observation, state, deterministic=True, **masks)
            observation, _, done, _, _ = env.step(action)
        assert env.unwrapped.route == route


@pytest.mark.parametrize(
    ("algorithm", "network", "wrap", "arguments"),
    [
        (MaskablePPO, "MlpPolicy", SearchFeatures, {}),
        (RecurrentPPO, "MultiInputLstmPolicy", lambda env: env, {}),
        (DQN, "MultiInputPolicy", lambda env: env, {}),
        (PPO, "MultiInputPolicy", lambda env: env, {"encoder": None, "patch_size": 36}),
    ],
)
def test_a_saved_sb3_model_takes_the_routes_of_its_own_loop(
    algorithm, network, wrap, arguments, tmp_path, monkeypatch
):
    monkeypatch.setattr("agl_experiments.report.write_report", lambda *_: None)
    env = wrap(gym.make(ID, split="test", **arguments))
    model = algorithm(network, env, **SMALL, **{"buffer_size": 1} if algorithm is DQN else {})
    model.save(tmp_path / "model.zip")
    flags = (
        "--grid 3 --budget 4 --protocol 2-4 --data toys:LabelledDataset"
        if arguments
        else f"--data {ID}"
    )
    command = f"eval {tmp_path / 'model.zip'} {flags} --trust-code --out {tmp_path / 'out'}"
    assert main(command.split()) == 0
    replay_in_environment(model, env, tmp_path / "out")
    assert get_scores(evaluate_agent(model)) == get_scores(read_results(tmp_path / "out"))


def test_flat_features_score_equally_with_and_without_the_environment():
    model = MaskablePPO("MlpPolicy", SearchFeatures(gym.make(ID)), **SMALL)
    envs = gym.vector.VectorWrapper(VectorSearchFeatures(gym.make_vec(ID, 50)))
    assert evaluate_agent(model) == evaluate_agent(model, envs)


def test_an_sb3_model_is_scored_under_its_normalisation_and_frame_stack(tmp_path):
    env = VecFrameStack(VecNormalize(make_vec_env(ID, 8, wrapper_class=SearchFeatures)), 2)
    model = MaskablePPO("MlpPolicy", env, n_steps=8, **SMALL).learn(64)
    mean = env.venv.obs_rms.mean.copy()
    assert evaluate_agent(model) == evaluate_agent(model, env)
    np.testing.assert_array_equal(env.venv.obs_rms.mean, mean)
    model.save(tmp_path / "model.zip")
    with pytest.raises(AGLError, match=r"model\.zip was trained under VecNormalize"):
        evaluate_agent(tmp_path / "model.zip", ID, trust_code=True)


def test_an_sb3_model_keeps_its_wrappers_on_other_data():
    model = PPO("MultiInputPolicy", Copy(gym.make(ID)), **SMALL)
    assert evaluate_agent(model, data="toys:LabelledDataset") == evaluate_agent(model)
    with pytest.raises(AGLError, match="policy PPO was trained under Copy"):
        evaluate_agent(model, ID)


def test_an_sb3_model_keeps_its_feature_keys_on_an_id():
    model = PPO("MlpPolicy", SearchFeatures(gym.make(ID), ["visited", "cue"]), **SMALL)
    assert evaluate_agent(model, ID) == evaluate_agent(model)


def test_a_zip_file_is_not_unpickled_without_trust(tmp_path, capsys):
    (tmp_path / "model.zip").write_bytes(b"not a zip file")
    assert main(["eval", str(tmp_path / "model.zip")]) == 2
    assert main(["eval", str(tmp_path / "model.zip"), "--trust-code"]) == 2
    refusal, failure = capsys.readouterr().err.splitlines()
    assert "--trust-code" in refusal and "as a Stable-Baselines3 model" in failure


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"matcher": "cosine"}, r"PPO expects no match, but the environment gives match of shape"),
        ({"encoder": "texture"}, r"PPO expects cue of shape \(3,\), but the environment gives cue"),
        ({"stop_action": True}, r"PPO expects action_mask of shape \(4,\)"),
    ],
)
def test_a_different_observation_space_is_named(arguments, message):
    model = PPO("MultiInputPolicy", gym.make(ID), **SMALL)
    with pytest.raises(AGLError, match=message):
        evaluate_agent(model, ID, **arguments)


@pytest.mark.parametrize(
    ("policy", "arguments", "message"),
    [
        (lambda o: np.zeros(4), {}, r"integer actions of shape \(\) .* float64 of shape \(4,\)"),
        (lambda o: 0, {"batched": True}, r"with batched=True, got int64 of shape \(\)"),
        (lambda o: 7, {}, "actions from 0 to 3, got 7"),
        (3, {}, "int is not a policy"),
        (choose_action, {"budgets": 3}, "did you mean 'budget'"),
    ],
)
def test_an_invalid_policy_is_named(policy, arguments, message):
    with pytest.raises(AGLError, match=message):
        evaluate_agent(policy, ID, **arguments)


def test_wrappers_that_do_not_fit_the_tasks_are_refused():
    with pytest.raises(AGLError, match="ends episodes before"):
        evaluate_agent(choose_action, gym.make(ID, max_episode_steps=2))
    with pytest.raises(AGLError, match="budget cannot change under the wrapper Copy"):
        evaluate_agent(choose_action, Copy(gym.make(ID)), budget=6)
    with pytest.raises(AGLError, match="got CartPoleEnv"):
        evaluate_agent(choose_action, "CartPole-v1")


def test_a_torch_module_gets_tensors():
    class Policy(torch.nn.Module):
        def forward(self, observations):
            return observations["action_mask"].float().argmax(-1)

    batched, single = (evaluate_agent(Policy(), ID, batched=each) for each in (True, False))
    assert batched == single and batched[0]["sr"] > 0

import sys

import numpy as np
import pytest
import torch

from agl_env.errors import AGLError
from agl_experiments.cli.main import main
from agl_experiments.integrations import export_episodes, minari_export
from agl_experiments.run import run
from sweep_toys import BASE, make_config

minari = pytest.importorskip("minari")

TASK = {"data": BASE["data"], "grid": 3, "budget": 4, "protocol": "2-4"}
SETTINGS = {"encoder": BASE["encoder"]}


@pytest.fixture(autouse=True)
def use_relative_datasets_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", "minari")


class ConstantAgent:
    def __init__(self, action):
        self.action = action

    def reset(self, observations, game):
        pass

    def act(self, observations):
        return torch.full((len(observations["position"]),), self.action)


def check_episodes_replay(dataset):
    """Each stored episode must be what the recovered environment returns for its actions."""
    env = dataset.recover_environment()
    assert env.observation_space == dataset.observation_space
    metadata = dataset.storage.get_episode_metadata(range(len(dataset)))
    for episode, attributes in zip(dataset, metadata, strict=True):
        observations = [env.reset(options=attributes["options"])[0]]
        for step, action in enumerate(episode.actions):
            observation, reward, terminated, truncated, info = env.step(action)
            observations.append(observation)
            assert episode.rewards[step] == pytest.approx(reward, abs=1e-6)
            assert (episode.terminations[step], episode.truncations[step]) == (
                terminated,
                truncated,
            )
        assert terminated and episode.infos["is_success"][-1] == info["is_success"]
        assert episode.infos["cell"].tolist() == env.unwrapped.route
        for key, values in episode.observations.items():
            np.testing.assert_array_equal(values, [each[key] for each in observations], strict=True)


@pytest.mark.parametrize("stop_action", [False, True])
def test_exported_episodes_replay_in_the_recovered_environment(stop_action, monkeypatch):
    monkeypatch.setattr(minari_export, "CHUNK_STEPS", 30)  # several chunks
    settings = SETTINGS | {"stop_action": stop_action}
    export_episodes(
        "random", "agl/b-v0", settings=settings, episodes=20, reward="progress+pbrs", **TASK
    )
    dataset = minari.load_dataset("agl/b-v0")
    assert dataset.total_episodes == 20 and len({len(episode) for episode in dataset}) > 1
    check_episodes_replay(dataset)


def test_the_seed_determines_the_episodes():
    def export_routes(dataset_id, seed):
        options = {"settings": SETTINGS, "episodes": 5, "seed": seed, **TASK}
        return [e.infos["cell"].tolist() for e in export_episodes("random", dataset_id, **options)]

    assert export_routes("a-v0", 0) == export_routes("a-v1", 0) != export_routes("a-v2", 1)


def test_the_command_exports_a_run_on_its_training_scenes(tmp_path, capsys):
    run(make_config(), tmp_path / "run", report=False)
    assert main(["export", str(tmp_path / "run"), "agl/toy-v0", "--episodes", "6"]) == 0
    dataset = minari.load_dataset("agl/toy-v0")
    assert f"6 episodes and {sum(map(len, dataset))} steps" in capsys.readouterr().out
    assert dataset.env_spec.kwargs["split"] == "train"
    assert dataset.storage.metadata["algorithm_name"] == "dyncur"
    check_episodes_replay(dataset)


def test_a_trained_matcher_is_observed_but_has_no_environment_to_recover(tmp_path):
    run(
        make_config(agent="random", matcher="learned", matcher_steps=1),
        tmp_path / "run",
        None,
        False,
    )
    dataset = export_episodes(tmp_path / "run", "a-v0", episodes=2)
    assert len(dataset[0].observations["match"]) == len(dataset[0]) + 1
    assert dataset.env_spec is None


def test_a_failed_export_leaves_its_id_unused():
    options = {"settings": SETTINGS, "episodes": 2, **TASK}
    with pytest.raises(AGLError, match=r"ConstantAgent\.act"):
        export_episodes(ConstantAgent(9), "a-v0", **options)
    assert set(export_episodes(ConstantAgent(1), "a-v0", **options)[0].actions) == {1}
    with pytest.raises(AGLError, match="a-v0 already exists"):
        export_episodes(ConstantAgent(2), "a-v0", **options)
    assert set(minari.load_dataset("a-v0")[0].actions) == {1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["random"], "then DATASET_ID"),
        (["random", "name"], "must have the form"),
        (["random", "../name-v0"], "must have the form"),
        (["random", "a-v0", "--episodes", "1000000000"], "episodes"),
        (["dyncur", "a-v0"], "has to be trained"),
        (["random", "a-v0", "--reward", "curiosity"], "curiosity needs"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message, capsys):
    assert main(["export", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_a_missing_library_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "minari", None)
    with pytest.raises(AGLError, match=r"\[minari\]"):
        export_episodes("random", "a-v0")

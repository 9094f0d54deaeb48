"""Faults during a run: each gives a one-line error, and loses no finished work."""

import errno
import shutil
from itertools import count
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from agl_env import store
from agl_env.data.synthetic import Synthetic
from agl_env.errors import AGLError
from agl_experiments.artifacts import results
from agl_experiments.cli.main import main

SIZES = "--grid 3 --views 1 --pretrain.steps 10 --ppo.steps 2000 --ppo.envs 50 --device cpu"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("imagery")
    for scene in Synthetic(train=5).scenes("train", 3):
        Image.fromarray(scene.search.read()).save(root / f"{scene.id}.png")
    return root


def run_command(data, directory):
    return main(["run", "--data", str(data), "--out", str(directory), *SIZES.split()])


@pytest.fixture(scope="module")
def finished_run(data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    assert run_command(data, directory) == 0
    return directory


def inject_write_error(monkeypatch, name, error):
    """Raise `error` halfway through the second write of a file that contains `name`."""
    write, write_counter = Path.write_bytes, count(1)

    def write_partially(path, content):
        if name.encode() in content and next(write_counter) == 2:
            write(path, content[: len(content) // 2])
            raise error
        return write(path, content)

    monkeypatch.setattr(Path, "write_bytes", write_partially)


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [
        (OSError(errno.ENOSPC, "No space"), 2, "checkpoint.safetensors; free some space"),
        (KeyboardInterrupt(), 130, "the same command resumes"),
    ],
)
def test_a_run_resumes_after_a_full_disk_or_ctrl_c_during_a_write(
    error, code, message, data, finished_run, tmp_path, monkeypatch, capsys
):
    inject_write_error(monkeypatch, "optimizer/", error)
    assert run_command(data, tmp_path) == code
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not list(tmp_path.glob(".*partial*"))
    assert len(store.read_metadata(tmp_path / "pretrain.checkpoint.safetensors")["rounds"]) == 1
    assert run_command(data, tmp_path) == 0 and results.read_results(
        tmp_path
    ) == results.read_results(finished_run)


def test_a_damaged_checkpoint_is_named_and_can_be_deleted(
    data, finished_run, tmp_path, monkeypatch, capsys
):
    inject_write_error(monkeypatch, "optimizer/", KeyboardInterrupt())
    run_command(data, tmp_path)
    checkpoint = tmp_path / "pretrain.checkpoint.safetensors"
    checkpoint.write_bytes(checkpoint.read_bytes()[:1000])
    assert run_command(data, tmp_path) == 2
    assert f"{checkpoint} is damaged" in capsys.readouterr().err
    checkpoint.unlink()
    assert run_command(data, tmp_path) == 0 and results.read_results(
        tmp_path
    ) == results.read_results(finished_run)


def test_damaged_weights_are_trained_again_once_deleted(data, finished_run, tmp_path):
    copy = shutil.copytree(finished_run, tmp_path / "copy")
    (copy / "agent.safetensors").unlink()
    assert run_command(data, copy) == 0
    actual, expected = (load_file(path / "agent.safetensors") for path in (copy, finished_run))
    assert all(np.array_equal(actual[name], expected[name]) for name in expected)


@pytest.mark.parametrize("name", ["config.toml", "training.json", "agent.safetensors"])
def test_a_run_from_a_newer_version_is_rejected_and_unchanged(name, finished_run, tmp_path, capsys):
    path = shutil.copytree(finished_run, tmp_path / "copy") / name
    if path.suffix == ".safetensors":
        save_file(load_file(path), path, {"format": "2"})
    else:
        path.write_text(
            path.read_text()
            .replace("format = 1", "format = 2")
            .replace('"format": 1', '"format": 2')
        )
    before = path.read_bytes()
    assert main(["eval", str(path.parent)]) == 2 and path.read_bytes() == before
    assert "format 2, newer than 1; upgrade" in capsys.readouterr().err


def test_the_data_directory_is_never_written(data, finished_run):
    """Its modification time would reveal a file that was created and deleted."""
    assert data.stat().st_mtime_ns <= max(path.stat().st_mtime_ns for path in data.iterdir())
    assert {path.suffix for path in data.iterdir()} == {".png"}


def test_features_from_another_embedding_space_are_rejected(finished_run, tmp_path, capsys):
    np.save(tmp_path / "test.npy", {"img_0": np.ones((9, 64), np.float32)})
    imported = ["--data", str(tmp_path / "test.npy"), "--out", str(tmp_path / "features")]
    assert main(["data", "import", *imported]) == 0
    assert main(["eval", str(finished_run), "--data", imported[-1]]) == 2
    assert "trained on texture features, but these are clip" in capsys.readouterr().err


def test_a_step_after_the_end_of_an_episode_is_rejected():
    env = gym.make("AGL/Synthetic-v0", split="val", grid=3, budget=1)
    env.reset(seed=0)
    assert env.step(int(env.unwrapped.action_masks().argmax()))[2]
    with pytest.raises(AGLError, match="has ended; call reset"):
        env.step(0)

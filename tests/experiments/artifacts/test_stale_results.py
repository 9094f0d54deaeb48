"""A rerun returns a stored result only while all of its inputs are unchanged."""

import shutil
import sys
from pathlib import Path

import pytest

import toys
from agl_env import store
from agl_env.errors import AGLError
from agl_env.training.stage import TrainingStage
from agl_experiments import Config, read_results
from agl_experiments.artifacts.results import write_results
from agl_experiments.evaluate import evaluate
from agl_experiments.run import run
from agl_experiments.sweep import sweep
from sweep_toys import BASE, make_config, read_outputs, write_dataset, write_images

REWARD_SOURCE = "def reward(transition):\n    return {} * transition.after.distance\n"


@pytest.fixture(autouse=True)
def enter_data_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_dataset(tmp_path / "data")


@pytest.fixture
def write_plugin(tmp_path, monkeypatch):
    """Write the module `edited_plugin`, as a new process would find it."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def write(source):
        (tmp_path / "edited_plugin.py").write_text(source)
        sys.modules.pop("edited_plugin", None)

    yield write
    sys.modules.pop("edited_plugin", None)


def run_on_data(directory="out", **overrides):
    return run(make_config(**{"data": "data"} | overrides), directory, report=False)


def interrupt_during_ppo(monkeypatch, **overrides):
    def interrupt(stage, step, scalars):
        if Path("out/ppo.checkpoint.safetensors").exists():
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(TrainingStage, "log_scalars", interrupt)
        with pytest.raises(KeyboardInterrupt):
            run_on_data(**overrides)


def get_modification_time(path):
    return Path(path).stat().st_mtime_ns


def test_an_unchanged_run_writes_nothing():
    rows = run_on_data()
    times = {path: get_modification_time(path) for path in Path("out").glob("[!.]*")}
    assert run_on_data() == rows
    assert {path: get_modification_time(path) for path in Path("out").glob("[!.]*")} == times


def test_replaced_test_scenes_are_evaluated_and_the_earlier_results_are_kept():
    earlier_rows, weights_time = run_on_data(), get_modification_time("out/agent.safetensors")
    write_images(Path("data/test"), ["test-1.png", "test-2.png", "test-3.png"], seed=9)
    rows = run_on_data()
    assert rows == evaluate("out") and rows[0]["scenes"] == 3
    assert read_results("out/superseded/1") == earlier_rows
    assert get_modification_time("out/agent.safetensors") == weights_time


def test_a_finished_run_accepts_other_evaluation_settings():
    run_on_data()
    weights_time = get_modification_time("out/agent.safetensors")
    assert [row["budget"] for row in run_on_data(eval={"budget": [5, 6]})] == [5, 6]
    assert Config.load("out/config.toml").eval.budget == (5, 6)
    assert get_modification_time("out/agent.safetensors") == weights_time


@pytest.mark.parametrize(
    ("split", "description"), [("train", "training imagery"), ("val", "validation data")]
)
def test_a_resume_rejects_changed_scenes(monkeypatch, split, description):
    interrupt_during_ppo(monkeypatch)
    write_images(Path("data", split), [f"{split}-1.png"], seed=9)
    with pytest.raises(AGLError, match=f"its {description} differs"):
        run_on_data()


def test_a_run_resumes_exactly_after_its_data_has_moved(monkeypatch):
    run_on_data("uninterrupted")
    interrupt_during_ppo(monkeypatch)
    Path("disk").mkdir()
    shutil.move("data", "disk/data")
    rows = run_on_data(data="disk/data")
    assert read_outputs("out") == read_outputs("uninterrupted")
    assert evaluate("out") == rows


def test_the_default_directory_follows_moved_data_and_other_evaluation_settings():
    run_on_data(None)
    shutil.move("data", "moved")
    run_on_data(None, data="moved", eval={"split": "val"})
    (directory,) = Path("runs").iterdir()
    assert read_results(directory)[0]["split"] == "val"


def test_changed_training_data_gets_a_new_default_directory():
    run_on_data(None)
    write_images(Path("data/train"), ["train-1.png"], seed=9)
    run_on_data(None)
    assert len(list(Path("runs").iterdir())) == 2


def test_retrained_weights_are_evaluated_again():
    """On CUDA, or with another thread count, they differ from the deleted weights."""
    rows = run_on_data()
    write_results(Path("out"), [rows[0] | {"agent": "stale"}])
    Path("out/report.html").write_text("<!-- AGL Suite report --> stale")
    Path("out/agent.safetensors").unlink()
    assert run_on_data() == rows
    assert not Path("out/report.html").exists()


def test_a_finished_run_rejects_an_encoder_with_other_weights(monkeypatch):
    run_on_data()
    monkeypatch.setattr(toys.ColourEncoder, "fingerprint", "toy-colour-retrained")
    with pytest.raises(AGLError, match="its encoder or matcher model differs"):
        run_on_data()


def test_a_run_that_failed_in_a_plugin_restarts_after_the_fix(write_plugin):
    reward = {"terms": ["edited_plugin:reward"]}
    write_plugin(REWARD_SOURCE.format("undefined_name"))
    with pytest.raises(NameError):
        run_on_data(reward=reward)
    write_plugin(REWARD_SOURCE.format(-1.0))
    run_on_data(reward=reward)
    run_on_data("fresh", reward=reward)
    assert read_outputs("out") == read_outputs("fresh")


def test_an_edited_agent_that_does_not_train_is_evaluated_again(write_plugin):
    source = "from agl_agents.baselines.fixed import {0}\nclass Agent({0}):\n    pass\n"
    write_plugin(source.format("Random"))
    assert run_on_data(agent="edited_plugin:Agent")[0]["sr"] < 0.5
    write_plugin(source.format("Oracle"))
    assert run_on_data(agent="edited_plugin:Agent")[0]["sr"] == 1


def test_a_sweep_rejects_an_edited_reward_plugin(write_plugin):
    write_plugin(REWARD_SOURCE.format(-1.0))
    content = {"seeds": 1, "base": BASE | {"reward": {"terms": ["edited_plugin:reward"]}}}
    run(Config.load(**content["base"]), "out/trials/dyncur-seed0", report=False)
    store.write_json(Path("out/job.json"), {"command": "sweep", "preprocessing_version": 2})
    write_plugin(REWARD_SOURCE.format(-2.0))
    with pytest.raises(AGLError, match="different reward edited_plugin:reward source code"):
        sweep(content, "out")


def test_a_sweep_extended_after_its_data_changed_evaluates_all_seeds_on_the_new_data():
    sweep({"base": BASE}, "out", seeds=1, data="data", workers=1)
    weights_time = get_modification_time("out/trials/dyncur-seed0/agent.safetensors")
    shutil.move("data", "moved")
    write_images(Path("moved/test"), ["test-3.png"], seed=9)
    result = sweep({"base": BASE}, "out", seeds=2, data="moved", workers=1)
    assert [(row["seed"], row["scenes"]) for row in result.rows] == [(0, 3), (1, 3)]
    assert get_modification_time("out/trials/dyncur-seed0/agent.safetensors") == weights_time
    assert read_results("out/trials/dyncur-seed0/superseded/1")[0]["scenes"] == 2

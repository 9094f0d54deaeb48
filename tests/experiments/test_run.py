import csv
import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import toys
from agl_agents.agent import Learner
from agl_env import store
from agl_env.errors import AGLError
from agl_env.training.stage import TrainingStage
from agl_experiments import load_agent
from agl_experiments.artifacts.output_directory import lock_output_directory
from agl_experiments.config import Config, resolve_paths
from agl_experiments.evaluate import evaluate
from agl_experiments.inputs import compute_scene_digests, split_scenes
from agl_experiments.run import run
from sweep_toys import write_images

SETTINGS = {
    "data": "toys:LabelledDataset",
    "encoder": "toys:ColourEncoder",
    "device": "cpu",
    "views": 1,
    "history": {"layers": 1, "width": 16, "heads": 2, "mlp": 32},
    "pretrain": {"steps": 4, "batch": 64},
    "ppo": {"steps": 960, "envs": 32, "rounds": 3},
}


def make_config(**overrides):
    return Config.load(**SETTINGS | overrides)


def read_weights(directory):
    return store.read_arrays(directory / "agent.safetensors")[0]


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    return directory, run(make_config(), directory)


def test_a_run_writes_its_results(finished_run):
    directory, (row,) = finished_run
    assert json.loads((directory / "results.json").read_text()) == {"format": 1, "rows": [row]}
    expected = {"agent": "dyncur", "data": "labelled", "split": "test", "cue": "aerial", "grid": 5}
    expected |= {"budget": 10, "protocol": "standard", "control": "none", "seed": 0, "scenes": 3}
    expected |= {"episodes": 3 * 260, "blind_exact": True, "seen_scenes": 0, "sampled": False}
    assert expected.items() <= row.items()
    assert row["sr"] == pytest.approx(np.mean([row["by_distance"][c]["sr"] for c in "45678"]))
    assert row["lift"] == pytest.approx(row["sr"] - 0.79667, abs=1e-5)
    with (directory / "results.csv").open() as file:
        assert float(next(csv.DictReader(file))["sg"]) == row["sg"]
    assert f"{row['sr']:.3f}" in (directory / "report.html").read_text()
    assert not list(directory.glob("*checkpoint*"))
    assert not {path.suffix for path in directory.rglob("*")} & {".pkl", ".pt", ".zip"}


def test_routes_are_stored_under_their_documented_names(finished_run):
    arrays, metadata = store.read_arrays(finished_run[0] / "routes.safetensors")
    names = [
        "scene",
        "corner",
        "goal",
        "route",
        "initial",
        "final",
        "weight",
        "success",
        "move_count",
    ]
    assert set(arrays) == {f"0/{name}" for name in names}
    assert metadata == {"scenes": [["scene-6", "scene-7", "scene-8"]]}


def test_tensorboard_has_each_reward_term(finished_run):
    events = EventAccumulator(str(finished_run[0] / "tensorboard")).Reload()
    names = ["reward_progress", "reward_curiosity", "reward_pbrs", "curiosity_gate", "val_sr"]
    names += ["policy_loss", "value_loss", "steps_per_second"]
    expected = {f"ppo/{name}" for name in names} | {"pretrain/action_loss"}
    assert expected <= set(events.Tags()["scalars"])
    assert all(0.405 <= event.value <= 1 for event in events.Scalars("ppo/curiosity_gate"))


def test_the_stored_config_reproduces_the_run(finished_run, tmp_path):
    directory, rows = finished_run
    assert run(Config.load(directory / "config.toml"), tmp_path, report=False) == rows
    np.testing.assert_equal(read_weights(tmp_path), read_weights(directory))


def test_another_seed_gives_other_weights(finished_run, tmp_path):
    run(make_config(seed=1), tmp_path, report=False)
    name = "policy.action_net.weight"
    assert (read_weights(tmp_path)[name] != read_weights(finished_run[0])[name]).any()


@pytest.mark.parametrize("position", [("pretrain", 2), ("ppo", 960)])
def test_an_interrupted_run_resumes_exactly(finished_run, tmp_path, monkeypatch, position):
    def interrupt(stage, step, scalars):
        if (stage.name, step) == position:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(TrainingStage, "log_scalars", interrupt)
        with pytest.raises(KeyboardInterrupt):
            run(make_config(), tmp_path)
    with pytest.raises(AGLError, match="not finished training"):
        evaluate(tmp_path)
    assert run(make_config(), tmp_path, report=False) == finished_run[1]
    np.testing.assert_equal(read_weights(tmp_path), read_weights(finished_run[0]))


def test_the_stored_weights_are_the_best_on_validation(finished_run):
    rounds = store.read_json(finished_run[0] / "training.json")["curves"]["ppo"]
    (row,) = evaluate(finished_run[0], split="val", device="cpu")
    assert row["episodes"] == 2 * 260
    assert row["sr"] == pytest.approx(max(each["sr"] for each in rounds))


def test_a_stage_ends_with_the_weights_of_its_best_round():
    model = torch.nn.Linear(1, 1)
    for current in TrainingStage().rounds(4, model, torch.optim.Adam(model.parameters())):
        model.bias.data.fill_(current.index)
        current.metadata["score"] = [1, 5, 2, 3][current.index]
    assert model.bias.item() == 1


def test_training_validation_and_test_scenes_are_disjoint():
    train, val = split_scenes(make_config())
    test = toys.LabelledDataset().scenes("test", 5)
    assert [len(train), len(val)] == [4, 2]
    assert len(compute_scene_digests([*train, *val, *test])) == 9


def test_an_output_directory_rejects_a_different_job(finished_run):
    directory, rows = finished_run
    with pytest.raises(AGLError, match=r"different run \(its reward\.beta differs\)"):
        run(make_config(reward={"beta": 0.2}), directory)
    with pytest.raises(AGLError, match="different run"):
        evaluate("blind", directory, data="toys:LabelledDataset")
    assert run(make_config(), directory) == rows


def test_a_directory_with_other_files_is_rejected_and_unchanged(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(AGLError, match="already holds other files"):
        run(make_config(), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_a_locked_directory_is_rejected(tmp_path):
    with lock_output_directory(tmp_path, {}), pytest.raises(AGLError, match="another process"):
        run(make_config(), tmp_path)


class UnavailableEncoder(toys.ColourEncoder):
    @property
    def fingerprint(self):
        raise AGLError("cannot download")

    def space(self, kind):
        return "unavailable"


class ImportedDataset(toys.LabelledDataset):
    def scenes(self, split, grid):
        rows = np.eye(25, dtype=np.float32)
        fields = {"features": lambda layer: rows, "feature_space": "external"}
        return [replace(scene, **fields) for scene in super().scenes(split, grid)]


def test_an_unavailable_model_fails_before_anything_is_written(tmp_path):
    with pytest.raises(AGLError, match="cannot download"):
        run(make_config(encoder="test_run:UnavailableEncoder"), tmp_path)
    assert not list(tmp_path.iterdir())


def test_imported_features_require_no_model(tmp_path):
    config = make_config(encoder="test_run:UnavailableEncoder", data="test_run:ImportedDataset")
    assert run(config, tmp_path, report=False)[0]["episodes"] == 780


def test_seen_scenes_counts_copies_of_pooled_training_scenes(tmp_path):
    write_images(tmp_path / "a/train", ["1.png", "2.png", "3.png"], seed=1)
    write_images(tmp_path / "a/test", ["4.png"], seed=2)
    write_images(tmp_path / "b/train", ["1.png"], seed=3)
    write_images(tmp_path / "b/test", ["5.png"], seed=4)
    with Image.open(tmp_path / "b/train/1.png") as image:
        image.save(tmp_path / "b/test/re-encoded.tif")
    config = make_config(data=[tmp_path / "a", tmp_path / "b"], encoder="texture", views=2)
    rows = run(config, tmp_path / "out", report=False)
    assert [(row["data"], row["scenes"], row["seen_scenes"]) for row in rows] == [
        ("a", 1, 0),
        ("b", 2, 1),
        ("macro-average", 3, 1),
    ]
    assert rows[2]["sr"] == pytest.approx((rows[0]["sr"] + rows[1]["sr"]) / 2)


def test_seen_scenes_includes_the_training_scenes_of_a_reused_matcher(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = write_images(tmp_path / "first/train", ["1.png"], seed=1)
    write_images(tmp_path / "second/train", ["1.png"], seed=2)
    settings = {"agent": "blind", "encoder": "texture", "matcher_steps": 1}
    run(make_config(data="first", matcher="learned", **settings), "fitted", report=False)
    run(make_config(data="second", matcher="learned:fitted", **settings), "reusing", report=False)
    assert Config.load("reusing/config.toml").matcher == f"learned:{tmp_path / 'fitted'}"
    shutil.rmtree("fitted")
    assert evaluate("reusing", data=first)[0]["seen_scenes"] == 1


def test_model_paths_in_a_config_are_made_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net").mkdir()
    config = resolve_paths(make_config(goal_encoder="timm:net", eval={"goal_encoder": "timm:net"}))
    assert config.goal_encoder == config.eval.goal_encoder == f"timm:{tmp_path / 'net'}"


def test_runs_at_different_gaps_do_not_share_a_matcher(tmp_path):
    def fit_matcher(name, gap, shared):
        settings = {"agent": "blind", "matcher": "learned", "matcher_steps": 1, "cue": "drone"}
        config = make_config(data=data, encoder="texture", grid=3, gap=gap, **settings)
        run(config, tmp_path / name, shared, report=False)
        return store.read_arrays(tmp_path / name / "matcher.safetensors")[0]

    data, shared = write_images(tmp_path / "data", ["1.png"]), tmp_path / "shared"
    fit_matcher("abutting", 0.0, shared)
    np.testing.assert_equal(fit_matcher("gapped", 0.3, shared), fit_matcher("alone", 0.3, None))


def test_a_damaged_weight_file_is_named(finished_run, tmp_path):
    path = shutil.copytree(finished_run[0], tmp_path / "copy") / "agent.safetensors"
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    with pytest.raises(AGLError, match=r"agent\.safetensors is damaged"):
        load_agent(path.parent)


class OversizedAgent(Learner):
    def fit(self, training):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate\n20.00 GiB")


def test_running_out_of_memory_gives_one_line_with_the_settings_to_lower(tmp_path):
    expected = r"^CUDA ran out of memory in training; lower ppo\.envs \(now 32\) or [^\n]*$"
    with pytest.raises(AGLError, match=expected):
        run(make_config(agent="test_run:OversizedAgent"), tmp_path)


def test_a_trial_larger_than_the_device_is_rejected_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setattr(OversizedAgent, "estimate_trial_bytes", lambda *_: 2**50)
    with pytest.raises(AGLError, match=r"needs about 1,048,576\.0 GiB.* lower ppo\.envs"):
        run(make_config(agent="test_run:OversizedAgent"), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_package_exports_that_need_no_model_do_not_import_torch():
    code = "from agl_experiments import Config, SweepResult, read_results; import sys"
    code += "; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("agent", ["dyncur", "ppo", "dit", "airloc"])
@pytest.mark.parametrize(("train_device", "test_device"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_weights_move_between_cpu_and_cuda(tmp_path, agent, train_device, test_device):
    ppo = {"steps": 100_000, "envs": 256, "rounds": 2}
    config = make_config(agent=agent, device=train_device, ppo=ppo, pretrain={"steps": 150})
    (row,) = run(config, tmp_path, report=False)
    assert row["sr"] > 0.3
    assert evaluate(tmp_path, device=test_device)[0]["sr"] == pytest.approx(row["sr"], abs=0.05)

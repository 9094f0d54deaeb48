"""How `agl unigeo train` stores and reuses its stages, in a few steps on tiny models."""

import shutil

import numpy as np
import pytest
import torch

import tiny
from agl_encoders.unigeo.model import STAGE_COMPONENTS, UniGeo
from agl_encoders.unigeo.modules.backbone import MultimodalBackbone
from agl_encoders.unigeo.settings import UniGeoSettings
from agl_encoders.unigeo.training import adaptation
from agl_encoders.unigeo.training.stages import train_stage
from agl_env import store
from agl_env.errors import AGLError
from agl_env.training.devices import CPU
from agl_env.training.stage import TrainingStage
from agl_experiments.cli.main import main
from agl_experiments.config import PRESET_DIRECTORY, format_toml, read_toml
from agl_experiments.retrieval import unigeo

TWO_PROCESS_SCRIPT = """
import sys
from agl_encoders.unigeo.training import adaptation
from agl_experiments.cli.main import main

adaptation.ADAPTER_SCHEDULE = adaptation.SupervisedSettings(steps=2)
sys.exit(main())
"""


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(adaptation, "ADAPTER_SCHEDULE", tiny.TWO_STEPS)
        yield tiny.build_unigeo_settings(tmp_path_factory.mktemp("pretrained"))


@pytest.fixture(scope="module")
def trained(settings, tmp_path_factory):
    return unigeo.train(settings, tmp_path_factory.mktemp("unigeo"), "cpu")


def find_changed_weights(first, second):
    weights = second.state_dict()
    return {name for name, value in first.state_dict().items() if not value.equal(weights[name])}


def find_changed_components(*directories):
    models = [UniGeo.load(directory, "cpu") for directory in directories]
    names = [name for components in STAGE_COMPONENTS.values() for name in components]
    return [name for name in names if find_changed_weights(*(getattr(m, name) for m in models))]


def test_each_stage_changes_only_its_own_components(settings, tmp_path, monkeypatch):
    models, save_stage = {}, UniGeo.save_stage
    monkeypatch.setattr(
        UniGeo, "save_stage", lambda model, n: save_stage(models.setdefault(n, model), n)
    )
    for number in STAGE_COMPONENTS:
        train_stage(settings, number, TrainingStage(checkpoint_directory=tmp_path))
    stored = UniGeo.load(tmp_path, "cpu")
    pretrained = MultimodalBackbone(settings.backbone, 32, CPU).model
    tuned = find_changed_weights(pretrained, models[1].backbone.model)
    assert len(tuned) == 9 and all("text_model.layers.1." in name for name in tuned)
    for number in (2, 3):
        assert not find_changed_weights(pretrained, models[number].backbone.model)
        assert not find_changed_weights(stored.vae.model, models[number].vae.model)
    assert not find_changed_weights(stored.heads, models[3].heads)
    assert not find_changed_weights(stored.view_generator, models[3].view_generator)
    checkpoint = store.read_arrays(tmp_path / "teacher.checkpoint.safetensors")[0]
    assert np.array_equal(checkpoint["best/heads.weight"], stored.pose_estimator.heads.weight)


def test_the_verifier_starts_from_the_matching_head(trained):
    model = UniGeo.load(trained, "cpu")
    assert (
        0
        < torch.dist(model.verifier.direct.weight, model.heads.matching.direct.weight, torch.inf)
        < 1e-2
    )


def test_stored_file_and_stage_names_are_those_of_format_1(trained):
    stages = {"align", "describe", "teacher", "pose-warm-up", "generate", "verify", "adapter"}
    assert set(store.read_json(trained / "training.json")["curves"]) == stages
    stems = {path.stem for path in trained.glob("*.safetensors") if "checkpoint" not in path.name}
    assert stems == {"heads", "tail", "teacher", "painter", "verifier", "adapter"}


def test_training_in_two_commands_gives_the_same_model(settings, trained, tmp_path):
    unigeo.train(settings, tmp_path, "cpu", stage=1)
    with pytest.raises(AGLError, match="stage 2 is not trained"):
        UniGeo.load(tmp_path).generate(tiny.make_noise_images(1), [None])
    config = str(trained / "config.toml")
    assert main(["unigeo", "train", config, "--device", "cpu", "--out", str(tmp_path)]) == 0
    assert find_changed_components(trained, tmp_path) == []


def test_start_reuses_earlier_stages_with_equal_settings(trained, tmp_path):
    command = ["unigeo", "train", str(trained / "config.toml"), "--start", str(trained)]
    command += ["--device", "cpu", "--verify.generated", "0"]
    assert main([*command, "--out", str(tmp_path / "ablation")]) == 0
    assert find_changed_components(trained, tmp_path / "ablation") == ["verifier"]
    assert main([*command, "--seed", "1", "--out", str(tmp_path / "other-seed")]) == 2


def test_two_processes_train_all_stages(settings, tmp_path):
    (tmp_path / "config.toml").write_text(format_toml(settings))
    (tmp_path / "script.py").write_text(TWO_PROCESS_SCRIPT)
    command = ["script.py", "unigeo", "train", "config.toml", "--out", "out", "--device", "cpu"]
    tiny.launch_processes(2, command, tmp_path)
    assert len(store.read_json(tmp_path / "out/training.json")["curves"]) == 7
    assert UniGeo.load(tmp_path / "out").has_stage(3)


def test_a_model_whose_backbone_changed_is_rejected(settings, tmp_path):
    backbone = shutil.copytree(settings.backbone, tmp_path / "backbone")
    settings = settings.model_copy(update={"backbone": str(backbone)})
    directory = unigeo.train(settings, tmp_path / "model", stage=1)
    tiny.write_language_model(backbone, "internvl")
    with pytest.raises(AGLError, match="trained on other weights"):
        UniGeo.load(directory)


def test_the_paper_preset_tunes_eight_layers_of_internvl():
    preset = UniGeoSettings(**read_toml("paper", PRESET_DIRECTORY / "unigeo"))
    assert "InternVL3-2B" in preset.backbone and preset.describe.layers == 8

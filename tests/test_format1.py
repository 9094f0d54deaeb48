"""Files stored in format 1 open, complete, in every later version.

The files in format1/ were trained on the synthetic dataset by the first release. Never regenerate
them: if one no longer opens, write a migration.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

from agl_encoders.piis.encoder import Piis
from agl_encoders.texture import Texture
from agl_encoders.unigeo.model import STAGE_COMPONENTS, UniGeo
from agl_env import store
from agl_env.data.datasets.catalog import open_dataset
from agl_env.data.oblique import Pose
from agl_env.data.scene import ArrayImage, Scene, extract_patches
from agl_env.data.synthetic import Synthetic
from agl_env.features import cache
from agl_experiments.artifacts.results import read_results
from agl_experiments.config import Config
from agl_experiments.evaluate import evaluate
from agl_experiments.report import write_report
from agl_experiments.run import run
from agl_experiments.sweep import sweep

IMAGE = (np.arange(24 * 24 * 3) * 37 % 256).astype(np.uint8).reshape(24, 24, 3)


@pytest.fixture(autouse=True)
def enter_fixture_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format1"), tmp_path / "copy"))


@pytest.mark.parametrize("name", ["dyncur", "belief", "ppo", "dit", "airloc", "offset-head"])
def test_a_stored_run_reproduces_its_scores(name):
    (stored,), (current,) = read_results(name), evaluate(name, split="val", device="cpu")
    assert current["episodes"] == stored["episodes"]
    assert current["sr"] == pytest.approx(stored["sr"], abs=0.02)
    assert current["sg"] == pytest.approx(stored["sg"], abs=0.05)


@pytest.mark.parametrize("disaster", [False, True])
def test_stored_training_digests_identify_the_training_scenes(disaster):
    """The run trained on scenes 0, 66 and 133 of each synthetic dataset."""
    assert [row["seen_scenes"] for row in read_results("seen")] == [3, 3, 6]
    data = f"{__name__}:{'FirstDisasterScenes' if disaster else 'FirstScenes'}"
    (row,) = evaluate("seen", data=data, split="train", device="cpu")
    assert (row["scenes"], row["seen_scenes"]) == (2, 1)


class FirstScenes(Synthetic):
    def __init__(self):
        super().__init__(train=2)


class FirstDisasterScenes(Synthetic):
    def __init__(self):
        super().__init__(train=2, disaster=True)


def test_a_run_interrupted_during_ppo_resumes_from_its_checkpoints():
    pretrain, ppo = (
        store.read_metadata(Path(f"interrupted/{stage}.checkpoint.safetensors"))["rounds"]
        for stage in ("pretrain", "ppo")
    )
    (row,) = run(Config.load("interrupted/config.toml"), "interrupted", report=False)
    curves = store.read_json(Path("interrupted/training.json"))["curves"]
    assert (curves["pretrain"], curves["ppo"][:2]) == (pretrain, ppo)
    assert [each["step"] for each in curves["ppo"]] == [2000, 4000, 6000, 8000]
    assert row["sr"] == pytest.approx(max(each["sr"] for each in curves["ppo"]), abs=0.02)


def test_a_stored_sweep_is_extended_without_retraining_its_trial():
    trial = Path("sweep/trials/reward.beta=0.1-seed0")
    weights, (stored,) = (trial / "agent.safetensors").read_bytes(), read_results("sweep")
    base = Config.load(trial / "config.toml").model_dump(exclude={"reward"})
    result = sweep({"base": base, "grid": {"reward.beta": [0.1]}}, "sweep", seeds=2, workers=1)
    assert [row["trial"] for row in result.rows] == [stored["trial"], stored["trial"][:-1] + "1"]
    assert result.rows[0]["sr"] == pytest.approx(stored["sr"], abs=0.02)
    assert (trial / "agent.safetensors").read_bytes() == weights
    for row in result.rows:
        assert (
            store.read_json(Path("sweep", row["trial"], "job.json"))["preprocessing_version"] == 1
        )


def test_an_interrupted_trial_finds_the_pretraining_that_it_shared():
    """The directory name is the key that the release computed for this config."""
    shared = Path("shared/3bc5fa4d0bcd0eb5ccc8e5f3c3d1599b")
    shared.mkdir(parents=True)
    checkpoint = Path("interrupted/pretrain.checkpoint.safetensors")
    checkpoint.rename(shared / checkpoint.name)
    run(Config.load("interrupted/config.toml"), "interrupted", shared.parent, report=False)
    assert list(shared.parent.iterdir()) == [shared]


def test_a_stored_run_is_found_in_its_default_directory():
    Path("runs").mkdir()
    directory = Path("dit").rename("runs/dit-0a1b2c")
    weights = (directory / "agent.safetensors").read_bytes()
    run(Config.load(directory / "config.toml"), report=False)
    assert list(Path("runs").iterdir()) == [directory]
    assert (directory / "agent.safetensors").read_bytes() == weights


def test_stored_results_and_images_make_a_report():
    page = write_report(["dyncur", "belief"], "report").read_text()
    assert f"{read_results('belief')[0]['sr']:.3f}"[1:] in page and "data:image" in page


def test_a_stored_cache_entry_is_served(monkeypatch):
    monkeypatch.setenv("AGL_CACHE", "cache")
    failing = cache.FeatureFunction("texture-1", lambda *_: pytest.fail("it was encoded again"))
    scenes = [Scene("any", (3, 3), ArrayImage(IMAGE))]
    ((features,),) = cache.embed_scenes(scenes, "search", [failing])
    expected = Texture().encode(extract_patches(IMAGE, (3, 3)), "aerial")
    assert features == pytest.approx(expected, abs=1e-3)


def test_imported_features_keep_their_values():
    (scene,) = open_dataset(Path("features")).scenes("test", 3)
    assert scene.features("search").ravel().tolist() == list(range(36))


def test_a_piis_model_reproduces_its_embedding():
    vector = Piis("piis").encode([IMAGE], "aerial")[0, :3]
    assert vector == pytest.approx([-0.521, 0.129, -0.356], abs=0.03)


def test_a_unigeo_model_reproduces_its_outputs():
    model = UniGeo.load("unigeo", "cpu", trust_code=True)
    assert all(
        getattr(model, name).state_dict() for names in STAGE_COMPONENTS.values() for name in names
    )
    assert model.ground([IMAGE], ["A lake."])[0] == pytest.approx(
        (0.465, 0.494, 0.480, 0.502), abs=5e-3
    )
    assert model.generate([IMAGE], [Pose.looking(30, 40, 2)]).mean() == pytest.approx(144.6, abs=1)

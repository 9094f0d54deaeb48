"""Stale results, stored models of format 1, untrusted plugins and oversized settings."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tiny
from agl_encoders.piis.encoder import Piis
from agl_encoders.piis.settings import PiisSettings
from agl_encoders.unigeo.encoder import UniGeoEncoder
from agl_encoders.unigeo.model import UniGeo
from agl_env import store
from agl_env.errors import AGLError
from agl_experiments.artifacts.results import read_results
from agl_experiments.cli.main import main
from agl_experiments.retrieval import limits, piis, unigeo
from layouts import make_terrain_image, write_image

FORMAT_1 = Path(__file__).parents[2] / "format1"
RETRIEVAL_FLAGS = {"split": "val", "tasks": "retrieval", "grid": 2, "queries": 4, "samples": 2}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def data(tmp_path):
    for seed, split in enumerate(["train"] * 3 + ["val", "test"]):
        write_image(tmp_path / f"data/{split}/{seed}.png", make_terrain_image(seed))
    return tmp_path / "data"


@pytest.fixture
def piis_settings(data, tmp_path):
    backbone = tiny.write_timm_model(tmp_path / "timm")
    return PiisSettings(data=str(data), backbone=backbone, grid=2, size=32, steps=2, batch=4)


@pytest.fixture(scope="module")
def unigeo_settings(tmp_path_factory):
    return tiny.build_unigeo_settings(tmp_path_factory.mktemp("pretrained"))


def edit_metadata(path, edit):
    arrays, metadata = store.read_arrays(path)
    edit(metadata)
    store.write_arrays(path, arrays, **metadata)


def remove_newer_job_keys(directory):
    """Make job.json as format 1 first wrote it."""
    job = store.read_json(directory / "job.json")
    for key in ("inputs", "image_bands", "preprocessing_version"):
        job.pop(key, None)
    store.write_json(directory / "job.json", job)


def test_replaced_test_images_get_a_new_default_directory(piis_settings, data):
    directory = piis.train(piis_settings, "model")
    first, repeated = piis.evaluate(directory), piis.evaluate(directory)
    assert first == repeated and len(list(Path("runs").iterdir())) == 1
    write_image(data / "test/5.png", make_terrain_image(5))
    assert piis.evaluate(directory)[0]["gallery"] == 8 and len(list(Path("runs").iterdir())) == 2


@pytest.mark.parametrize("has_digests", [True, False])
def test_different_results_are_never_overwritten(piis_settings, data, has_digests):
    directory = piis.train(piis_settings, "model")
    rows, sheet = piis.evaluate(directory, out="eval"), Path("eval/matches.png").read_bytes()
    if not has_digests:
        remove_newer_job_keys(Path("eval"))
    assert piis.evaluate(directory, out="eval") == rows
    write_image(data / "test/5.png", make_terrain_image(5))
    with pytest.raises(AGLError, match=r"inputs\.data" if has_digests else "different results"):
        piis.evaluate(directory, out="eval")
    assert read_results("eval") == rows and Path("eval/matches.png").read_bytes() == sheet


def test_piis_does_not_resume_on_other_val_images(piis_settings, data):
    piis.train(piis_settings, "model")
    write_image(data / "val/3.png", make_terrain_image(9))
    with pytest.raises(AGLError, match=r"inputs\.val_data differs"):
        piis.train(piis_settings, "model")


@pytest.mark.parametrize("has_digests", [True, False])
def test_piis_resumes_on_moved_data(piis_settings, data, has_digests):
    path = piis.train(piis_settings, "model") / "piis.safetensors"
    expected = store.read_arrays(path)[0]
    path.unlink()
    if not has_digests:
        remove_newer_job_keys(path.parent)
    piis.train(piis_settings.model_copy(update={"data": str(data.rename("moved"))}), "model")
    assert all(np.array_equal(expected[k], v) for k, v in store.read_arrays(path)[0].items())
    assert piis.evaluate("model")[0]["data"] == "moved (simulated views)"


def test_unigeo_resumes_on_moved_data_but_not_on_changed_data(unigeo_settings, data):
    unigeo.train(unigeo_settings.model_copy(update={"data": str(data)}), "model", stage=1)
    moved = unigeo_settings.model_copy(update={"data": str(data.rename("moved"))})
    assert UniGeo.load(unigeo.train(moved, "model", stage=2)).has_stage(2)
    write_image(Path("moved/train/0.png"), make_terrain_image(9))
    with pytest.raises(AGLError, match=r"inputs\.train_data differs"):
        unigeo.train(moved, "model", stage=2)
    with pytest.raises(AGLError, match=r"another inputs\.train_data"):
        unigeo.train(moved, "other", stage=2, start="model")


def test_a_reencoded_training_image_is_not_held_out(piis_settings, data):
    directory = piis.train(piis_settings, "model")
    assert piis.evaluate(directory)[0]["held_out"]
    Image.open(data / "train/0.png").save(data / "test/copy.jpg", quality=90)
    assert not piis.evaluate(directory)[0]["held_out"]


def test_data_without_a_test_split_is_evaluated_on_val(piis_settings, unigeo_settings, data):
    shutil.rmtree(data / "test")
    piis.train(piis_settings, "piis")
    unigeo.train(unigeo_settings.model_copy(update={"data": str(data)}), "unigeo", stage=1)
    rows = piis.evaluate("piis") + unigeo.evaluate("unigeo", tasks="retrieval", refine=False)
    assert {(row["split"], row["held_out"]) for row in rows} == {("val", True)}


def test_image_bands_select_the_channels_of_the_gallery(piis_settings):
    _, (scene,) = piis_settings.model_copy(update={"image_bands": (3, 2, 1)}).load_scenes("test")
    assert np.array_equal(scene.search.read(), make_terrain_image(4)[..., ::-1])


@pytest.fixture
def stored_unigeo():
    return Path(shutil.copytree(FORMAT_1 / "unigeo", "unigeo"))


def test_a_format_1_model_keeps_its_scores(stored_unigeo):
    """The expected values come from the release that stored the model."""
    rows = unigeo.search(stored_unigeo, "A lake.", split="val", device="cpu", top=3)
    assert [row["score"] for row in rows] == pytest.approx([0.01857, 0.01589, 0.01567], rel=0.1)
    assert rows[0]["place"] == "val-0014:1" and rows[0]["verifier_weight"] == 1
    assert not UniGeo.load(stored_unigeo).backbone.uses_lanczos


def test_a_format_1_model_can_be_calibrated(stored_unigeo):
    flags = {"split": "val", "grid": 2, "refine": False}
    calibrated = unigeo.search(stored_unigeo, "A lake.", calibrate=True, **flags)
    retrieved = unigeo.search(stored_unigeo, "A lake.", verify=False, **flags)
    assert calibrated == retrieved and calibrated[0]["verifier_weight"] == 0  # 2 training steps


def test_later_stages_keep_the_preprocessing_of_a_format_1_directory(unigeo_settings, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(unigeo, "PREPROCESSING_VERSION", 1)
        directory = unigeo.train(unigeo_settings, "model", stage=1)
    remove_newer_job_keys(directory)
    unigeo.train(unigeo_settings, "copy", stage=2, start=directory)
    unigeo.train(unigeo_settings, directory, stage=2)
    for name in ("model", "copy"):
        assert store.read_metadata(Path(name, "painter.safetensors"))["preprocessing_version"] == 1


@pytest.fixture
def plugin_marker(tmp_path, monkeypatch):
    """The path of a file that importing the module `shared_plugin` creates."""
    (tmp_path / "shared_plugin.py").write_text(
        "from agl_env.data.synthetic import Synthetic as Data\n"
        "from tiny import Aligned as Encoder\n"
        "open('imported', 'w').close()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("agl_env.plugins._resolved_specs", set())
    yield tmp_path / "imported"
    sys.modules.pop("shared_plugin", None)


def test_a_stored_piis_dataset_plugin_needs_trust(plugin_marker, capsys):
    path = Path(shutil.copytree(FORMAT_1 / "piis", "piis"), "piis.safetensors")
    edit_metadata(path, lambda m: m["settings"].update(data="shared_plugin:Data", grid=2))
    command = ["piis", "eval", "piis", "--split", "val", "--no-frozen"]
    assert main(command) == 2 and "'shared_plugin:Data'" in capsys.readouterr().err
    assert main([*command, "--data", "synthetic"]) == 0 and not plugin_marker.exists()
    assert main([*command, "--trust-code"]) == 0 and plugin_marker.exists()


@pytest.mark.parametrize("command", ["piis", "unigeo"])
def test_training_from_a_stored_config_needs_trust(command, plugin_marker, capsys):
    store.write_json(Path("shared/job.json"), {})
    Path("shared/config.toml").write_text('data = "shared_plugin:Data"')
    assert main([command, "train", "shared/config.toml"]) == 2
    assert "--trust-code" in capsys.readouterr().err and not plugin_marker.exists()


def test_stored_unigeo_plugins_are_listed_and_not_imported(stored_unigeo, plugin_marker):
    specs = {"retriever": "shared_plugin:Encoder", "data": "shared_plugin:Data"}
    edit_metadata(stored_unigeo / "adapter.safetensors", lambda m: m["settings"].update(specs))
    with pytest.raises(AGLError, match=r"'shared_plugin:Data', 'shared_plugin:Encoder'; .*trust"):
        unigeo.search(stored_unigeo, "A lake.")
    with pytest.raises(AGLError, match="shared_plugin:Data"):
        UniGeo.load(stored_unigeo)
    edit_metadata(
        stored_unigeo / "adapter.safetensors", lambda m: m["settings"].update(data="synthetic")
    )
    with pytest.raises(AGLError, match="shared_plugin:Encoder"):
        assert UniGeo.load(stored_unigeo).retriever
    assert UniGeoEncoder(stored_unigeo).encode(["A lake."], "text").shape == (1, 8)
    assert not plugin_marker.exists()
    rows = unigeo.evaluate(
        stored_unigeo, retriever=specs["retriever"], refine=False, **RETRIEVAL_FLAGS
    )
    assert rows[0]["retriever"] == specs["retriever"] and plugin_marker.exists()


def test_a_backbone_with_custom_code_is_not_imported(stored_unigeo, monkeypatch):
    backbone = stored_unigeo / "backbone"
    (backbone / "custom.py").write_text("open('imported', 'w').close()")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (backbone / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr("builtins.input", lambda prompt: "y")
    with pytest.raises(AGLError, match="cannot load"):
        UniGeo.load(stored_unigeo)
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"architecture": "local-dir:other"}, "not a timm architecture"),
        ({"arguments": {"checkpoint_path": "other.pth"}}, "sets timm's checkpoint_path"),
    ],
)
def test_a_piis_recipe_cannot_load_other_files(recipe, message):
    path = Path(shutil.copytree(FORMAT_1 / "piis", "piis"), "piis.safetensors")
    edit_metadata(path, lambda metadata: metadata["recipe"].update(recipe))
    with pytest.raises(AGLError, match=message):
        Piis("piis").encode(tiny.make_noise_images(1), "aerial")


@pytest.mark.parametrize(
    ("command", "key"),
    [
        *(("piis", key) for key in ("batch", "steps", "epochs", "rounds", "size", "grid")),
        *(("unigeo", f"align.{key}") for key in ("batch", "steps", "width")),
        *(
            ("unigeo", f"generate.{key}")
            for key in ("batch", "pairs", "width", "blocks", "warm_up")
        ),
        *(("unigeo", f"verify.{key}") for key in ("batch", "mined", "generated", "views")),
        ("unigeo", "describe.batch"),
        ("unigeo", "text_length"),
    ],
)
def test_an_oversized_setting_is_rejected_before_any_work(command, key, monkeypatch, capsys):
    monkeypatch.setattr(limits, "get_total_bytes", lambda device: 4 << 30)
    flags = [
        f"--{key.replace('_', '-')}",
        str(10**9),
        "--data",
        "synthetic",
        "--backbone",
        "missing",
    ]
    assert main([command, "train", *flags]) == 2
    (line,) = capsys.readouterr().err.strip().splitlines()
    assert key.split(".")[-1] in line and not Path("runs").exists()

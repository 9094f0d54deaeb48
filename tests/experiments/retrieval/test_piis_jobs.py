"""`agl piis`, on a tiny ResNet."""

import shutil

import numpy as np
import pytest
from PIL import Image

import tiny
from agl_encoders.piis import train
from agl_encoders.piis.encoder import Piis
from agl_encoders.piis.model import SiameseNetwork
from agl_encoders.piis.settings import PiisSettings
from agl_encoders.retrieval.datasets.sampling import open_cross_view_split
from agl_env import store
from agl_env.errors import AGLError
from agl_experiments.artifacts.results import read_results
from agl_experiments.cli.main import main
from agl_experiments.config import PRESET_DIRECTORY, Config, read_toml
from agl_experiments.evaluate import evaluate
from agl_experiments.retrieval import piis
from agl_experiments.run import run

TWO_PROCESS_SCRIPT = """
import pathlib, sys, torch
from agl_experiments.cli.main import main
from agl_experiments.retrieval import piis

def train_and_record(model, train, val, stage, train_piis=piis.train_piis):
    train_piis(model, train, val, stage)
    checksum = torch.cat([p.detach().flatten() for p in model.parameters()]).double().sum()
    path = pathlib.Path(f"rank{stage.process_group.rank}")
    path.write_text(f"{checksum} {stage.reseed(1).random()}")

piis.train_piis = train_and_record
sys.exit(main())
"""


def build_train_command(backbone, out):
    flags = "--data synthetic --grid 3 --train-scenes 12 --size 32 --steps 60 --lr 5e-3"
    return [
        "piis",
        "train",
        *flags.split(),
        "--device",
        "cpu",
        "--backbone",
        backbone,
        "--out",
        str(out),
    ]


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return tiny.write_timm_model(tmp_path_factory.mktemp("timm") / "resnet")


@pytest.fixture(scope="module")
def trained(backbone, tmp_path_factory):
    directory = tmp_path_factory.mktemp("piis") / "model"
    assert main(build_train_command(backbone, directory)) == 0
    return directory


def test_training_beats_the_frozen_backbone_in_both_directions(trained, tmp_path):
    assert main(["piis", "eval", str(trained), "--out", str(tmp_path)]) == 0
    rows = {(row["direction"], row["method"]): row for row in read_results(tmp_path)}
    for direction in ("drone-to-satellite", "satellite-to-drone"):
        tuned, frozen = rows[direction, "piis-n"], rows[direction, "frozen"]
        assert tuned["recall@10"] > max(frozen["recall@10"], 0.25)
        assert tuned["held_out"] and tuned["gallery"] == 360
    assert Image.open(tmp_path / "matches.png").width > Image.open(tmp_path / "bands.png").width


def test_evaluation_on_the_train_split_is_flagged(trained, tmp_path, capsys):
    assert main(["piis", "eval", str(trained), "--split", "train", "--out", str(tmp_path)]) == 0
    assert "NOT HELD OUT" in capsys.readouterr().out


def test_search_ranks_a_gallery_image_first(trained, tmp_path):
    sample = open_cross_view_split(Piis(trained).settings, "test").satellites[17]
    Image.fromarray(sample.image.read()).save(tmp_path / "query.png")
    best = piis.search(trained, tmp_path / "query.png", out=tmp_path / "search")[0]
    assert best["gallery"] == 9 * (200 + 20 + 40)  # train, val and test
    assert best["place"] == sample.place and best["score"] == pytest.approx(1, abs=1e-2)


def test_resumed_prefetched_training_equals_uninterrupted_training(
    trained, backbone, tmp_path, monkeypatch
):
    calls, validate_model = [], train.validate_model

    def interrupt_second_round(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return validate_model(*arguments)

    monkeypatch.setattr(train, "validate_model", interrupt_second_round)
    monkeypatch.setitem(train.PREFETCH_COUNTS, "cpu", train.PREFETCH_COUNTS["cuda"])
    assert [main(build_train_command(backbone, tmp_path)) for _ in range(3)] == [130, 0, 0]
    assert len(calls) == 3
    resumed, expected = (store.read_arrays(d / "piis.safetensors")[0] for d in (tmp_path, trained))
    assert all(np.array_equal(resumed[name], expected[name]) for name in expected)


def test_two_processes_sample_different_batches_and_share_weights(trained, backbone, tmp_path):
    (tmp_path / "script.py").write_text(TWO_PROCESS_SCRIPT)
    tiny.launch_processes(
        2, ["script.py", *build_train_command(backbone, tmp_path / "out")], tmp_path
    )
    first, second = ((tmp_path / f"rank{rank}").read_text().split() for rank in (0, 1))
    assert first[0] == second[0] and first[1] != second[1]
    distributed, single = (
        store.read_json(directory / "training.json")["curves"]["piis"]
        for directory in (tmp_path / "out", trained)
    )
    assert distributed[-1]["score"] > 0.8 * single[-1]["score"] and distributed != single


def test_the_offset_head_gives_lift_with_drone_cues(trained, tmp_path):
    directory = shutil.copytree(trained, tmp_path / "model")
    config = Config.load(
        agent="belief", cue="drone", encoder=f"piis:{directory}", matcher=f"piis:{directory}",
        grid=4, protocol="uniform", train_protocol="uniform", budget=6, train_scenes=40, views=1,
        view_gaps=(), matcher_steps=300, belief={"steps": 150, "batch": 128}, device="cpu",
    )  # fmt: skip
    (row,) = run(config, tmp_path / "run")
    (control,) = evaluate(tmp_path / "run", control="wrong-cue")
    assert row["lift"] > 0.02 and control["lift"] < 0.005

    modified = SiameseNetwork.load(directory)
    modified.log_scale.data += 1
    modified.save(directory, trained_on=())
    with pytest.raises(AGLError, match="piis-"):
        evaluate(tmp_path / "run")


@pytest.mark.parametrize("preset", ["paper-c", "paper-n"])
def test_a_paper_preset_names_a_pretrained_backbone(preset):
    import timm

    settings = PiisSettings(**read_toml(preset, PRESET_DIRECTORY / "piis"))
    assert settings.backbone in timm.list_pretrained() and settings.size == 384

"""Every trainer keeps its tensors on its device, and what it stores opens on the other one."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

import second_device
import tiny
from agl_encoders.piis.settings import PiisSettings
from agl_experiments.config import Config
from agl_experiments.evaluate import evaluate
from agl_experiments.retrieval import piis, unigeo
from agl_experiments.run import run

BRIEF = {
    "grid": 3,
    "train_scenes": 3,
    "views": 2,
    "matcher_steps": 2,
    "pretrain": {"steps": 2},
    "belief": {"steps": 2},
    "ppo": {"steps": 100, "envs": 16, "minibatch": 64},
}


@pytest.fixture(params=[second_device.NAME, pytest.param("cuda", marks=tiny.NO_GPU)])
def device(request, tmp_path, monkeypatch):
    monkeypatch.setenv("AGL_CACHE", str(tmp_path / "cache"))  # so that encoders run too
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: False)  # as on CUDA
    with nullcontext() if request.param == "cuda" else second_device.SecondDevice():
        yield request.param


def test_the_device_has_cudas_rules(device):
    there = torch.nn.Linear(2, 2).to(device)(torch.ones(2, device=device)).detach()
    for wrong in (np.asarray, torch.ones(2).add, lambda x: torch.ones(2)[x.long() * 0]):
        with pytest.raises((TypeError, RuntimeError)):
            wrong(there)
    assert there[torch.tensor([1])].cpu().numpy() == there.tolist()[1]


def plays_alike(out, device, **settings):
    (row,) = run(Config.load(**BRIEF | settings, device=device), out, report=False)
    (moved,) = evaluate(out, device="cpu")
    assert moved["sr"] == pytest.approx(row["sr"], abs=0.05)


@pytest.mark.parametrize(
    "settings",
    [
        {"agent": "dyncur"},
        {"agent": "dyncur-match", "matcher": "texture"},
        {"agent": "ppo"},
        {"agent": "dit"},
        {"agent": "airloc"},
        {"agent": "belief"},
        {"agent": "belief", "cue": "drone", "grid": 6, "budget": 5, "eval": {"episodes": 200}},
    ],
    ids=lambda settings: "-".join(map(str, list(settings.values())[:2])),
)
def test_agents(settings, device, tmp_path):
    plays_alike(tmp_path / "run", device, **settings)


class Weighted(torch.nn.Module):
    """An agent that needs no training, but has weights: it takes its first legal move."""

    def __init__(self):
        super().__init__()
        self.register_buffer("liking", torch.tensor([4.0, 3.0, 2.0, 1.0]))

    def reset(self, observations, game):
        pass

    def act(self, observations):
        return (observations["action_mask"] * self.liking).argmax(1)


def test_an_agent_with_weights_of_its_own_is_moved(device):
    there, here = (
        evaluate("test_devices:Weighted", data="toys:LabelledDataset", device=each)
        for each in (device, "cpu")
    )
    assert there == here


@pytest.mark.parametrize("variant", "cn")
def test_piis(variant, device, tmp_path):
    backbone = tiny.write_timm_model(tmp_path / "timm")
    settings = PiisSettings(variant=variant, backbone=backbone, grid=2, size=32, steps=2, batch=4)
    out = piis.train(settings, tmp_path / "piis", device)
    there, here = (
        piis.evaluate(out, device=each, split="val", out=tmp_path / str(number))[0]["ap"]
        for number, each in enumerate((device, "cpu"))
    )
    assert there == pytest.approx(here, abs=0.05)
    if variant == "n":
        plays_alike(tmp_path / "run", device, agent="belief", cue="drone", matcher=f"piis:{out}")


def test_unigeo(device, tmp_path, monkeypatch):
    monkeypatch.setattr("agl_encoders.unigeo.training.adaptation.ADAPTER_SCHEDULE", tiny.TWO_STEPS)
    out = unigeo.train(tiny.build_unigeo_settings(tmp_path), tmp_path / "unigeo", device)
    asked = {
        "split": "val",
        "queries": 4,
        "samples": 2,
        "inception": tiny.write_timm_model(tmp_path / "timm"),
    }
    there = unigeo.evaluate(out, device=device, out=tmp_path / "there", **asked)
    here = unigeo.evaluate(
        out, device="cpu", out=tmp_path / "here", **asked | {"tasks": "understanding"}
    )
    first, second = (next(row["iou"] for row in rows if "iou" in row) for rows in (there, here))
    assert first == pytest.approx(second, abs=0.02)
    parts = {"encoder": f"unigeo:{out}", "matcher": f"unigeo:{out}"}
    plays_alike(tmp_path / "run", device, agent="belief", cue="text", **parts)

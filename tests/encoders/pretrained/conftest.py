"""Tiny checkpoints of the real model classes, and a fake Hub. No test uses the network."""

import json
import shutil

import huggingface_hub
import open_clip
import pytest
import timm
import torch
import transformers
from safetensors.torch import save_file

from tiny_checkpoints import CLIP_CONFIG, MEAN, STD, set_bf16_support


@pytest.fixture(scope="session")
def models():
    """A model of each family, with random weights."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "projection_dim": 16}
    config = transformers.CLIPVisionConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
    return {
        "open_clip": open_clip.CLIP(**CLIP_CONFIG).eval(),
        "timm": timm.create_model("test_resnet").eval(),
        "sat2cap": transformers.CLIPVisionModelWithProjection(config).eval(),
    }


@pytest.fixture(scope="session")
def original_root(models, tmp_path_factory):
    """A directory with the checkpoint of each of `models`, which tests must not modify."""
    root = tmp_path_factory.mktemp("models")
    models["sat2cap"].save_pretrained(root / "sat2cap")
    input_format = {"mean": MEAN, "std": STD, "interpolation": "bicubic"}
    timm_format = input_format | {"input_size": (3, 32, 32), "num_classes": 1000}
    clip_config = {"model_cfg": CLIP_CONFIG, "preprocess_cfg": input_format}
    configs = {
        "open_clip/open_clip_config.json": clip_config,
        "timm/config.json": {"architecture": "test_resnet", "pretrained_cfg": timm_format},
    }
    for name, config in configs.items():
        (root / name).parent.mkdir()
        (root / name).write_text(json.dumps(config))
    save_file(models["open_clip"].state_dict(), root / "open_clip/open_clip_model.safetensors")
    save_file(models["timm"].state_dict(), root / "timm/model.safetensors")
    return root


@pytest.fixture
def root(original_root, tmp_path):
    return shutil.copytree(original_root, tmp_path / "my modèles")


class FakeHub(dict):
    """Maps (repository, file name) to a path, and counts requests."""

    request_count = 0


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    files, revision_id = FakeHub(), "a" * 40

    def download_file(repo, name, revision=None):
        files.request_count += 1
        if (repo, name) not in files:
            raise huggingface_hub.errors.EntryNotFoundError("404 Client Error.\n\nNot found")
        repo_directory = tmp_path / "hub" / f"models--{repo.replace('/', '--')}"
        snapshot = repo_directory / "snapshots" / revision_id
        for directory in (repo_directory / "refs", snapshot):
            directory.mkdir(parents=True, exist_ok=True)
        (repo_directory / "refs/main").write_text(revision_id)
        return str(shutil.copy(files[repo, name], snapshot / name))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return files


@pytest.fixture(autouse=True)
def float32_with_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AGL_CACHE", str(tmp_path / "cache"))
    set_bf16_support(monkeypatch, False)

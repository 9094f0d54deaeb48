"""Locating, digesting and validating the files of pretrained encoders."""

import json
import os
import sys

import huggingface_hub
import numpy as np
import open_clip
import pytest
import timm
import torch
from safetensors.torch import save_file

from agl_encoders.pretrained import checkpoints, clip
from agl_env import plugins
from tiny_checkpoints import (
    FAMILIES,
    PATCHES,
    build_encoder,
    build_local_encoder,
    get_error_message,
    get_weight_path,
    rewrite_weights,
)


@pytest.fixture(autouse=True)
def cache_every_digest(monkeypatch):
    monkeypatch.setattr(checkpoints, "MIN_CACHED_FILE_AGE", -1)


def get_load_error(family, root):
    return get_error_message(lambda: build_local_encoder(family, root).encode(PATCHES, "aerial"))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_fingerprint_depends_on_content_and_not_on_the_path(family, original_root, root):
    first = build_local_encoder(family, root).fingerprint
    assert first == build_local_encoder(family, original_root).fingerprint

    path = get_weight_path(family, root)
    status = path.stat()
    path.write_bytes(path.read_bytes()[:-4] + b"\0\0\0\x3f")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # same size and mtime
    second = build_local_encoder(family, root).fingerprint

    config = next((root / family).glob("*config.json"))
    config.write_text(config.read_text().replace("bicubic", "bilinear").replace("1e-05", "1e-06"))
    assert len({first, second, build_local_encoder(family, root).fingerprint}) == 3


def test_a_warm_start_neither_hashes_nor_loads_the_weights(root, monkeypatch):
    expected = build_local_encoder("timm", root).fingerprint
    hashed, compute_digest = [], checkpoints.compute_file_digest
    monkeypatch.setattr(
        checkpoints,
        "compute_file_digest",
        lambda path: hashed.append(path.name) or compute_digest(path),
    )
    monkeypatch.setattr(timm, "create_model", None)
    encoder = build_local_encoder("timm", root).to("cpu")
    assert encoder.fingerprint == expected and encoder.space("aerial") == encoder.space("ground")
    assert hashed == ["config.json"]


def test_an_unwritable_cache_gives_the_same_fingerprint(root, tmp_path, monkeypatch):
    expected = build_local_encoder("timm", root).fingerprint
    (tmp_path / "file").touch()
    monkeypatch.setenv("AGL_CACHE", str(tmp_path / "file"))
    assert build_local_encoder("timm", root).fingerprint == expected


def test_weights_replaced_after_the_fingerprint_are_rejected(root):
    encoder = build_local_encoder("timm", root)
    assert encoder.fingerprint
    path = get_weight_path("timm", root)
    rewrite_weights(path, lambda tensors: {key: value * 2 for key, value in tensors.items()})
    assert "changed during the run" in get_error_message(lambda: encoder.encode(PATCHES, "aerial"))


def test_loading_preserves_the_rng_state(root):
    state = torch.get_rng_state()
    build_local_encoder("open_clip", root).encode(PATCHES, "aerial")
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("family", FAMILIES)
def test_incomplete_truncated_and_missing_weight_files_are_rejected(family, root):
    path = get_weight_path(family, root)
    rewrite_weights(path, lambda tensors: dict(sorted(tensors.items())[:-1]))
    assert str(path) in get_load_error(family, root)
    path.write_bytes(path.read_bytes()[:500])
    assert str(path) in get_load_error(family, root)
    path.unlink()
    assert f"has no {path.name}" in get_load_error(family, root)


def test_a_missing_tensor_is_rejected_where_timm_is_not_strict(root):
    config_path = root / "timm/config.json"
    config_path.write_text(config_path.read_text().replace("test_resnet", "dla46_c"))
    tensors = timm.create_model("dla46_c").state_dict()
    del tensors["base_layer.0.weight"]
    save_file(tensors, get_weight_path("timm", root))
    assert "lacks base_layer.0.weight" in get_load_error("timm", root)


def test_timm_weights_that_are_published_without_a_head_load(hub, tmp_path):
    name = "convnextv2_atto.fcmae"
    tensors = timm.create_model(name).state_dict()
    save_file({k: v for k, v in tensors.items() if "head." not in k}, tmp_path / "fcmae")
    hub[f"timm/{name}", "model.safetensors"] = tmp_path / "fcmae"
    assert build_encoder(f"timm:{name}").encode(PATCHES[:1], "aerial").shape == (1, 320)


@pytest.mark.parametrize(
    ("model_config", "expected"),
    [
        ({"text_cfg": {"width": 16}}, False),
        ({"text_cfg": {"hf_tokenizer_name": "some/words"}}, True),
        ({"multimodal_cfg": {"hf_tokenizer_name": "some/words"}}, True),
        ({"text_cfg": {"tiktoken_bpe_path": "words.tiktoken"}}, True),
    ],
)
def test_a_tokenizer_that_needs_files_is_recognised(model_config, expected, tmp_path):
    (tmp_path / clip.CONFIG_NAME).write_text(json.dumps({"model_cfg": model_config}))
    assert clip._has_tokenizer_files(f"local-dir:{tmp_path}") == expected


def test_a_relative_weight_file_is_made_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "custom.bin").touch()
    absolute_spec = f"open_clip:RN50/{tmp_path}/custom.bin"
    assert plugins.make_spec_absolute("open_clip:RN50/custom.bin") == absolute_spec
    for spec in ("open_clip:RN50/openai", absolute_spec, "texture", None):
        assert plugins.make_spec_absolute(spec) == spec


def test_a_connection_error_is_not_treated_as_a_missing_file(root, hub, monkeypatch):
    """The next file would be the same model under another digest, and so in another space."""
    download_file = huggingface_hub.hf_hub_download

    def fail_on_first_file(repo, name, revision=None):
        if name == "model.safetensors":
            raise huggingface_hub.errors.LocalEntryNotFoundError("the connection was lost")
        return download_file(repo, name, revision)

    hub["some/net", "pytorch_model.bin"] = get_weight_path("timm", root)
    names = ["model.safetensors", "pytorch_model.bin"]
    with monkeypatch.context() as patch:
        patch.setattr(huggingface_hub, "hf_hub_download", fail_on_first_file)
        message = get_error_message(lambda: checkpoints.download_hub_file("some/net", names))
    assert "connection was lost" in message
    assert checkpoints.download_hub_file("some/net", names).name == "pytorch_model.bin"


def test_clip_is_open_clips_openai_model():
    tag_config = open_clip.get_pretrained_cfg("ViT-B-32-quickgelu", "openai")
    assert tag_config["hf_hub"] == f"{clip.CLIP_REPO}/"


@pytest.mark.parametrize(
    ("spec", "family", "repo"),
    [
        ("sat2cap", "sat2cap", "MVRL/Sat2Cap"),
        ("open_clip:hf-hub:some/clip", "open_clip", "some/clip"),
        ("timm:hf-hub:some/net", "timm", "some/net"),
    ],
)
def test_a_hub_model_is_downloaded_once(spec, family, repo, root, hub):
    message = get_error_message(lambda: build_encoder(spec).fingerprint)
    assert f"of {repo} from the Hugging Face Hub" in message
    hub.update({(repo, path.name): path for path in (root / family).iterdir()})
    local_encoder = build_local_encoder(family, root)
    vectors = build_encoder(spec).encode(PATCHES, "aerial")
    assert np.array_equal(vectors, local_encoder.encode(PATCHES, "aerial"))
    hub.request_count = 0
    assert build_encoder(spec).fingerprint == local_encoder.fingerprint
    assert hub.request_count == 0


@pytest.mark.parametrize(
    ("spec", "remedy"),
    [
        ("open_clip:ViT-B-32/laion2b_s34b_b97k", "did you mean 'laion2b_s34b_b79k'"),
        ("open_clip:ViT-B-32", "open_clip:DIR"),
        ("open_clip", "open_clip:DIR"),
        ("timm:resnet18.a1_in1", "timm:resnet18.a1_in1k"),
        ("timm", "timm:DIR"),
        ("sat2cap:nowhere", "directory nowhere does not exist"),
    ],
)
def test_an_invalid_spec_gets_a_remedy_without_a_request(spec, remedy, hub):
    assert remedy in get_error_message(lambda: build_encoder(spec).fingerprint)
    assert hub.request_count == 0


def test_sat2cap_names_its_missing_extra(root, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "[transformers]" in get_load_error("sat2cap", root)

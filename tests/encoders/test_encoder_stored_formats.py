"""Names and digests that stored files contain. The expected values are those of version 0.1."""

import hashlib
from dataclasses import asdict

import pytest
import torch

from agl_encoders.matchers.learned import LearnedMatcher
from agl_encoders.muon import Muon
from agl_encoders.pretrained import sat2cap
from agl_encoders.pretrained.timm_encoder import Timm
from agl_encoders.texture import Texture
from agl_encoders.versions import set_preprocessing_version
from agl_env.errors import AGLError
from agl_env.plugins import build_plugin
from tiny_checkpoints import set_bf16_support


@pytest.fixture
def model_directory(tmp_path, monkeypatch):
    set_bf16_support(monkeypatch, False)
    for name in ("config.json", "open_clip_config.json"):
        (tmp_path / name).write_text("{}")
    for name in ("model.safetensors", "open_clip_model.safetensors"):
        (tmp_path / name).write_bytes(b"weights")
    return tmp_path


def test_the_repr_and_fields_of_preprocessing_are_stable():
    assert repr(sat2cap.PREPROCESSING) == (
        "Preprocessing(size=(224, 224), mean=(0.367, 0.3827, 0.3338), "
        "std=(0.2209, 0.1975, 0.1988), interpolation='bicubic')"
    )
    assert list(asdict(sat2cap.PREPROCESSING)) == ["size", "mean", "std", "interpolation"]


@pytest.mark.parametrize(
    ("spec", "fingerprint", "space"),
    [
        ("sat2cap:{}", "sat2cap-0b1840090e3a495310b237d162f29de4-fp32", "clip-vit-b-32"),
        ("timm:{}", "timm-a67acf10073ec9f19a4934529b197e8a-fp32", "timm-9a129038d9a0"),
        (
            "open_clip:{}",
            "open_clip-a67acf10073ec9f19a4934529b197e8a-fp32",
            "open_clip-9a129038d9a0",
        ),
        (
            "open_clip:ViT-B-32/{}/model.safetensors",
            "open_clip-0f141c3a1ce6b2da4bc393f9c06816df-fp32",
            "open_clip-9a129038d9a0",
        ),
    ],
    ids=["sat2cap", "timm", "open_clip-directory", "open_clip-file"],
)
def test_pretrained_fingerprints_and_spaces_are_stable(spec, fingerprint, space, model_directory):
    encoder = build_plugin("encoder", spec.format(model_directory))
    assert encoder.space("aerial") == space
    set_preprocessing_version([encoder], 1)
    assert (encoder.fingerprint, encoder.space("aerial")) == (fingerprint, space)


def test_the_fingerprint_of_a_resized_timm_model_is_stable(model_directory):
    encoder = Timm(str(model_directory), 64)
    set_preprocessing_version([encoder], 1)
    assert encoder.fingerprint == "timm-a67acf10073ec9f19a4934529b197e8a-fp32-64px"


def test_texture_fingerprints_are_stable():
    assert Texture().fingerprint == "texture-1"
    assert build_plugin("matcher", "texture").fingerprint == "texture-matcher-1"


def test_the_learned_matchers_keys_shapes_and_fingerprint_are_stable():
    matcher = LearnedMatcher()
    layout = [(key, tuple(value.shape)) for key, value in matcher.state_dict().items()]
    assert hashlib.sha256(repr(layout).encode()).hexdigest()[:16] == "f6a7e302c757dc9a"
    for value in matcher.state_dict().values():
        value.zero_()
    assert matcher.fingerprint == "learned-1-c9d1df3c7045024a50f227f1167459c8"


def test_stored_towers_accept_the_encoders_that_they_were_fitted_with():
    matcher = LearnedMatcher()
    matcher.use(Texture(), Texture())
    matcher.cue.fill_(2)
    matcher.inputs.fill_(814067267027065743)
    assert (matcher.takes, matcher.fingerprint) == (["text"], "texture-1")


def test_muon_state_keys_are_stable():
    layer = torch.nn.Linear(2, 2)
    optimizer = Muon(layer.parameters(), 0.1)
    layer(torch.ones(2)).sum().backward()
    optimizer.step()
    keys = [list(state) for state in optimizer.state.values()]
    assert keys == [["momentum"], ["momentum", "square"]]


def test_an_unknown_preprocessing_version_is_rejected():
    with pytest.raises(AGLError, match=r"must be in \[1, 2\], got 3"):
        set_preprocessing_version([], 3)

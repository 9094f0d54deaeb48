"""New runs follow each model's own preprocessing, and stored runs keep theirs."""

import json

import numpy as np
import open_clip
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from agl_encoders.matchers.learned import LearnedMatcher
from agl_encoders.pretrained import clip, openai_weights
from agl_encoders.versions import set_preprocessing_version
from agl_env.data.scene import ArrayImage, Cue, Scene
from agl_env.training.stage import TrainingStage
from tiny_checkpoints import (
    CLIP_CONFIG,
    MEAN,
    PATCHES,
    STD,
    build_encoder,
    build_local_encoder,
    compute_relative_error,
    get_weight_path,
    preprocess_with_pil,
)

PHOTOS = [
    np.asarray(Image.fromarray(PATCHES[0] // 2 + 64).resize(size, Image.BILINEAR))
    for size in [(97, 41), (50, 83), (64, 64), (21, 14)]
]


def update_config(path, table, **values):
    config = json.loads(path.read_text())
    config[table].update(values)
    path.write_text(json.dumps(config))


def transform_photos(transform):
    return torch.stack([transform(Image.fromarray(photo)) for photo in PHOTOS])


def select_release_version(encoder):
    set_preprocessing_version([encoder], 1)
    return encoder


@pytest.fixture
def tiny_architecture(monkeypatch):
    """Registers the architecture "Tiny", and returns its table of tags."""
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "Tiny", CLIP_CONFIG)
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "Tiny", tags := {})
    return tags


@pytest.mark.parametrize("mode", ["shortest", "longest", "squash"])
def test_photos_are_framed_as_open_clip_frames_them(mode, models, root):
    update_config(root / "open_clip" / clip.CONFIG_NAME, "preprocess_cfg", resize_mode=mode)
    pixels = transform_photos(open_clip.image_transform(32, False, MEAN, STD, resize_mode=mode))
    vectors = build_local_encoder("open_clip", root).encode(PHOTOS, "ground")
    assert compute_relative_error(vectors, models["open_clip"].encode_image(pixels)) < 0.01


@pytest.mark.parametrize("mode", ["center", "border", "squash"])
@pytest.mark.parametrize("size", [(3, 32, 32), (3, 32, 48)], ids=["square", "wide"])
def test_photos_are_framed_as_timm_frames_them(mode, size, root):
    framing = {"input_size": size, "crop_mode": mode, "crop_pct": 0.85}
    update_config(root / "timm/config.json", "pretrained_cfg", **framing)
    transform = timm.data.create_transform(mean=MEAN, std=STD, interpolation="bicubic", **framing)
    encoder, inputs = build_local_encoder("timm", root), []
    encoder.network.module.conv1.register_forward_pre_hook(lambda _, x: inputs.append(x[0]))
    encoder.encode(PHOTOS, "ground")
    difference = (inputs[0] - transform_photos(transform)) * torch.tensor(STD)[:, None, None]
    assert (255 * difference).abs().max() < 2.01  # grey levels; PIL rounds differently


@pytest.mark.parametrize("source", ["tag", "file"])
def test_an_architecture_provides_its_input_format(source, tiny_architecture, models, root, hub):
    tiny_architecture["tag"] = {"hf_hub": "a/b/", "mean": MEAN, "std": STD, "resize_mode": "squash"}
    path = hub["a/b", "open_clip_model.safetensors"] = get_weight_path("open_clip", root)
    encoder = build_encoder(f"open_clip:Tiny/{path if source == 'file' else 'tag'}")
    expected = models["open_clip"].encode_image(preprocess_with_pil(PHOTOS, 32, MEAN, STD))
    assert compute_relative_error(encoder.encode(PHOTOS, "ground"), expected) < 0.01


def test_a_siglip_file_gets_siglips_normalisation_except_in_a_stored_run(root):
    encoder = build_encoder(f"open_clip:ViT-B-16-SigLIP/{get_weight_path('open_clip', root)}")
    expected = {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5), "resize_mode": "squash"}
    assert encoder.checkpoint.overrides == {"force_preprocess_cfg": expected}
    assert select_release_version(encoder).checkpoint.overrides == {}


@pytest.mark.parametrize("family", ["open_clip", "timm"])
def test_a_stored_run_keeps_stretching_its_photos(family, root):
    encoder = build_local_encoder(family, root)
    stretched, framed = (encoder.encode(PHOTOS, kind) for kind in ("drone", "ground"))
    assert compute_relative_error(framed, stretched) > 0.05
    assert np.array_equal(select_release_version(encoder).encode(PHOTOS, "ground"), stretched)


@pytest.mark.parametrize("family", ["open_clip", "timm"])
def test_only_the_cache_key_of_photos_depends_on_the_version(family, root):
    release_key = select_release_version(build_local_encoder(family, root)).fingerprint
    encoder = build_local_encoder(family, root)
    assert {encoder.fingerprint_of(kind) for kind in ("aerial", "drone", "text")} == {release_key}
    assert encoder.fingerprint == encoder.fingerprint_of("ground") != release_key


@pytest.mark.parametrize("version", [1, 2])
def test_reused_towers_keep_the_preprocessing_that_they_were_fitted_with(version, root):
    cues = {"ground": [Cue(cell, ArrayImage(photo)) for cell, photo in enumerate(PHOTOS)]}
    scenes = [Scene("scene", (2, 2), ArrayImage(PATCHES[0]), cues=cues)]
    original, current = (build_local_encoder("open_clip", root) for _ in range(2))
    set_preprocessing_version([original], version)
    matcher = LearnedMatcher(steps=1, views=1)
    matcher.use(original, original)
    matcher.fit(scenes, scenes, "ground", TrainingStage())
    matcher.use(current, current)
    assert np.array_equal(matcher.describe(PHOTOS, "ground"), original.encode(PHOTOS, "ground"))
    assert matcher.fingerprint_of("ground") == original.fingerprint
    assert current.preprocessing_version == 2


def add_openai_signature(tensors):
    tensors = {key: value.clone() for key, value in tensors.items()}
    for key, values in openai_weights.SIGNATURES["ViT-B-32"].items():
        tensors[key][0, :4] = torch.tensor(values).half()
    return tensors


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_openai_weights_are_recognised_in_a_training_checkpoint(dtype, models, tmp_path):
    tensors = add_openai_signature(models["open_clip"].state_dict())
    state = {f"module.{key}": value.to(dtype) for key, value in tensors.items()}
    torch.save({"epoch": 0, "state_dict": state}, tmp_path / "saved.pt")
    assert openai_weights.contains_openai_weights(tmp_path / "saved.pt")


def test_fine_tuned_weights_are_not_taken_for_openais(models, tmp_path):
    tensors = add_openai_signature(models["open_clip"].state_dict())
    tensors["visual.proj"] += 1e-6
    save_file(tensors, tmp_path / "tuned.safetensors")
    assert not openai_weights.contains_openai_weights(tmp_path / "tuned.safetensors")


@pytest.mark.parametrize("source", ["file", "directory"])
def test_openai_weights_get_quick_gelu_except_in_a_stored_run(source, tiny_architecture, root):
    path = get_weight_path("open_clip", root)
    tensors = add_openai_signature(load_file(path))
    save_file(tensors, path)
    spec = f"open_clip:Tiny/{path}" if source == "file" else f"open_clip:{path.parent}"
    encoder, fingerprints = build_encoder(spec), set()
    for version, quick_gelu in ((2, True), (1, False)):
        model = open_clip.CLIP(**CLIP_CONFIG, quick_gelu=quick_gelu).eval()
        model.load_state_dict(tensors)
        expected = model.encode_text(open_clip.tokenize(["a lake"]))
        set_preprocessing_version([encoder], version)
        assert compute_relative_error(encoder.encode(["a lake"], "text"), expected) < 1e-5
        fingerprints.add(encoder.fingerprint_of("text"))
    assert len(fingerprints) == 2


def test_every_tag_gets_the_activation_that_it_was_trained_with(root, monkeypatch):
    monkeypatch.setattr(clip, "_download_weights", lambda config: root / "timm/config.json")
    listed = open_clip.list_pretrained()
    for architecture, tag in listed:
        checkpoint = clip.OpenClip(f"{architecture}/{tag}").checkpoint
        is_forced = checkpoint.overrides.get("force_quick_gelu", False)
        assert is_forced == ((f"{architecture}-quickgelu", tag) in listed)

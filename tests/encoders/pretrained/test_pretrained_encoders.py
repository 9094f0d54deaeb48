"""Each family of pretrained encoders returns its model's own vectors."""

import json

import numpy as np
import open_clip
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from agl_encoders.pretrained import base, clip
from tiny_checkpoints import (
    CLIP_CONFIG,
    FAMILIES,
    MEAN,
    PATCHES,
    STD,
    build_encoder,
    build_local_encoder,
    compute_relative_error,
    get_error_message,
    get_weight_path,
    preprocess_with_pil,
    set_bf16_support,
)

OPENAI_NORMALIZATION = open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("images", [PATCHES, PATCHES[:, :8]], ids=["square", "wide"])
def test_vectors_are_the_models_own_on_the_whole_patch(family, images, models, original_root):
    model = models[family]
    if family == "sat2cap":
        normalization = (0.3670, 0.3827, 0.3338), (0.2209, 0.1975, 0.1988)
        expected = model(pixel_values=preprocess_with_pil(images, 224, *normalization)).image_embeds
    elif family == "timm":
        expected = model.forward_features(preprocess_with_pil(images, 32, MEAN, STD)).mean((2, 3))
    else:
        expected = model.encode_image(preprocess_with_pil(images, 32, MEAN, STD))
    vectors = build_local_encoder(family, original_root).encode(images, "aerial")
    assert vectors.dtype == np.float32
    assert compute_relative_error(vectors, expected) < 0.01


def test_text_matches_open_clip_and_is_truncated_to_77_tokens(models, original_root):
    texts = ["A river runs north", "forest " * 200, "forest " * 300]
    vectors = build_local_encoder("open_clip", original_root).encode(texts, "text")
    expected = models["open_clip"].encode_text(open_clip.tokenize(texts))
    assert compute_relative_error(vectors, expected) < 1e-4
    assert np.allclose(vectors[1], vectors[2], atol=1e-5)


def test_photos_of_different_sizes_are_encoded_in_bounded_batches(root, monkeypatch):
    encoder = build_local_encoder("open_clip", root)
    expected = encoder.encode(PATCHES, "aerial")
    sizes = []
    encoder.network.module.visual.register_forward_pre_hook(lambda _, x: sizes.append(len(x[0])))
    monkeypatch.setitem(base.BATCH_SIZES, "cpu", 2)
    vectors = encoder.encode([*PATCHES, PATCHES[0, ::-1, :7]], "ground")
    assert sizes == [2, 2, 2]
    assert np.allclose(vectors[:5], expected, atol=1e-4)


def test_an_empty_batch_has_the_models_width(root):
    assert build_local_encoder("open_clip", root).encode([], "text").shape == (0, 16)


@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_is_close_and_has_its_own_fingerprint(family, root, monkeypatch):
    encoder = build_local_encoder(family, root)
    expected, fingerprint = encoder.encode(PATCHES, "aerial"), encoder.fingerprint
    set_bf16_support(monkeypatch, True)
    vectors = encoder.encode(PATCHES, "aerial")
    assert vectors.dtype == np.float32 and 0 < compute_relative_error(vectors, expected) < 0.15
    assert encoder.fingerprint != fingerprint


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("family", FAMILIES)
def test_cuda_agrees_with_the_cpu(family, root):
    encoder = build_local_encoder(family, root)
    expected = encoder.encode(PATCHES, "aerial")
    assert compute_relative_error(encoder.to("cuda").encode(PATCHES, "aerial"), expected) < 0.05


def test_a_captioning_models_vectors_are_not_normalised(root):
    model_config = {
        "embed_dim": 16,
        "vision_cfg": CLIP_CONFIG["vision_cfg"] | {"output_tokens": True},
        "text_cfg": CLIP_CONFIG["text_cfg"] | {"output_tokens": True},
        "multimodal_cfg": CLIP_CONFIG["text_cfg"],
    }
    model = open_clip.CoCa(**model_config).eval()
    save_file(model.state_dict(), get_weight_path("open_clip", root))
    config = {
        "model_cfg": model_config | {"custom_text": True},
        "preprocess_cfg": {"interpolation": "random"},  # evaluated as bicubic
    }
    (root / "open_clip" / clip.CONFIG_NAME).write_text(json.dumps(config))
    encoder = build_local_encoder("open_clip", root)
    pixels = preprocess_with_pil(PATCHES, 32, *OPENAI_NORMALIZATION)
    image = model.encode_image(pixels, normalize=False)
    text = model.encode_text(open_clip.tokenize(["a lake"]), normalize=False)
    assert compute_relative_error(encoder.encode(PATCHES, "aerial"), image) < 0.01
    assert compute_relative_error(encoder.encode(["a lake"], "text"), text) < 1e-4


def test_each_model_has_one_space_for_all_kinds(root):
    encoders = {family: build_local_encoder(family, root) for family in FAMILIES}
    assert encoders["sat2cap"].space("aerial") == "clip-vit-b-32"
    assert build_encoder("clip").space("text") == "clip-vit-b-32"
    assert encoders["open_clip"].space("text") == encoders["open_clip"].space("aerial")
    assert len({encoder.space("aerial") for encoder in encoders.values()}) == 3


def test_an_unsupported_kind_is_rejected(root):
    encoder = build_local_encoder("sat2cap", root)
    assert "aerial, drone" in get_error_message(lambda: encoder.encode(["a"], "text"))


def test_timm_by_name_uses_its_registered_preprocessing(models, root, hub):
    config = timm.get_pretrained_cfg("test_resnet")
    hub[config.hf_hub_id, "model.safetensors"] = get_weight_path("timm", root)
    size = config.input_size[1]
    pixels = preprocess_with_pil(PATCHES, size, config.mean, config.std, Image.BILINEAR)
    expected = models["timm"].forward_features(pixels).mean((2, 3))
    encoder = build_encoder("timm:test_resnet")
    assert compute_relative_error(encoder.encode(PATCHES, "aerial"), expected) < 0.01
    assert encoder.space("aerial") == build_local_encoder("timm", root).space("aerial")


def test_open_clip_loads_by_tag_and_by_weight_file(models, root, hub, monkeypatch):
    tags = {"custom": {"hf_hub": "some/tiny/", "mean": MEAN, "std": STD}, "default": {}}
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "Tiny", CLIP_CONFIG)
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "Tiny", tags)
    path = hub["some/tiny", "open_clip_model.safetensors"] = get_weight_path("open_clip", root)
    for source, normalization in (("custom", (MEAN, STD)), (path, OPENAI_NORMALIZATION)):
        pixels = preprocess_with_pil(PATCHES, 32, *normalization)
        vectors = build_encoder(f"open_clip:Tiny/{source}").encode(PATCHES, "aerial")
        assert compute_relative_error(vectors, models["open_clip"].encode_image(pixels)) < 0.01

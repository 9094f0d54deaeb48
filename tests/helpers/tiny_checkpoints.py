"""Helpers for the tests of pretrained encoders, whose fixtures are tiny random checkpoints."""

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from agl_env import plugins
from agl_env.errors import AGLError

FAMILIES = ("open_clip", "timm", "sat2cap")
MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.3, 0.25)
CLIP_CONFIG = {
    "embed_dim": 16,
    "vision_cfg": {"image_size": 32, "patch_size": 8, "layers": 1, "width": 64},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 16, "heads": 1, "layers": 1},
}
PATCHES = np.random.default_rng(0).integers(256, size=(5, 20, 20, 3), dtype=np.uint8)


def set_bf16_support(monkeypatch, enabled):
    for module in ("agl_env.training.devices", "agl_encoders.pretrained.base"):
        monkeypatch.setattr(f"{module}.has_fast_bf16", lambda device: enabled)


def build_encoder(spec):
    return plugins.build_plugin("encoder", spec)


def build_local_encoder(family, root):
    return build_encoder(f"{family}:{root / family}")


def get_weight_path(family, root):
    return next((root / family).glob("*.safetensors"))


def rewrite_weights(path, transform):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(transform(tensors), path, {"format": "pt"})


def preprocess_with_pil(images, size, mean, std, resample=Image.BICUBIC):
    stretched = [Image.fromarray(image).resize((size, size), resample) for image in images]
    return torch.tensor((np.stack(stretched) / 255 - mean) / std).float().permute(0, 3, 1, 2)


def compute_relative_error(actual, expected):
    """The largest difference, divided by the RMS of `expected`."""
    expected = torch.as_tensor(expected).detach().numpy()
    return abs(actual - expected).max() / np.sqrt(np.mean(expected**2))


def get_error_message(function):
    with pytest.raises(AGLError) as raised:
        function()
    assert "\n" not in str(raised.value)
    return str(raised.value)

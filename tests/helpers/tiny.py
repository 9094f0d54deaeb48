"""Tiny checkpoints of the real model classes, with random weights."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from agl_encoders.texture import Texture
from agl_encoders.unigeo.settings import UniGeoSettings
from agl_env.settings import SupervisedSettings

TWO_STEPS = SupervisedSettings(steps=2)
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=NO_GPU)]
SPECIAL_TOKENS = ["<|im_start|>", "<|im_end|>", "<image>", "<img>", "</img>", "<global-img>"]
SPECIAL_TOKENS += ["<fake_token_around_image>", "<end_of_utterance>"]


def write_timm_model(directory, architecture="test_resnet"):
    import timm

    torch.manual_seed(0)
    model = timm.create_model(architecture)
    directory.mkdir(parents=True)
    pretrained_config = {
        key: model.pretrained_cfg[key] for key in ("input_size", "mean", "std", "num_classes")
    }
    config = {"architecture": architecture, "pretrained_cfg": pretrained_config}
    (directory / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), directory / "model.safetensors")
    return str(directory)


def write_language_model(directory, family="idefics3"):
    import transformers
    from tokenizers import ByteLevelBPETokenizer

    from agl_env.data.synthetic import Synthetic

    scenes = Synthetic(train=2).scenes("train", 4)
    bpe = ByteLevelBPETokenizer()
    captions = [cue.content for scene in scenes for cue in scene.cues["text"]]
    bpe.train_from_iterator(captions, 400, 1, show_progress=False, special_tokens=SPECIAL_TOKENS)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer)
    tokenizer.save_pretrained(directory)

    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    vision = shape | {"num_hidden_layers": 1, "image_size": 32, "patch_size": 4}
    text = shape | {"num_hidden_layers": 2, "num_key_value_heads": 1, "vocab_size": len(tokenizer)}
    text |= {"initializer_range": 0.1, "pad_token_id": 1}
    if family == "idefics3":
        config = transformers.Idefics3Config(
            vision_config=vision, text_config=text, scale_factor=4, image_token_id=2, pad_token_id=1
        )
    else:
        config = transformers.InternVLConfig(
            vision_config=vision, text_config=text, image_token_id=2, tie_word_embeddings=False
        )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(directory)
    return str(directory)


def write_vae(directory):
    from diffusers import AutoencoderKL

    torch.manual_seed(0)
    blocks = {
        f"{direction.lower()}_block_types": (f"{direction}{role}Block2D",) * 2
        for direction, role in (("Down", "Encoder"), ("Up", "Decoder"))
    }
    model = AutoencoderKL(
        block_out_channels=(8, 8), norm_num_groups=4, scaling_factor=8.0, **blocks
    )
    model.save_pretrained(directory)
    return str(directory)


def build_unigeo_settings(directory):
    """Write a backbone and a VAE, and return settings that train each stage for a few steps."""
    generation = {"size": 16, "width": 32, "blocks": 1, "pairs": 4, "batch": 4, "warm_up": 2}
    return UniGeoSettings(
        backbone=write_language_model(directory / "backbone"),
        size=32,
        vision_layers=1,
        text_layers=1,
        grid=3,
        train_scenes=4,
        retriever="tiny:Aligned",
        labeller="tiny:Aligned",
        describe={"steps": 2, "layers": 1, "examples": 8, "crop": True},
        align={"steps": 2, "width": 16},
        generate=generation | {"vae": write_vae(directory / "vae"), "steps": 2, "teacher_steps": 2},
        verify={"steps": 2, "views": 4},
    )


class Aligned(Texture):
    """An uninformative text-image encoder. The format 1 UniGeo fixture names it."""

    fingerprint = "aligned"

    def space(self, kind):
        return "aligned"


def make_noise_images(count, side=32, seed=0):
    return np.random.default_rng(seed).integers(256, size=(count, side, side, 3), dtype=np.uint8)


def launch_processes(process_count, arguments, directory):
    """Run a script as a loopback process group, with the environment of `accelerate launch`."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    variables |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(process_count))
    variables["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    ranks = [dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(process_count)]
    children = [
        subprocess.Popen(
            [sys.executable, *arguments], cwd=directory, env=os.environ | variables | rank
        )
        for rank in ranks
    ]
    try:
        assert [process.wait(300) for process in children] == [0] * process_count
    finally:
        for process in children:
            process.kill()

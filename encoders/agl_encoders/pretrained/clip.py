"""CLIP, and any other open_clip model: patches, photos and text in one embedding space."""

import json
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from agl_encoders.pretrained.base import LoadedModel
from agl_encoders.pretrained.checkpoints import (
    Checkpoint,
    download_hub_file,
    find_hub_checkpoint,
    find_local_checkpoint,
    summarize_error,
)
from agl_encoders.pretrained.openai_weights import contains_openai_weights
from agl_encoders.pretrained.preprocessing import PhotoFraming, Preprocessing
from agl_encoders.pretrained.versioned import VersionedEncoder
from agl_env.data.scene import CUE_KINDS
from agl_env.errors import AGLError, build_name_error

CLIP_SPACE = "clip-vit-b-32"
# open_clip's repository for ViT-B-32-quickgelu / openai, and its weight file's content digest.
CLIP_REPO = "timm/vit_base_patch32_clip_224.openai"
CLIP_DIGEST_PREFIX = "e6d1bd7789aa"
CONFIG_NAME = "open_clip_config.json"
WEIGHT_NAMES = (  # in open_clip's order of preference
    "open_clip_model.safetensors",
    "open_clip_pytorch_model.safetensors",
    "open_clip_pytorch_model.bin",
)
INPUT_FORMAT_KEYS = ("mean", "std", "interpolation")  # digested in this order
QUICK_GELU = {"force_quick_gelu": True}


class OpenClip(VersionedEncoder):
    """The `open_clip` encoder.

    Args:
        model: ARCH/TAG, ARCH/WEIGHT_FILE, hf-hub:OWNER/REPO, or a directory.
    """

    takes = CUE_KINDS

    def __init__(self, model: str = "") -> None:
        super().__init__(f"open_clip:{model}")
        self.model = model

    def space(self, kind: str) -> str:
        is_clip = self.weight_digest.startswith(CLIP_DIGEST_PREFIX)
        return CLIP_SPACE if is_clip else super().space(kind)

    def locate_checkpoint(self) -> Checkpoint:
        if self.model.startswith("hf-hub:"):
            repo = self.model.removeprefix("hf-hub:")
            checkpoint = find_hub_checkpoint(repo, CONFIG_NAME, WEIGHT_NAMES)
        elif self.model and Path(self.model).expanduser().is_dir():
            checkpoint = find_local_checkpoint(self.model, CONFIG_NAME, WEIGHT_NAMES)
        else:
            checkpoint = self._locate_by_architecture()
        if (
            self.uses_release_preprocessing
            or _has_quick_gelu(checkpoint)
            or not contains_openai_weights(checkpoint.weights)
        ):
            return checkpoint
        return replace(checkpoint, overrides={**checkpoint.overrides, **QUICK_GELU})

    def _locate_by_architecture(self) -> Checkpoint:
        import open_clip

        architecture, _, tag = self.model.partition("/")
        if architecture not in open_clip.list_models() or not tag:
            raise AGLError(
                f"encoder {self.name} is neither a directory nor an architecture with weights; "
                "use a name such as open_clip:ViT-B-32/laion2b_s34b_b79k (see "
                "open_clip.list_pretrained()), open_clip:hf-hub:OWNER/REPO or open_clip:DIR"
            )
        model_config = open_clip.get_model_config(architecture)
        path = Path(tag).expanduser()
        if path.is_file():
            shared_format = _get_shared_input_format(architecture)
            is_overridden = shared_format and not self.uses_release_preprocessing
            overrides = {"force_preprocess_cfg": shared_format} if is_overridden else {}
            return Checkpoint(path, settings=(architecture, model_config, {}), overrides=overrides)
        tag_config = open_clip.get_pretrained_cfg(architecture, tag)
        if not tag_config:
            tags = open_clip.list_pretrained_tags_by_model(architecture)
            raise build_name_error(f"weight file or tag of {architecture}", tag, tags)
        input_format = {key: tag_config[key] for key in INPUT_FORMAT_KEYS if key in tag_config}
        lacks_quick_gelu = tag_config.get("quick_gelu") and not model_config.get("quick_gelu")
        return Checkpoint(
            _download_weights(tag_config),
            settings=(architecture, model_config, input_format),
            overrides=QUICK_GELU if lacks_quick_gelu else {},
        )

    def load_model(self, checkpoint: Checkpoint) -> LoadedModel:
        import open_clip

        options: dict[str, Any] = {}
        if checkpoint.config:
            name = f"local-dir:{checkpoint.config.parent}"
        else:
            name, _, input_format = checkpoint.settings
            tag_config = open_clip.get_pretrained_cfg(name, self.model.partition("/")[2])
            input_format = input_format | {"resize_mode": tag_config.get("resize_mode")}
            options = {"pretrained": str(checkpoint.weights), "force_preprocess_cfg": input_format}
        options.update(checkpoint.overrides)
        model = open_clip.create_model(name, require_pretrained=True, **options)
        config = open_clip.get_model_preprocess_cfg(model)
        size = (config["size"],) * 2 if isinstance(config["size"], int) else config["size"]
        if checkpoint.config and self.model.startswith("hf-hub:") and _has_tokenizer_files(name):
            name = self.model  # those files have not been downloaded
        # "random" is a training setting, which open_clip evaluates as bicubic.
        interpolation = config["interpolation"].replace("random", "bicubic")
        return LoadedModel(
            model,
            Preprocessing(size, config["mean"], config["std"], interpolation),
            partial(model.encode_image, normalize=False),  # CoCa and MaMMUT would normalise
            partial(_encode_texts, model, name),
            PhotoFraming(
                config["resize_mode"], fill=np.broadcast_to(config["fill_color"], 3).tolist()
            ),
        )


class Clip(OpenClip):
    """The `clip` encoder: OpenAI's CLIP ViT-B/32, which the papers use for photos and text."""

    def __init__(self) -> None:
        super().__init__(f"hf-hub:{CLIP_REPO}")
        self.name = "clip"

    def space(self, kind: str) -> str:
        return CLIP_SPACE


def _has_quick_gelu(checkpoint: Checkpoint) -> bool:
    if not checkpoint.config:
        return bool(checkpoint.settings[1].get("quick_gelu"))
    with suppress(ValueError, LookupError, TypeError):  # loading reports an invalid config
        return bool(json.loads(checkpoint.config.read_bytes())["model_cfg"]["quick_gelu"])
    return False


def _get_shared_input_format(architecture: str) -> dict[str, Any]:
    """Return the non-default preprocessing on which all tags of an architecture agree.

    A bare weight file does not state its own, and SigLIP's differs from CLIP's.
    """
    import open_clip

    tags = open_clip.list_pretrained_tags_by_model(architecture)
    configs = [open_clip.get_pretrained_cfg(architecture, tag) for tag in tags]
    defaults, shared = open_clip.transform.PreprocessCfg(), {}
    for key in (*INPUT_FORMAT_KEYS, "resize_mode"):
        default = getattr(defaults, key)
        values = {config.get(key, default) for config in configs}
        if len(values) == 1 and default not in values:
            shared[key] = values.pop()
    return shared


def _download_weights(tag_config: dict[str, Any]) -> Path:
    import open_clip

    repo, _, name = tag_config.get("hf_hub", "").rpartition("/")
    if repo:
        return download_hub_file(repo, [name] if name else WEIGHT_NAMES)
    try:
        return Path(open_clip.download_pretrained(tag_config))
    except (OSError, RuntimeError) as error:
        raise AGLError(
            f"cannot download {tag_config['url']} ({summarize_error(error)}); check the "
            "connection, or download the file and give open_clip:ARCH/FILE"
        ) from error


def _has_tokenizer_files(name: str) -> bool:
    import open_clip

    model_config = open_clip.get_model_config(name)
    text_config = model_config.get("text_cfg") or model_config.get("multimodal_cfg") or {}
    return bool(text_config.get("hf_tokenizer_name") or text_config.get("tiktoken_bpe_path"))


def _encode_texts(model: Any, name: str, texts: list[str], device: torch.device) -> torch.Tensor:
    return model.encode_text(_load_tokenizer(name)(texts).to(device), normalize=False)


@cache
def _load_tokenizer(name: str) -> Any:
    """Loaded for the first text, because it may need a download and an extra that images do not."""
    import open_clip

    try:
        return open_clip.get_tokenizer(name)
    except (ImportError, OSError, ValueError) as error:
        raise AGLError(
            f"cannot load the tokenizer of {name} ({summarize_error(error)}); check the "
            "connection, and that the transformers extra is installed"
        ) from error

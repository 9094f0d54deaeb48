"""Sat2Cap (Dhakal et al., 2024): the papers' aerial encoder, trained into CLIP ViT-B/32's space."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from agl_encoders.pretrained.base import LoadedModel, PretrainedEncoder
from agl_encoders.pretrained.checkpoints import (
    Checkpoint,
    find_hub_checkpoint,
    find_local_checkpoint,
)
from agl_encoders.pretrained.clip import CLIP_SPACE
from agl_encoders.pretrained.preprocessing import Preprocessing
from agl_env.errors import AGLError, import_extra

HUB_REPO = "MVRL/Sat2Cap"
CONFIG_NAME = "config.json"
WEIGHT_NAMES = ("model.safetensors", "pytorch_model.bin")  # in transformers' order of preference
PREPROCESSING = Preprocessing(
    (224, 224), mean=(0.3670, 0.3827, 0.3338), std=(0.2209, 0.1975, 0.1988)
)


class Sat2Cap(PretrainedEncoder):
    """The `sat2cap` encoder. It requires the `transformers` extra.

    Args:
        directory: A local copy of the model; by default it is downloaded from the Hub.
    """

    takes = ("aerial", "drone")

    def __init__(self, directory: str = "") -> None:
        super().__init__(f"sat2cap:{directory}" if directory else "sat2cap")
        self.directory = directory

    def space(self, kind: str) -> str:
        return CLIP_SPACE

    def locate_checkpoint(self) -> Checkpoint:
        find_checkpoint = find_local_checkpoint if self.directory else find_hub_checkpoint
        checkpoint = find_checkpoint(self.directory or HUB_REPO, CONFIG_NAME, WEIGHT_NAMES)
        return replace(checkpoint, settings=PREPROCESSING)

    def load_model(self, checkpoint: Checkpoint) -> LoadedModel:
        transformers = import_extra("transformers", "transformers")
        model, loading_info = transformers.CLIPVisionModelWithProjection.from_pretrained(
            checkpoint.weights.parent, dtype="float32", output_loading_info=True
        )
        if loading_info["missing_keys"]:  # transformers would initialise them randomly
            raise AGLError(
                f"{checkpoint.weights} lacks {min(loading_info['missing_keys'])}, so it is not a "
                f"CLIPVisionModelWithProjection; give a copy of {HUB_REPO}"
            )
        if model.config.image_size != PREPROCESSING.size[0]:
            raise AGLError(
                f"image_size of {self.name} must be {PREPROCESSING.size[0]}, got "
                f"{model.config.image_size}; give a copy of {HUB_REPO}"
            )
        return LoadedModel(model, PREPROCESSING, partial(_encode_images, model))


def _encode_images(model: Any, pixels: Tensor) -> Tensor:
    return model(pixel_values=pixels).image_embeds

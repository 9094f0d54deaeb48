"""A pretrained multimodal language model, with access to its intermediate states."""

import json
from collections.abc import Iterable, Sequence
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from agl_encoders.pretrained import checkpoints
from agl_encoders.pretrained.bfloat16 import BFloat16WeightCache
from agl_encoders.pretrained.preprocessing import Preprocessing
from agl_encoders.unigeo.feature_store import FeatureStore
from agl_encoders.versions import PREPROCESSING_VERSION, RELEASE_PREPROCESSING_VERSION
from agl_env import store
from agl_env.errors import AGLError, import_extra
from agl_env.training.devices import has_fast_bf16

FEATURE_VERSION = 1  # part of every fingerprint: increment it when this module's features change
TOKEN_GRID_SIZE = 8  # the vision tower's map is pooled to this many tokens per side
WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


class ModelFamily(NamedTuple):
    """The chat template and the image preprocessing of a class of models."""

    user: str
    before_image: str
    after_image: str
    assistant: str
    stop: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    uses_lanczos: bool  # whether its processor resamples with Lanczos instead of bicubic
    vision_layers_path: str  # the attribute path of the vision tower's layer list
    has_tile_axis: bool  # whether pixel values are [N, tiles, 3, H, W]


SMOLVLM = ModelFamily(
    user="<|im_start|>User:",
    before_image="<fake_token_around_image><global-img>",
    after_image="<fake_token_around_image>",
    assistant="<end_of_utterance>\nAssistant:",
    stop="<end_of_utterance>",
    mean=(0.5, 0.5, 0.5),
    std=(0.5, 0.5, 0.5),
    uses_lanczos=True,
    vision_layers_path="model.vision_model.encoder.layers",
    has_tile_axis=True,
)
INTERNVL = ModelFamily(
    user="<|im_start|>user\n",
    before_image="<img>",
    after_image="</img>\n",
    assistant="<|im_end|>\n<|im_start|>assistant\n",
    stop="<|im_end|>",
    mean=(0.485, 0.456, 0.406),
    std=(0.229, 0.224, 0.225),
    uses_lanczos=False,
    vision_layers_path="model.vision_tower.encoder.layer",
    has_tile_axis=False,
)
MODEL_FAMILIES = {"idefics3": SMOLVLM, "smolvlm": SMOLVLM, "internvl": INTERNVL}


class MultimodalBackbone:
    """A vision tower and a language model. Weights load on first use, so cache hits load none.

    Args:
        name: A Hugging Face Hub name or a directory.
        size: The side of the vision tower's input, in pixels.
        device: The device of the weights.
        preprocessing_version: Version 1 resamples bicubically for every family.

    Raises:
        AGLError: The model is not of `MODEL_FAMILIES`, or does not support `size`.
    """

    def __init__(
        self,
        name: str,
        size: int,
        device: torch.device,
        preprocessing_version: int = PREPROCESSING_VERSION,
    ) -> None:
        self.name, self.size, self.device = name, size, device
        self.transformers = import_extra("transformers", "unigeo")
        self.directory, self.content_digest = _locate_model(name)
        config = self._load_component(self.transformers.AutoConfig)
        if config.model_type not in MODEL_FAMILIES:
            raise AGLError(
                f"backbone must have a model_type of {', '.join(MODEL_FAMILIES)}, "
                f"got {config.model_type} for {name}"
            )
        self.family = MODEL_FAMILIES[config.model_type]
        is_release = preprocessing_version == RELEASE_PREPROCESSING_VERSION
        self.uses_lanczos = self.family.uses_lanczos and not is_release
        self.patch_size = int(np.max(config.vision_config.patch_size))
        merge_factor = getattr(config, "scale_factor", 0) or round(1 / config.downsample_ratio)
        if size % (stride := self.patch_size * merge_factor):
            raise AGLError(f"size must be a multiple of {stride} for {name}, got {size}")
        self.image_width = config.vision_config.hidden_size
        self.text_width = config.text_config.hidden_size
        self.depth = config.text_config.num_hidden_layers

    def _load_component(self, auto_class: Any, **options: Any) -> Any:
        try:
            return auto_class.from_pretrained(self.directory, trust_remote_code=False, **options)
        except Exception as error:  # the libraries share no exception type for an invalid file
            raise AGLError(
                f"cannot load {self.name} ({checkpoints.summarize_error(error)}); "
                f"check {self.directory}"
            ) from error

    @cached_property
    def model(self) -> Any:
        """The frozen transformers model."""
        self.transformers.logging.disable_progress_bar()
        with torch.random.fork_rng(devices=[]):  # a seeded run must not depend on cache misses
            model, report = self._load_component(
                self.transformers.AutoModelForImageTextToText,
                dtype=torch.float32,
                attn_implementation="sdpa",  # config.json could name a kernel to download and run
                output_loading_info=True,
            )
        if report["missing_keys"]:  # transformers would initialize them randomly
            raise AGLError(
                f"backbone {self.name} lacks the weight {min(report['missing_keys'])}; "
                "give a complete checkpoint"
            )
        return model.eval().requires_grad_(False).to(self.device)

    @cached_property
    def bfloat16_cache(self) -> BFloat16WeightCache:
        """The model's bf16 weights, for inference."""
        return BFloat16WeightCache(self.model)

    @cached_property
    def tokenizer(self) -> Any:
        """The model's tokenizer."""
        return self._load_component(self.transformers.AutoTokenizer)

    def compute_fingerprint(self, prefix: str, *parameters: object) -> str:
        """Return the cache fingerprint of features of this model that depend on `parameters`."""
        is_bf16 = has_fast_bf16(self.device)
        digest = store.compute_digest(FEATURE_VERSION, self.content_digest, is_bf16, *parameters)
        return f"{prefix}-{digest}"

    def compute_image_fingerprint(self, prefix: str, *parameters: object) -> str:
        """Return `compute_fingerprint` for features that also depend on the image preprocessing."""
        resampling = ["lanczos"] if self.uses_lanczos else []  # bicubic keeps its stored keys
        return self.compute_fingerprint(prefix, self.size, *parameters, *resampling)

    def slice_decoder(self, start: int = 0, stop: int | None = None) -> Any:
        """Return a decoder that shares the layers [start, stop). With `stop`, it has no norm."""
        decoder = self.model.get_decoder()
        sliced = copy(decoder)
        sliced._modules = dict(decoder._modules)
        sliced.layers = decoder.layers[start:stop]
        sliced.norm = decoder.norm if stop is None else nn.Identity()
        return sliced

    def tokenize(self, text: str, allow_special_tokens: bool = False) -> list[int]:
        """Return the token IDs of `text`. By default, text that spells a special token is text."""
        return self.tokenizer.encode(
            text,
            add_special_tokens=False,
            split_special_tokens=not allow_special_tokens,
            verbose=False,
        )

    def embed_tokens(self, token_ids: Sequence[int]) -> Tensor:
        """Return the input embeddings [T, text_width] of T token IDs."""
        tokens = torch.tensor(token_ids, dtype=torch.long, device=self.device)
        return self.model.get_input_embeddings()(tokens)

    def preprocess_images(self, images: list[np.ndarray]) -> Tensor:
        """Resize and normalize uint8 `images` [h, w, 3] to float32 [N, 3, size, size]."""
        size = self.size, self.size
        if self.uses_lanczos:  # in PIL, since torchvision has no Lanczos filter on CUDA
            resized = (Image.fromarray(x).resize(size, Image.Resampling.LANCZOS) for x in images)
            images = [np.asarray(image) for image in resized]
        return Preprocessing(size, self.family.mean, self.family.std)(images, self.device)

    @torch.no_grad()
    def _run_vision_tower(self, images: list[np.ndarray], depth: int | None = None) -> Any:
        pixels = self.preprocess_images(images)
        parent_path, _, attribute = self.family.vision_layers_path.rpartition(".")
        parent = self.model.get_submodule(parent_path)
        layers = getattr(parent, attribute)
        setattr(parent, attribute, layers[:depth])
        try:
            pixels = pixels[:, None] if self.family.has_tile_axis else pixels
            return self.model.get_image_features(pixels, output_hidden_states=bool(depth))
        finally:
            setattr(parent, attribute, layers)

    def compute_feature_maps(self, images: list[np.ndarray], depth: int) -> Tensor:
        """Return pooled states [N, TOKEN_GRID_SIZE ** 2, image_width] after `depth` layers."""
        side = self.size // self.patch_size
        states = self._run_vision_tower(images, depth).hidden_states[-1]
        states = states[:, -side * side :]  # drops any class token
        states = nn.functional.layer_norm(states.float(), states.shape[-1:])
        maps = states.mT.unflatten(2, (side, side))
        return nn.functional.adaptive_avg_pool2d(maps, TOKEN_GRID_SIZE).flatten(2).mT

    def extract_image_features(
        self, images: Iterable[np.ndarray], depth: int, count: int | None = None
    ) -> FeatureStore:
        """Cache `compute_feature_maps` of each image as float16. `count` is for progress."""

        def compute(batch: list[np.ndarray]) -> np.ndarray:
            with self.bfloat16_cache.autocast(self.device):
                return self.compute_feature_maps(batch, depth).half().cpu().numpy()

        fingerprint = self.compute_image_fingerprint("images", depth)
        return FeatureStore(fingerprint, images, compute, count)

    def extract_image_tokens(self, images: Iterable[np.ndarray]) -> list[np.ndarray]:
        """Return each image's input embeddings [T, text_width] for the language model."""

        def compute(batch: list[np.ndarray]) -> np.ndarray:
            with self.bfloat16_cache.autocast(self.device):
                tokens = torch.stack(list(self._run_vision_tower(batch).pooler_output))
            return tokens.view(len(batch), -1, self.text_width).float().cpu().numpy()

        fingerprint = self.compute_image_fingerprint("tokens")
        return FeatureStore(fingerprint, images, compute).read_rows()

    @torch.no_grad()
    def compute_hidden_states(self, sequences: Sequence[Tensor], depth: int) -> list[Tensor]:
        """Run each sequence of embeddings [T, text_width] through the first `depth` layers."""
        padded = pad_sequence(list(sequences), batch_first=True)  # causal attention ignores it
        with self.bfloat16_cache.autocast(self.device):
            states = self.slice_decoder(0, depth)(inputs_embeds=padded, use_cache=False)[0].float()
        return [row[: len(sequence)] for row, sequence in zip(states, sequences, strict=True)]

    def extract_text_features(
        self, texts: Sequence[str], max_tokens: int, depth: int
    ) -> FeatureStore:
        """Cache the states [T, text_width] of each text's first `max_tokens` after `depth` layers.

        Raises:
            AGLError: A text is empty.
        """
        for text in texts:
            if not isinstance(text, str) or not text.strip():
                raise AGLError(f"the text {text!r} is empty; give a description of the place")

        def compute(batch: list[str]) -> list[np.ndarray]:
            # The first token's state is an outlier in these models, so a fixed token takes it.
            prefix = self.tokenize(self.family.user, allow_special_tokens=True)[:1]
            token_ids = [prefix + self.tokenize(text.strip())[:max_tokens] for text in batch]
            return [
                nn.functional.layer_norm(states[1:], states.shape[-1:]).half().cpu().numpy()
                for states in self.compute_hidden_states(
                    [self.embed_tokens(ids) for ids in token_ids], depth
                )
            ]

        return FeatureStore(self.compute_fingerprint("texts", max_tokens, depth), texts, compute)


def _locate_model(name: str) -> tuple[Path, str]:
    """Return the model's directory, downloading it if necessary, and its content digest."""
    is_local = Path(name).expanduser().exists() or name.count("/") != 1 or name[0] in "./~"
    find = checkpoints.find_local_checkpoint if is_local else checkpoints.find_hub_checkpoint
    checkpoint = find(name, "config.json", WEIGHT_FILES)
    directory, shards = checkpoint.weights.parent, []
    if checkpoint.weights.suffix == ".json":
        shards = sorted(set(json.loads(checkpoint.weights.read_bytes())["weight_map"].values()))
    if not is_local:
        for file in (*TOKENIZER_FILES, *shards):
            checkpoints.download_hub_file(name, [file], revision=directory.name)
    files = TOKENIZER_FILES[0], *shards
    digests = [checkpoints.compute_content_digest(directory / file) for file in files]
    return directory, store.compute_digest(checkpoint.compute_digest(), digests)

"""The base class of pretrained encoders: lazy loading, batching, precision and cache keys."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from agl_encoders.pretrained.bfloat16 import BFloat16WeightCache
from agl_encoders.pretrained.checkpoints import Checkpoint, compute_content_digest, summarize_error
from agl_encoders.pretrained.preprocessing import PhotoFraming, Preprocessing
from agl_env import store
from agl_env.errors import AGLError, build_name_error
from agl_env.interfaces import Items
from agl_env.training.devices import has_fast_bf16, select_device

FINGERPRINT_VERSION = 2  # increment it when the same checkpoint would give other vectors
BATCH_SIZES = {"cpu": 32, "cuda": 128}
BLANK_IMAGES = np.zeros((1, 4, 4, 3), np.uint8)


@dataclass(frozen=True)
class LoadedModel:
    """A model in memory, with the functions that run it.

    Attributes:
        module: The owner of all weights.
        preprocessing: The format of the model's input.
        encode_images: Preprocessed pixels [N, 3, height, width] -> vectors [N, D].
        encode_texts: N strings and the device -> vectors [N, D]; None for an image model.
        photo_framing: How the model's library fits a photo to its input; None to stretch it.
    """

    module: nn.Module
    preprocessing: Preprocessing
    encode_images: Callable[[Tensor], Tensor]
    encode_texts: Callable[[list[str], torch.device], Tensor] | None = None
    photo_framing: PhotoFraming | None = None


class PretrainedEncoder(ABC):
    """An encoder that loads its weights in the first `encode`, so a warm feature cache loads none.

    Its vectors are not normalised, so they agree with features that other code extracted.

    Args:
        name: The plugin spec, FAMILY or FAMILY:ARGUMENT.
    """

    takes: Collection[str]

    def __init__(self, name: str) -> None:
        self.name = name
        self.device = torch.device("cpu")

    @abstractmethod
    def locate_checkpoint(self) -> Checkpoint:
        """Return the model's files, and download them if necessary."""

    @abstractmethod
    def load_model(self, checkpoint: Checkpoint) -> LoadedModel:
        """Build the model from exactly these files, with no weight left randomly initialised."""

    def to(self, device: str | torch.device) -> Self:
        """Select the device, and move the weights there if they are loaded."""
        self.device = select_device(device)
        if "network" in vars(self):
            self.network.module.to(self.device)
        return self

    @property
    def family(self) -> str:
        return self.name.partition(":")[0]

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return self.locate_checkpoint()

    @cached_property
    def content(self) -> str:
        """The digest of the checkpoint, which does not depend on the device."""
        return self.checkpoint.compute_digest()

    @cached_property
    def weight_digest(self) -> str:
        return compute_content_digest(self.checkpoint.weights)

    @property
    def fingerprint(self) -> str:
        """The feature cache's key: it covers the weights, the preprocessing and the precision."""
        precision = "bf16" if has_fast_bf16(self.device) else "fp32"
        digest = store.compute_digest(FINGERPRINT_VERSION, self.content)
        return f"{self.family}-{digest}-{precision}"

    def space(self, kind: str) -> str:
        """Name the embedding space after the weights, so that a local copy shares it."""
        return f"{self.family}-{self.weight_digest[:12]}"

    @cached_property
    def network(self) -> LoadedModel:
        """The frozen model, loaded on first access."""
        expected_digest = self.content
        try:
            # Building a model draws initial weights, and a seeded run must not depend on whether
            # the feature cache was warm.
            with torch.random.fork_rng(devices=[]):
                model = self.load_model(self.checkpoint)
            model.module.eval().requires_grad_(False).to(self.device)
            with torch.no_grad():  # some models load, but do not accept an RGB image
                model.encode_images(model.preprocessing(BLANK_IMAGES, self.device))
        except AGLError:
            raise
        except Exception as error:  # each library raises its own types for an invalid file
            raise AGLError(
                f"cannot load encoder {self.name} ({summarize_error(error)}); check that "
                f"{self.checkpoint.weights} is complete and matches this model of RGB images"
            ) from error
        if self.checkpoint.compute_digest() != expected_digest:
            raise AGLError(f"the files of encoder {self.name} changed during the run; run it again")
        return model

    @cached_property
    def weight_cache(self) -> BFloat16WeightCache:
        return BFloat16WeightCache(self.network.module)

    def encode(self, items: Items, kind: str) -> np.ndarray:
        """Encode images or texts in batches.

        Args:
            items: N uint8 images [height, width, 3], or N strings.
            kind: One of `takes`.

        Returns:
            float32 [N, D].

        Raises:
            AGLError: If `kind` is not in `takes`, or the model cannot be loaded.
        """
        if kind not in self.takes:
            raise build_name_error(f"kind of cue for encoder {self.name}", kind, self.takes)
        if not len(items):
            return self.encode(BLANK_IMAGES, "aerial")[:0]
        batch_size = BATCH_SIZES[self.device.type]
        batches = (items[start : start + batch_size] for start in range(0, len(items), batch_size))
        return torch.cat([self._encode_batch(batch, kind) for batch in batches]).cpu().numpy()

    def _get_framing(self, kind: str) -> PhotoFraming | None:
        return None

    def _encode_batch(self, items: Items, kind: str) -> Tensor:
        model = self.network
        with self.weight_cache.autocast(self.device), torch.inference_mode():
            if kind == "text" and model.encode_texts:
                return model.encode_texts(list(items), self.device).float()
            pixels = model.preprocessing(items, self.device, self._get_framing(kind))
            return model.encode_images(pixels).float()

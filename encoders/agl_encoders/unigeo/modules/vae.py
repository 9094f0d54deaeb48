"""The frozen VAE in whose latent space views are generated."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from agl_encoders.pretrained import checkpoints
from agl_encoders.pretrained.preprocessing import Preprocessing
from agl_encoders.unigeo.feature_store import FeatureStore
from agl_env.errors import AGLError, import_extra
from agl_env.training.devices import autocast, has_fast_bf16


class FrozenVae:
    """A diffusers `AutoencoderKL`, whose weights load on first use.

    Args:
        name: A Hugging Face Hub name or a directory.
        size: The side of its images, in pixels.
        device: The device of the weights.
    """

    def __init__(self, name: str, size: int, device: torch.device) -> None:
        self.name, self.size, self.device = name, size, device
        is_local = Path(name).expanduser().exists()
        find = checkpoints.find_local_checkpoint if is_local else checkpoints.find_hub_checkpoint
        self.checkpoint = find(name, "config.json", ["diffusion_pytorch_model.safetensors"])
        self._model_class = import_extra("diffusers", "unigeo").AutoencoderKL
        config = self._model_class.load_config(self.checkpoint.weights.parent)
        self.channels = config["latent_channels"]
        self.latent_size = size >> (len(config["block_out_channels"]) - 1)

    @cached_property
    def model(self) -> Any:
        """The frozen diffusers model."""
        with torch.random.fork_rng(devices=[]):  # a seeded run must not depend on cache misses
            model, report = self._model_class.from_pretrained(
                self.checkpoint.weights.parent, output_loading_info=True
            )
        if report["missing_keys"]:
            raise AGLError(
                f"generate.vae {self.name} lacks the weight {min(report['missing_keys'])}; "
                "give a complete checkpoint"
            )
        return model.eval().requires_grad_(False).to(self.device, memory_format=torch.channels_last)

    def preprocess_images(self, images: list[np.ndarray]) -> Tensor:
        """Resize uint8 `images` [h, w, 3] to [N, 3, size, size] in [-1, 1]."""
        return Preprocessing((self.size,) * 2, (0.5,) * 3, (0.5,) * 3)(images, self.device)

    def encode_latents(self, images: Iterable[np.ndarray], count: int) -> FeatureStore:
        """Cache the scaled posterior mean [channels, L, L] of each of `count` images."""

        @torch.no_grad()
        def compute(batch: list[np.ndarray]) -> np.ndarray:
            with autocast(self.device):
                mean = self.model.encode(self.preprocess_images(batch)).latent_dist.mean
            return (mean.float() * self.model.config.scaling_factor).contiguous().cpu().numpy()

        digest, is_bf16 = self.checkpoint.compute_digest(), has_fast_bf16(self.device)
        return FeatureStore(f"latents-{digest}-{self.size}-{is_bf16}", images, compute, count)

    @torch.no_grad()
    def decode_latents(self, latents: Tensor) -> np.ndarray:
        """Decode `latents` [N, channels, L, L] to uint8 [N, size, size, 3]."""
        with autocast(self.device):
            pixels = self.model.decode(latents / self.model.config.scaling_factor).sample
        pixels = (127.5 * (pixels.float() + 1)).round().clamp(0, 255).byte()
        return pixels.permute(0, 2, 3, 1).cpu().numpy()

"""The PIIS network: a timm backbone that both views share, and the screening module."""

import json
from collections.abc import Collection, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from agl_encoders.piis.screening import ScreeningModule
from agl_encoders.piis.settings import PiisSettings
from agl_encoders.pretrained.checkpoints import find_trained_weights, summarize_error
from agl_encoders.pretrained.preprocessing import Preprocessing
from agl_encoders.pretrained.timm_encoder import Timm
from agl_env.errors import AGLError
from agl_env.training.weights import load_weights, save_weights

# Stored names: the `family` in the metadata, and the stem of the weights file.
FAMILY, WEIGHTS_NAME = "piis", "piis"
WEIGHTS_FILE = f"{WEIGHTS_NAME}.safetensors"
TIMM_LOADER_ARGUMENTS = {
    "checkpoint_path",
    "pretrained",
    "pretrained_cfg",
    "pretrained_cfg_overlay",
}


class SiameseNetwork(nn.Module):
    """Maps drone and satellite images to unit vectors in one space.

    Args:
        backbone: A timm model that implements `forward_intermediates`.
        settings: The architecture's settings.
        recipe: The "architecture", "arguments" and "preprocessing" that rebuild the backbone
            without a download.

    Raises:
        AGLError: The backbone returns no feature map at `settings.size`.
    """

    def __init__(self, backbone: Any, settings: PiisSettings, recipe: Mapping[str, Any]) -> None:
        super().__init__()
        self.settings, self.recipe = settings, recipe
        self.preprocessing = Preprocessing(**recipe["preprocessing"])
        # `backbone`, `screening`, `neck` and `log_scale` are stored state_dict keys.
        self.backbone = backbone.eval().requires_grad_()
        try:
            backbone.reset_classifier(0)
            with torch.no_grad():
                maps = self._run_backbone(torch.zeros(1, 3, *self.preprocessing.size))
            channels = maps[-1].shape[1]
        except (AssertionError, AttributeError, RuntimeError) as error:
            raise AGLError(
                f"backbone {settings.backbone} returns no feature map at size {settings.size} "
                f"({summarize_error(error)}); use its pretraining size, or another backbone"
            ) from error
        self.screens_input = settings.variant == "n"
        self.screening = (
            ScreeningModule(3 if self.screens_input else channels, settings.bands)
            if settings.module
            else nn.Identity()
        )
        self.neck = nn.Sequential(nn.BatchNorm1d(channels), nn.Dropout(settings.dropout))
        self.log_scale = nn.Parameter(torch.tensor(1 / 0.07).log())  # InfoNCE's 1 / temperature
        self.to(memory_format=torch.channels_last)

    @classmethod
    def from_pretrained(cls, settings: PiisSettings) -> Self:
        """Build the network on the pretrained weights of `settings.backbone`."""
        encoder = Timm(settings.backbone, settings.size)
        backbone: Any = encoder.network.module
        config = encoder.checkpoint.config
        recipe = {
            "architecture": backbone.pretrained_cfg["architecture"],
            "arguments": json.loads(config.read_bytes()).get("model_args", {}) if config else {},
            "preprocessing": asdict(encoder.network.preprocessing),
        }
        return cls(backbone, settings, recipe)

    @classmethod
    def load(cls, directory: str | Path) -> Self:
        """Load the network that `save` wrote to `directory`, in evaluation mode.

        Raises:
            AGLError: `directory` holds no PIIS weights, or their recipe refers to other files.
        """
        import timm

        path, metadata = find_trained_weights(directory, WEIGHTS_NAME, FAMILY)
        settings, recipe = PiisSettings(**metadata["settings"]), metadata["recipe"]
        architecture, arguments = recipe["architecture"], recipe["arguments"]
        # Directories get shared, so a recipe must not make timm download or unpickle a file.
        if not timm.is_model(architecture) or ":" in architecture:
            raise AGLError(f"{path} names {architecture!r}, which is not a timm architecture")
        if loader_keys := sorted(arguments.keys() & TIMM_LOADER_ARGUMENTS):
            raise AGLError(f"{path} sets timm's {', '.join(loader_keys)}, which is not allowed")
        backbone = timm.create_model(architecture, **arguments)
        model = cls(Timm.set_input_size(backbone, settings.size), settings, recipe)
        load_weights(model, path)
        return model.eval()

    def save(self, directory: Path, trained_on: Collection[str]) -> None:
        """Write the weights to `directory`, with the content digests of the training data."""
        save_weights(
            self,
            directory / WEIGHTS_FILE,
            family=FAMILY,
            settings=self.settings.model_dump(mode="json"),
            recipe=self.recipe,
            trained_on=sorted(trained_on),
        )

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return self.log_scale.device

    def _run_backbone(self, pixels: Tensor) -> list[Tensor]:
        pixels = pixels.contiguous(memory_format=torch.channels_last)
        return self.backbone.forward_intermediates(pixels, norm=True, intermediates_only=True)

    def extract_feature_maps(self, pixels: Tensor) -> list[Tensor]:
        """Return the maps [N, C, h, w] of each backbone stage or block, with screening applied."""
        if self.screens_input:
            return self._run_backbone(self.screening(pixels))
        *earlier_maps, last_map = self._run_backbone(pixels)
        return [*earlier_maps, self.screening(last_map)]

    def pool_features(self, maps: Tensor) -> Tensor:
        """Pool the last feature `maps` [N, C, h, w] to unit vectors [N, C]."""
        return nn.functional.normalize(self.neck(maps.float().mean((2, 3))).float())

    def forward(self, pixels: Tensor) -> Tensor:
        """Map preprocessed `pixels` [N, 3, size, size] to unit vectors [N, C]."""
        return self.pool_features(self.extract_feature_maps(pixels)[-1])

    def compute_attention(self, pixels: Tensor) -> tuple[Tensor, list[int]]:
        """Return the screening module's attention [N, B, h, w], and the indices of the B bands."""
        assert isinstance(self.screening, ScreeningModule)
        maps = pixels if self.screens_input else self._run_backbone(pixels)[-1]
        _, half_attention, band_indices = self.screening.compute_attention(maps)
        return 2 * half_attention, band_indices

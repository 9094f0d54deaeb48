"""PIIS settings. This module imports no torch, so `--help` stays fast."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any, Literal

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    field_validator,
    model_validator,
)

from agl_encoders.retrieval.datasets.settings import RetrievalDataSettings, StepCount
from agl_env.settings import SupervisedSettings, UnitInterval

DEFAULT_BAND_EDGES = (0, 1 / 16, 1 / 8, 1 / 4, 1 / 2)
VARIANT_DEFAULTS = {
    "c": {"backbone": "resnet50.tv_in1k", "lr": 3e-4},
    "n": {"backbone": "convnext_tiny.fb_in22k_ft_in1k", "lr": 2e-4},
}


# Field names are stored in config.toml, job.json and the weights' metadata.
class PiisSettings(SupervisedSettings, RetrievalDataSettings):
    """The data, architecture and training schedule of a cross-view encoder."""

    variant: Literal["c", "n"] = "n"
    """c: screen the last feature map, with a triplet loss. n: screen the image, with InfoNCE."""
    backbone: str = ""
    """A timm name, hf-hub:OWNER/REPO or a directory. Default: ResNet-50 for c, ConvNeXt for n."""
    module: bool = True
    """Use the screening module. Without it, the backbone alone is fine-tuned."""
    bands: tuple[float, ...] = DEFAULT_BAND_EDGES
    """The edges of the frequency bands, in cycles per pixel of the screened map."""
    size: int = Field(default=64, ge=16, le=1024)
    """The side to which images are resized, in pixels."""
    steps: StepCount = 120
    """Optimizer steps."""
    epochs: int | None = Field(default=None, ge=1, le=100_000)
    """Passes over the drone images. Overrides steps."""
    batch: int = Field(default=24, ge=2)
    """Places per step, in each process."""
    rounds: int = Field(default=2, ge=1, le=100_000)
    """The number of validations and checkpoints."""
    optimizer: Literal["adamw", "sgd"] = "adamw"
    """The optimizer. SGD uses momentum 0.9 and weight decay 5e-4."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """The dropout probability of the embedding."""
    margin: PositiveFloat = 0.3
    """The margin of the triplet loss."""
    label_smoothing: UnitInterval = 0.1
    """The label smoothing of InfoNCE."""
    seed: NonNegativeInt = 0
    """The seed of initialization and sampling."""

    @model_validator(mode="before")
    @classmethod
    def _apply_variant_defaults(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        return {**VARIANT_DEFAULTS.get(str(values.get("variant", "n")), {}), **values}

    @field_validator("bands")
    @classmethod
    def _validate_band_edges(cls, edges: tuple[float, ...]) -> tuple[float, ...]:
        is_increasing = all(lower < upper for lower, upper in pairwise(edges))
        if not (edges and is_increasing and (edges[0], edges[-1]) == (0, 0.5)):
            raise ValueError(f"band edges must increase from 0 to 0.5, got {list(edges)}")
        return edges

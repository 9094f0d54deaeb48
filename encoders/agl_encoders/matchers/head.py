"""A trainable head on a frozen model's pair features, which predicts the goal's offset.

An episode ends when the agent enters the goal, so it can never act on a perfect same-location
score. The direction has to come from what a cue shares with the cells around the goal.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from agl_encoders.matchers.offsets import (
    CLASS_COUNT,
    arrange_offset_logits,
    compute_information_gain,
    find_neighbours,
)
from agl_encoders.matchers.training import compute_integer_digest, embed_as_tensor
from agl_env.data.scene import Scene, require_pixels
from agl_env.data.splits import subsample_items
from agl_env.errors import AGLError
from agl_env.features.cache import FeatureFunction
from agl_env.interfaces import Items
from agl_env.settings import SupervisedSettings
from agl_env.training.stage import TrainingStage
from agl_env.training.supervised import train_model

WIDTH, DROPOUT, BATCH_SIZE, LEARNING_RATE = 128, 0.3, 256, 3e-3
MAX_CELL_COUNT = 10_000  # of the scenes that are embedded for training
PAIR_BATCH_SIZE = 512


class OffsetHead(nn.Module, ABC):
    """A matcher whose evidence is the offset logits, followed by the frozen model's own score.

    Args:
        frozen_encoder: The model. Its weights stay in its own directory; a run does not copy them.
        feature_count: The width of `compute_pair_features`.
        steps: Training steps.
    """

    takes: Collection[str]
    score_offsets = staticmethod(arrange_offset_logits)
    fitted_on: Tensor  # the digest of the frozen weights; 0 before `fit`

    def __init__(self, frozen_encoder: Any, feature_count: int, steps: int) -> None:
        super().__init__()
        self.frozen_encoder, self.steps = frozen_encoder, steps
        self.trained_on = frozen_encoder.trained_on
        self.head = nn.Sequential(
            nn.BatchNorm1d(feature_count, affine=False),
            nn.Linear(feature_count, WIDTH),
            nn.ReLU(),
            nn.Dropout(DROPOUT),
            nn.Linear(WIDTH, CLASS_COUNT),
        )
        self.register_buffer("fitted_on", torch.tensor(0))
        self.eval()

    @abstractmethod
    def describe(self, items: Items, kind: str) -> np.ndarray:
        """Return the frozen model's descriptions [N, ...]."""

    @abstractmethod
    def compute_pair_features(self, cue: Tensor, patch: Tensor) -> Tensor:
        """Return [N, feature_count]. Column 0 is the same-location score."""

    def fit_normalization(self, patches: Tensor) -> None:
        """Hook: estimate statistics of the training patches' descriptions before pairing them."""

    def to(self, device: Any) -> Self:  # type: ignore[override]
        self.frozen_encoder.to(device)
        return super().to(device)

    @property
    def fingerprint(self) -> str:
        return f"{self.frozen_encoder.fingerprint}-described"

    def compare(self, cue: Tensor, patch: Tensor, kind: str) -> Tensor:
        """Return the evidence [N, CLASS_COUNT + 1].

        Raises:
            AGLError: If the head is not fitted, or the frozen weights have changed since.
        """
        if self.fitted_on != compute_integer_digest(self.frozen_encoder.content):
            name = self.frozen_encoder.name
            raise AGLError(
                f"no offset head was fitted on the weights now in {name}; "
                f"fit one with agl run --matcher {name}"
            )
        features = self.compute_pair_features(cue, patch)
        logits = self.head(features)
        return torch.cat([logits - logits.mean(1, keepdim=True), features[:, :1]], 1)

    @torch.no_grad()
    def _build_examples(
        self, scenes: Sequence[Scene], kind: str, is_training: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the pair features of each cue with its neighbouring cells, and their classes."""
        cells_per_scene = scenes[0].shape[0] * scenes[0].shape[1]
        scenes = subsample_items(scenes, max(1, MAX_CELL_COUNT // cells_per_scene))
        device = self.fitted_on.device
        patches, cues = (
            embed_as_tensor(scenes, layer, FeatureFunction.from_matcher(self, layer), device)
            for layer in ("search", kind)
        )
        if is_training:
            self.fit_normalization(patches)
        neighbours, classes = find_neighbours(scenes, kind)
        cue_index, offset_index = (neighbours >= 0).nonzero(as_tuple=True)
        pairs = torch.stack([cue_index, neighbours[cue_index, offset_index]], 1)
        features = [
            self.compute_pair_features(cues[batch[:, 0]], patches[batch[:, 1]])
            for batch in pairs.split(PAIR_BATCH_SIZE)
        ]
        return torch.cat(features), classes[offset_index].to(device)

    def fit(
        self, train: Sequence[Scene], val: Sequence[Scene], kind: str, stage: TrainingStage
    ) -> None:
        """Train the head for cues of `kind`, and keep the weights that score best on `val`."""
        require_pixels([*train, *val], "a matcher")
        features, classes = self._build_examples(train, kind, is_training=True)
        val_examples = self._build_examples(val, kind, is_training=False)

        def compute_gain(features: Tensor, classes: Tensor) -> Tensor:
            return compute_information_gain(self.head(features).float()[:, None], classes[:, None])

        def compute_losses(rng: np.random.Generator) -> dict[str, Tensor]:
            indices = rng.integers(len(features), size=BATCH_SIZE)
            return {"offset": -compute_gain(features[indices], classes[indices])}

        def validate() -> dict[str, float]:
            return {"score": float(compute_gain(*val_examples))}

        settings = SupervisedSettings(steps=self.steps, batch=BATCH_SIZE, lr=LEARNING_RATE)
        train_model(self.head, compute_losses, settings, stage, validate)
        self.fitted_on.fill_(compute_integer_digest(self.frozen_encoder.content))

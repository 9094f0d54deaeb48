"""Relative position for ground photos, drone views and captions, from the encoders' vectors.

Such a cue shares no edge with a patch, and possibly no embedding space. Two towers project both
into one space, where dot products score the offset classes.

The attribute names of the modules are `state_dict` keys of stored runs.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from agl_encoders.matchers.cosine import CosineMatcher
from agl_encoders.matchers.offsets import CLASS_COUNT, compute_information_gain, find_neighbours
from agl_encoders.matchers.training import embed_as_tensor
from agl_env.data.augmentation import augment_scenes
from agl_env.data.scene import Scene
from agl_env.features.cache import FeatureFunction

INPUT_SIZE = 1024  # the entries of a longer vector share weights
WIDTH, GROUP_COUNT, GROUP_SIZE = 128, 12, 8
# Cues cannot be augmented by cropping as patches can, so a long training overfits.
DROPOUT, MAX_EPOCHS, MIN_STEPS = 0.5, 10, 100
MAX_VIEWS_PER_SCENE, TARGET_VIEW_COUNT = 4, 4000
BATCH_SIZE = 128  # cues


class Tower(nn.Module):
    """Projects vectors of any size, so that its weights have one shape under every encoder."""

    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Linear(INPUT_SIZE, WIDTH, bias=False)
        self.rest = nn.Sequential(
            nn.BatchNorm1d(WIDTH),
            nn.ReLU(),
            nn.Dropout(DROPOUT),
            nn.Linear(WIDTH, GROUP_COUNT * GROUP_SIZE),
        )

    def forward(self, vectors: Tensor) -> Tensor:
        """[N, D] -> [N, GROUP_COUNT * GROUP_SIZE]."""
        columns = torch.arange(vectors.shape[1], device=vectors.device) % INPUT_SIZE
        return self.rest(vectors.float() @ self.first.weight.index_select(1, columns).T)


class TwoTowerNetwork(nn.Module):
    """Predicts the class of the goal's offset from the vectors of a cue and a patch."""

    def __init__(self) -> None:
        super().__init__()
        self.cue, self.patch = Tower(), Tower()
        self.logits = nn.Linear(GROUP_COUNT, CLASS_COUNT, bias=False)

    def compute_logits(self, cue: Tensor, patch: Tensor) -> Tensor:
        """Return the offset logits [..., CLASS_COUNT] from the outputs of the two towers."""
        return self.logits((cue * patch).unflatten(-1, (GROUP_COUNT, GROUP_SIZE)).sum(-1))


class CuePairDataset:
    """The vectors of each cue and of its neighbouring cells, on the network's device.

    Args:
        scenes: Unaugmented scenes.
        kind: The kind of cue; not "aerial".
        vectors: Holds the two encoders.
        network: The network to train.
        max_views: The most augmented views of a scene to embed.
    """

    def __init__(
        self,
        scenes: Sequence[Scene],
        kind: str,
        vectors: CosineMatcher,
        network: TwoTowerNetwork,
        max_views: int,
    ) -> None:
        self.network, device = network, network.logits.weight.device
        view_count = min(MAX_VIEWS_PER_SCENE, max_views, math.ceil(TARGET_VIEW_COUNT / len(scenes)))
        # A rotation would falsify the directions in a caption.
        views = augment_scenes(scenes, 1 if kind == "text" else view_count, kind)
        self.patches, self.cues = (
            embed_as_tensor(views, layer, FeatureFunction.from_encoder(encoder, layer), device)
            for layer, encoder in (("search", vectors.encoder), (kind, vectors.goal_encoder))
        )
        self.neighbours, self.classes = (table.to(device) for table in find_neighbours(views, kind))

    @property
    def max_steps(self) -> int:
        """The number of training steps after which the network only overfits."""
        return max(MIN_STEPS, MAX_EPOCHS * len(self.cues) // BATCH_SIZE)

    def compute_losses(self, rng: np.random.Generator) -> dict[str, Tensor]:
        """Return the loss on `BATCH_SIZE` random cues, each paired with all its neighbours."""
        indices = rng.integers(len(self.cues), size=BATCH_SIZE)
        neighbours = self.neighbours[indices]
        cue_index, offset_index = (neighbours >= 0).nonzero(as_tuple=True)
        cues = self.network.cue(self.cues[indices])
        patches = self.network.patch(self.patches[neighbours[cue_index, offset_index]])
        logits = self.network.compute_logits(cues.index_select(0, cue_index), patches)
        # All pairs are treated as goals of one cell, so a class's prior is its batch frequency.
        gain = compute_information_gain(logits[:, None], self.classes[offset_index, None])
        return {"offset": -gain}

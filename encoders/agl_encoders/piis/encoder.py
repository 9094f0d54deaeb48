"""The encoder and the matcher `piis:DIR`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from agl_encoders.matchers.head import OffsetHead
from agl_encoders.piis.model import FAMILY, WEIGHTS_NAME, SiameseNetwork
from agl_encoders.piis.settings import PiisSettings
from agl_encoders.pretrained.base import LoadedModel, PretrainedEncoder
from agl_encoders.pretrained.checkpoints import Checkpoint, find_trained_weights
from agl_env.data.scene import IMAGE_CUE_KINDS
from agl_env.interfaces import Items

# The matcher reduces each of the last LEVEL_COUNT feature maps to a square grid of tokens.
LEVEL_COUNT, TOKEN_GRID_SIZE, TOKEN_DIM = 3, 4, 96
TOKEN_FEATURE_DIM = LEVEL_COUNT * TOKEN_GRID_SIZE**2 * TOKEN_DIM


class Piis(PretrainedEncoder):
    """Encodes images of every kind as unit vectors in one space.

    Args:
        directory: The output directory of `agl piis train`.

    Raises:
        AGLError: `directory` holds no PIIS weights.
    """

    takes = IMAGE_CUE_KINDS

    def __init__(self, directory: str | Path = "") -> None:
        super().__init__(f"{FAMILY}:{directory}")
        self.path, metadata = find_trained_weights(directory, WEIGHTS_NAME, FAMILY)
        self.settings = PiisSettings(**metadata["settings"])
        self.trained_on: Sequence[str] = metadata["trained_on"]

    def locate_checkpoint(self) -> Checkpoint:
        return Checkpoint(self.path)

    def load_model(self, checkpoint: Checkpoint) -> LoadedModel:
        model = SiameseNetwork.load(self.path.parent)
        return LoadedModel(model, model.preprocessing, model)


class _PiisTokenEncoder(Piis):
    """Appends `TOKEN_FEATURE_DIM` token features to each vector."""

    def locate_checkpoint(self) -> Checkpoint:
        return Checkpoint(self.path, settings=(LEVEL_COUNT, TOKEN_GRID_SIZE, TOKEN_DIM))

    def load_model(self, checkpoint: Checkpoint) -> LoadedModel:
        model = SiameseNetwork.load(self.path.parent)
        return LoadedModel(model, model.preprocessing, partial(_encode_with_tokens, model))


def _encode_with_tokens(model: SiameseNetwork, pixels: Tensor) -> Tensor:
    levels = model.extract_feature_maps(pixels)
    features = [model.pool_features(levels[-1])]
    for maps in ([levels[0]] * LEVEL_COUNT + levels)[-LEVEL_COUNT:]:
        tokens = nn.functional.adaptive_avg_pool2d(maps.float(), TOKEN_GRID_SIZE).flatten(2).mT
        tokens = nn.functional.normalize(tokens, dim=-1)
        # Summing channels in groups approximately preserves dot products, and needs no weights.
        tokens = nn.functional.pad(tokens, (0, -maps.shape[1] % TOKEN_DIM))
        features.append(tokens.unflatten(-1, (-1, TOKEN_DIM)).sum(-2).flatten(1))
    return torch.cat(features, 1)


class PiisMatcher(OffsetHead):
    """Predicts the goal's offset from which tokens of the patch also appear in the cue.

    The features do not depend on where a token lies in the cue, so any drone heading works.

    Args:
        directory: The output directory of `agl piis train`.
        steps: Optimizer steps of the offset head.
    """

    takes = IMAGE_CUE_KINDS
    # Stored state_dict keys: each level's token mean and whitening matrix.
    centre: Tensor
    whiten: Tensor

    def __init__(self, directory: str = "", steps: int = 2500) -> None:
        feature_dim = 1 + 3 * LEVEL_COUNT * TOKEN_GRID_SIZE**2
        super().__init__(_PiisTokenEncoder(directory), feature_dim, steps)
        self.register_buffer("centre", torch.zeros(LEVEL_COUNT, 1, TOKEN_DIM))
        self.register_buffer("whiten", torch.eye(TOKEN_DIM).repeat(LEVEL_COUNT, 1, 1))

    def describe(self, items: Items, kind: str) -> np.ndarray:
        """Return float16 [N, D + TOKEN_FEATURE_DIM]: each image's vector, then its tokens."""
        return self.frozen_encoder.encode(items, kind).astype(np.float16)

    def fit_normalization(self, patches: Tensor) -> None:
        """Fit the whitening to the descriptors `patches`; raw tokens are nearly collinear."""
        tokens = _get_tokens(patches).transpose(0, 1).flatten(1, 2)
        self.centre.copy_(tokens.mean(1, keepdim=True))
        centred = tokens - self.centre
        eigenvalues, eigenvectors = torch.linalg.eigh(centred.mT @ centred / centred.shape[1])
        ridge = 0.3 * eigenvalues.mean(-1, keepdim=True) + 1e-12
        self.whiten.copy_(eigenvectors / (eigenvalues + ridge).sqrt()[:, None])

    def compute_pair_features(self, cue: Tensor, patch: Tensor) -> Tensor:
        """Return, for N descriptor pairs, the vectors' cosine and pooled token cosines [N, F]."""
        cue_tokens, patch_tokens = (
            nn.functional.normalize((_get_tokens(rows) - self.centre) @ self.whiten, dim=-1)
            for rows in (cue, patch)
        )
        similarity = patch_tokens @ cue_tokens.mT  # [N, level, patch token, cue token]
        cue_vector, patch_vector = (rows[:, :-TOKEN_FEATURE_DIM].float() for rows in (cue, patch))
        cosine = (cue_vector * patch_vector).sum(1, keepdim=True)
        pooled = similarity.amax(3), similarity.mean(3), similarity.amax(2)
        return torch.cat([cosine, *(values.flatten(1) for values in pooled)], 1)


def _get_tokens(descriptors: Tensor) -> Tensor:
    tokens = descriptors[:, -TOKEN_FEATURE_DIM:].float()
    return tokens.view(-1, LEVEL_COUNT, TOKEN_GRID_SIZE**2, TOKEN_DIM)

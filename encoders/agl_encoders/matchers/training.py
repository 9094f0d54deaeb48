"""Helpers of the matchers that train."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from agl_env import store
from agl_env.data.layers import get_layer
from agl_env.data.scene import Scene
from agl_env.features.cache import FeatureFunction, embed_layers


def compute_integer_digest(value: object) -> int:
    """Return a 60-bit digest, which a `state_dict` can store as an int64 buffer."""
    return int(store.compute_digest(value)[:15], 16)


def embed_as_tensor(
    scenes: Sequence[Scene], layer: str, function: FeatureFunction, device: torch.device
) -> Tensor:
    """Embed one layer of all scenes through the feature cache.

    Args:
        scenes: The scenes.
        layer: "search" for a row per cell, or a kind of cue for a row per cue.
        function: The encoder or matcher, with its cache key.
        device: The device of the result.

    Returns:
        The scenes' rows, concatenated: [rows, ...].
    """
    layers = [get_layer(scene, layer) for scene in scenes]
    cached = dict(zip(layers, embed_layers(layers, [function])[0], strict=True))
    features = [each.get_features(cached.__getitem__) for each in layers]
    return torch.as_tensor(np.concatenate(features), device=device)

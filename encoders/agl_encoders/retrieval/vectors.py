"""Encode lists of images or texts through the feature cache."""

from collections.abc import Sequence

import numpy as np

from agl_env.data.layers import CueLayer
from agl_env.data.scene import Cue, ImageSource
from agl_env.features.cache import FeatureFunction, embed_layers
from agl_env.interfaces import Encoder

ITEMS_PER_ENTRY = 100  # determines the stored cache keys


def encode_cached(encoder: Encoder, items: Sequence[ImageSource | str], kind: str) -> np.ndarray:
    """Encode `items`, reading and filling the feature cache.

    Args:
        encoder: An encoder that takes `kind`.
        items: N strings if `kind` is "text", otherwise N images.
        kind: The input kind.

    Returns:
        The vectors [N, D].
    """
    cues = [Cue(0, item) for item in items]
    layers = [
        CueLayer(f"{kind} items from {start}", kind, cues[start : start + ITEMS_PER_ENTRY])
        for start in range(0, len(cues), ITEMS_PER_ENTRY)
    ]
    function = FeatureFunction.from_encoder(encoder, kind)
    # Image entries are keyed by content alone, so the fingerprint has to tell the kinds apart.
    function = function._replace(fingerprint=f"{function.fingerprint}-{kind}")
    return np.concatenate(embed_layers(layers, [function])[0])

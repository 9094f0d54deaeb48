"""Recognise OpenAI's CLIP weights, which require QuickGELU, in a file of any name or format.

With plain GELU they load without an error, and give different and worse vectors.
"""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from agl_encoders.pretrained.checkpoints import memoize_for_file

# The first values of each model's two output projections. The published values are float16.
SIGNATURES = {
    "RN50": {
        "visual.attnpool.c_proj.weight": (-0.00341, -0.00624, -0.007305, 0.003649),
        "text_projection": (-0.0004313, -0.00954, 0.02283, -0.0001905),
    },
    "ViT-B-32": {
        "visual.proj": (-0.002626, 5.096e-05, 0.0275, 0.01192),
        "text_projection": (-0.01044, 0.01423, -0.00837, -0.00946),
    },
    "ViT-B-16": {
        "visual.proj": (-0.014626, -0.003937, -0.006626, -0.00995),
        "text_projection": (-0.00866, 0.003967, -0.01368, -0.0007815),
    },
    "ViT-L-14": {
        "visual.proj": (0.02243, -0.0139, -0.00719, -0.01513),
        "text_projection": (-0.01088, 0.00962, -0.003513, -0.0175),
    },
}


def contains_openai_weights(path: Path) -> bool:
    """Return whether an open_clip weight file matches one of `SIGNATURES`, in any precision."""
    return memoize_for_file(path, "is_openai", _match_file, SIGNATURES)


def _match_file(path: Path) -> bool:
    from open_clip.factory import load_state_dict

    try:
        tensors = {key.removeprefix("text."): v for key, v in load_state_dict(str(path)).items()}
    except Exception:  # loading the model reports an invalid file
        return False
    return any(
        all(_starts_with(tensors, key, values) for key, values in signature.items())
        for signature in SIGNATURES.values()
    )


def _starts_with(tensors: Mapping[str, Tensor], key: str, values: tuple[float, ...]) -> bool:
    if key not in tensors:
        return False
    expected = torch.tensor(values, dtype=torch.float16)
    actual = tensors[key].flatten()[: len(values)].tolist()
    return actual in (expected.tolist(), expected.bfloat16().tolist())

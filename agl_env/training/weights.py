"""Serialization of a `state_dict`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from agl_env import store
from agl_env.errors import AGLError


def convert_to_arrays(tensors: Mapping[str, Tensor], prefix: str = "") -> dict[str, np.ndarray]:
    """Copy `tensors` to the host, and prepend `prefix` to their names."""
    return {prefix + name: value.detach().cpu().numpy().copy() for name, value in tensors.items()}


def convert_to_tensors(arrays: Mapping[str, np.ndarray], prefix: str = "") -> dict[str, Tensor]:
    """Select the arrays whose names start with `prefix`, and remove it."""
    return {
        name.removeprefix(prefix): torch.from_numpy(array)
        for name, array in arrays.items()
        if name.startswith(prefix)
    }


def save_weights(module: nn.Module, path: Path, **metadata: Any) -> None:
    """Write the `state_dict` of `module` and JSON `metadata` as a safetensors file."""
    store.write_arrays(path, convert_to_arrays(module.state_dict()), **metadata)


def load_weights(module: nn.Module, path: Path) -> None:
    """Load a file of `save_weights` into `module`, on any device.

    Raises:
        AGLError: If the file is damaged or holds another architecture.
    """
    try:
        module.load_state_dict(convert_to_tensors(store.read_arrays(path)[0]))
    except RuntimeError as error:
        raise AGLError(
            f"{path} holds weights of another architecture; use the config that it was trained with"
        ) from error

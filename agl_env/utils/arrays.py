"""Dispatch between NumPy arrays and torch tensors, without importing torch for NumPy inputs."""

import sys
from copy import copy
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from agl_env.errors import AGLError

if TYPE_CHECKING:
    import torch

type Array = Any  # a NumPy array, a NumPy scalar (one episode) or a torch tensor
type Device = str | torch.device


def get_namespace(array: Array) -> ModuleType:
    """Return `numpy` or `torch`, whichever defines the type of `array`."""
    return np if isinstance(array, np.ndarray | np.generic) else sys.modules["torch"]


def match_array_backend(array: Array, reference: Array) -> Array:
    """Return `array` as a tensor on the device of `reference`, or unchanged if that is NumPy."""
    xp = get_namespace(reference)
    return array if xp is np else xp.asarray(array, device=reference.device)


def convert_to_numpy(array: Array) -> np.ndarray:
    """Return `array` in host memory. For a CUDA tensor this synchronises with the device."""
    return np.asarray(array) if get_namespace(array) is np else array.cpu().numpy()


def copy_to_device[T](tables: T, device: Device) -> T:
    """Return a shallow copy of `tables` whose NumPy attributes are tensors on `device`.

    CPU tensors share memory with the arrays, and attributes that alias one array stay aliased.
    """
    import torch

    result, tensors = copy(tables), {}
    for name, value in vars(tables).items():
        if isinstance(value, np.ndarray):
            if id(value) not in tensors:
                tensors[id(value)] = torch.as_tensor(value, device=device)
            setattr(result, name, tensors[id(value)])
    return result


def is_host_device(device: torch.device) -> bool:
    """Return whether tensor values on `device` can be read without synchronisation."""
    return device.type == "cpu"


def is_integer_array(array: Array) -> bool:
    """Return whether the dtype of `array` is an integer type other than bool."""
    if (xp := get_namespace(array)) is np:
        return array.dtype.kind in "iu"
    return not (array.is_floating_point() or array.is_complex() or array.dtype == xp.bool)


def check_all(condition: Array, message: str) -> None:
    """Check that every element of `condition` is true, without synchronising with a GPU.

    Raises:
        AGLError: An element in host memory is false. On a GPU, a device-side assertion fails.
    """
    xp = get_namespace(condition)
    if xp is not np and not is_host_device(condition.device):
        xp._assert_async(condition.all(), message)
    elif not condition.all():
        raise AGLError(message)


def check_device(device: Device) -> torch.device:
    """Return `device` as a `torch.device`.

    Raises:
        AGLError: torch cannot allocate on `device`.
    """
    import torch

    try:
        return torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise AGLError(
            f"device {device!r} is not available to torch; use 'cpu', or 'cuda' with a CUDA GPU"
        ) from error

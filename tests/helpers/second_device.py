"""A simulated GPU, which detects a tensor on the wrong device on machines without one.

Tensors on "cpu:1" stay in host memory but follow CUDA's rules: they cannot be combined with host
tensors, and NumPy cannot read them. It does not model CUDA's kernels, precision or speed.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

NAME = "cpu:1"
CROSS_DEVICE_FUNCTIONS = {
    "copy_",
    "__set__",
    "_has_compatible_shallow_copy_type",
    "view_as",
    "expand_as",
}


def is_on_device(tensor):
    return getattr(tensor.untyped_storage(), "is_on_device", False)


def list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def mark_device(result, on_device):
    for tensor in list_tensors(result):
        tensor.untyped_storage().is_on_device = on_device
    return result


def get_destination(name, args, kwargs):
    """Return whether a call requests the second device (True), the host (False) or neither."""
    for argument in (kwargs.get("device"), *(args[1:] if name == "to" else ())):
        if isinstance(argument, Tensor):
            return is_on_device(argument)
        if isinstance(argument, str | torch.device):
            return str(argument) == NAME
    return False if name == "cpu" else None


class SecondDevice(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name == "_parse_to":
            return function(*args, **kwargs)
        inputs = list_tensors([args, kwargs])
        on_device = any(map(is_on_device, inputs))
        if on_device and function == Tensor.device.__get__:
            return torch.device(NAME)
        if on_device and name in ("numpy", "__array__"):
            raise TypeError("NumPy cannot read a tensor on the second device")
        if (destination := get_destination(name, args, kwargs)) is not None:
            result = function(*args, **kwargs)
            is_copy = name in ("to", "cpu", "as_tensor", "asarray") and destination != on_device
            return mark_device(result.clone() if is_copy else result, destination)
        # As on CUDA, indices and scalars may be on the host.
        if name in ("__getitem__", "__setitem__"):
            inputs = [args[0]] + (list_tensors(args[2:]) if not is_on_device(args[0]) else [])
        stays_on_device = on_device and name not in CROSS_DEVICE_FUNCTIONS
        if stays_on_device and any(x.ndim and not is_on_device(x) for x in inputs):
            raise RuntimeError(f"{name} got tensors on two devices")
        result = function(*args, **kwargs)
        return mark_device(result, True) if stays_on_device else result

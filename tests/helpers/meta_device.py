"""Detect host synchronisation and host-to-device copies without a GPU.

Tensors on the meta device are fake: they have shapes but no values, so reading one on the host, or
an operation whose output shape depends on values, raises an exception.
"""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

META = torch.device("meta")
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


class ForbidHostData(TorchDispatchMode):
    """Also fail on any operation that reads a host tensor or wraps host data in a tensor."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        reads_host = any(x.device != META and x.ndim for x in tensors)
        if reads_host or function is torch.ops.aten.lift_fresh.default:
            raise RuntimeError(f"{function} copies host data to the device")
        return function(*args, **(kwargs or {}))


class ForbidCudaSync:
    """Make CUDA raise an exception on a synchronising call."""

    def __enter__(self):
        torch.cuda.set_sync_debug_mode("error")

    def __exit__(self, *exception):
        torch.cuda.set_sync_debug_mode("default")


# Parameters `device, guard`: code that runs under `guard()` must stay on `device`.
GUARDED_DEVICES = [
    pytest.param(META, ForbidHostData, id="meta"),
    pytest.param(torch.device("cuda"), ForbidCudaSync, id="cuda", marks=requires_cuda),
]

"""Device and precision selection."""

import torch
from torch import nn

from agl_env.errors import AGLError

LARGE_WEIGHT_SIZE = 1 << 16  # elements; a Transformer has such a matrix from a width of 128
CPU = torch.device("cpu")
BF16_CPU_CAPABILITIES = ("avx512_bf16", "amx_bf16", "bf16")  # the last is ARM's


def select_device(name: str | torch.device = "auto") -> torch.device:
    """Resolve "auto", "cpu", "cuda" or "cuda:N".

    Raises:
        AGLError: If `name` is none of these, or torch does not see that GPU.
    """
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = str(name).partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdigit():
        raise AGLError(f"unknown device {name!r}; choose auto, cpu, cuda or cuda:N")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise AGLError(f"device {name} is not available to torch here; use --device cpu")
    return torch.device(name)


def has_fast_bf16(device: torch.device) -> bool:
    """Return whether `device` multiplies bf16 natively; emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if not hasattr(torch.cpu, "get_capabilities"):
        return torch.cpu._is_avx512_bf16_supported()
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in BF16_CPU_CAPABILITIES)


def benefits_from_bf16(model: nn.Module, device: torch.device) -> bool:
    """Return whether bf16 is faster for `model`. On a CPU, conversion dominates a small model."""
    is_large = any(weight.numel() >= LARGE_WEIGHT_SIZE for weight in model.parameters())
    return has_fast_bf16(device) and (is_large or device.type == "cuda")


def autocast(device: torch.device, enabled: bool = True) -> torch.autocast:
    """Return a bf16 autocast context, which is disabled where `device` lacks fast bf16."""
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled and has_fast_bf16(device))

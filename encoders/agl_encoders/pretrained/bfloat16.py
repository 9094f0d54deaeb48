"""Autocast for a frozen network, with the weights of its linear layers converted once.

Plain autocast converts each weight on each call, and a CPU then reorders it for its kernel. For
one query, or one generated token, that takes longer than the arithmetic.
"""

from collections.abc import Callable, Generator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from agl_env.training.devices import autocast

type LinearFunction = Callable[[Tensor], Tensor]


def _build_linear_function(layer: nn.Linear) -> LinearFunction:
    weight = layer.weight.detach().bfloat16()
    bias = None if layer.bias is None else layer.bias.detach().bfloat16()
    packed_function = _pack_for_mkldnn(weight, bias) if weight.device.type == "cpu" else None
    return packed_function or partial(nn.functional.linear, weight=weight, bias=bias)


def _pack_for_mkldnn(weight: Tensor, bias: Tensor | None) -> LinearFunction | None:
    """Use the operators that torch.compile applies to frozen weights, without compiling.

    They are private, so a torch build may lack them or change their signatures: then return None.
    """
    operators = torch.ops.mkldnn
    try:
        if not operators._is_mkldnn_bf16_supported():
            return None
        packed_weight = operators._reorder_linear_weight(weight)

        def apply_linear(x: Tensor) -> Tensor:
            return operators._linear_pointwise(x.bfloat16(), packed_weight, bias, "none", [], "")

        apply_linear(weight[:1])
    except AttributeError, RuntimeError:
        return None
    return apply_linear


class BFloat16WeightCache:
    """Keeps a bf16 copy of the weights of each frozen `nn.Linear` in `network`."""

    def __init__(self, network: nn.Module) -> None:
        # Subclasses are excluded, because their `forward` may use the weight in another way.
        self.layers = [layer for layer in network.modules() if type(layer) is nn.Linear]
        self.entries: dict[nn.Linear, tuple[object, LinearFunction]] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"entries": {}}  # packed weights cannot be pickled

    def _apply_layer(self, layer: nn.Linear, x: Tensor) -> Tensor:
        key = layer.weight._version, x.device  # loading a checkpoint increments the version
        if layer not in self.entries or self.entries[layer][0] != key:
            self.entries[layer] = key, _build_linear_function(layer)
        return self.entries[layer][1](x)

    @contextmanager
    def autocast(self, device: torch.device) -> Generator[None]:
        """Run inference in bf16 if `device` has native support; restore the network on exit."""
        with autocast(device):
            layers = self.layers if torch.is_autocast_enabled(device.type) else []
            frozen = [layer for layer in layers if not layer.weight.requires_grad]
            # Evict trainable layers: a fused optimizer does not increment the version.
            self.entries = {layer: self.entries[layer] for layer in frozen if layer in self.entries}
            for layer in frozen:
                vars(layer)["forward"] = partial(self._apply_layer, layer)
            try:
                yield
            finally:
                for layer in frozen:
                    del vars(layer)["forward"]

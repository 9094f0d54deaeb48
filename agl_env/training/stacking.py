"""Stack the weights of T modules on a leading dimension, so that one pass serves T trials.

A stacked module takes the T trials' batches concatenated along dimension 0: rows [t * N, t * N + N)
use the weights of trial t. Only the layers that hold weights are replaced, so the `forward` of the
original class runs unchanged.
"""

from collections.abc import Iterable, Sequence
from copy import copy
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class StackedLayer(nn.Module):
    """Holds each parameter and persistent buffer of T layers as one tensor [T, ...]."""

    def __init__(self, layers: Sequence[Any]) -> None:
        super().__init__()
        self.trial_count = len(layers)
        for name, first in layers[0].state_dict(keep_vars=True).items():
            stacked = torch.stack([getattr(layer, name).detach() for layer in layers])
            if isinstance(first, nn.Parameter):
                self.register_parameter(name, nn.Parameter(stacked, first.requires_grad))
            else:
                self.register_buffer(name, stacked)

    def group_rows(self, x: Tensor) -> Tensor:
        """[T * N, ..., D] -> [T, rows, D]."""
        return x.reshape(self.trial_count, -1, x.shape[-1])


class StackedLinear(StackedLayer):
    weight: Tensor
    bias: Tensor

    def forward(self, x: Tensor) -> Tensor:
        y = torch.bmm(self.group_rows(x), self.weight.mT)
        if hasattr(self, "bias"):
            y = y.add_(self.bias[:, None])
        return y.view(*x.shape[:-1], -1)


class StackedLayerNorm(StackedLayer):
    weight: Tensor
    bias: Tensor

    def __init__(self, layers: Sequence[nn.LayerNorm]) -> None:
        super().__init__(layers)
        self.eps = layers[0].eps

    def forward(self, x: Tensor) -> Tensor:
        normalised = self.group_rows(F.layer_norm(x, x.shape[-1:], eps=self.eps))
        return torch.addcmul(self.bias[:, None], normalised, self.weight[:, None]).view(x.shape)


class StackedEmbedding(StackedLayer):
    weight: Tensor

    def forward(self, index: Tensor) -> Tensor:
        # A product with one-hot rows, because the gradient of a gather is not deterministic.
        one_hot = index[..., None] == torch.arange(self.weight.shape[1], device=index.device)
        rows = self.group_rows(one_hot.to(self.weight.dtype))
        return torch.bmm(rows, self.weight).view(*index.shape, -1)


STACKED_LAYERS: dict[type[nn.Module], type[StackedLayer]] = {
    nn.Linear: StackedLinear,
    nn.LayerNorm: StackedLayerNorm,
    nn.Embedding: StackedEmbedding,
}


def stack_modules[M: nn.Module](modules: Sequence[M]) -> M:
    """Return one module that computes `modules` side by side; for a single one, that module.

    Raises:
        TypeError: If a layer holds weights and is not in `STACKED_LAYERS`.
    """
    first = modules[0]
    if len(modules) == 1:
        return first
    if type(first) in STACKED_LAYERS:
        return cast(M, STACKED_LAYERS[type(first)](modules))
    if any("." not in name for name in first.state_dict()):
        raise TypeError(f"{type(first).__name__} holds weights and has no stacked form")
    stacked = copy(first)
    stacked._modules = {
        name: stack_modules([module.get_submodule(name) for module in modules])
        for name, _ in first.named_children()
    }
    return stacked


def share_weights(stacked: nn.Module, modules: Sequence[nn.Module]) -> None:
    """Make each module's weights views of its slice of `stacked`, for per-trial checkpoints."""
    if len(modules) > 1:
        tensors = stacked.state_dict()
        for trial, module in enumerate(modules):
            for name, tensor in module.state_dict(keep_vars=True).items():
                tensor.data = tensors[name][trial]


def clip_gradient_norms(parameters: Iterable[Tensor], max_norm: float, trial_count: int) -> None:
    """Clip the gradient norm of each trial in the parameters of `stack_modules`."""
    if trial_count == 1:
        nn.utils.clip_grad_norm_(parameters, max_norm)
        return
    gradients = [p.grad for p in parameters if p.grad is not None]
    norms = torch.cat([gradient.flatten(1) for gradient in gradients], 1).norm(dim=1)
    scale = (max_norm / (norms + 1e-6)).clamp(max=1)
    for gradient in gradients:
        gradient.mul_(scale.view(-1, *[1] * (gradient.ndim - 1)))


class OptimizerSlice:
    """One trial's part of the state of an optimizer over stacked parameters, for its checkpoint."""

    def __init__(self, optimizer: torch.optim.Optimizer, trial: int) -> None:
        self.optimizer, self.trial = optimizer, trial
        self.parameters = [p for group in optimizer.param_groups for p in group["params"]]

    def state_dict(self) -> dict[str, Any]:
        state = {
            index: {name: v[self.trial] if v.ndim else v for name, v in moments.items()}
            for index, parameter in enumerate(self.parameters)
            if (moments := self.optimizer.state.get(parameter))
        }
        return {"state": state}

    def load_state_dict(self, state_dict: dict[str, Any], /) -> None:
        for index, moments in state_dict["state"].items():
            parameter = self.parameters[index]
            state = self.optimizer.state[parameter]
            for name, value in moments.items():
                if value.ndim:
                    state.setdefault(name, torch.zeros_like(parameter))[self.trial].copy_(value)
                else:  # the step count, which a cohort has in common
                    state[name] = value.to(parameter.device)

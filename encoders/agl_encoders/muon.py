"""Muon: momentum with an orthogonalised update. In short trainings it outperforms Adam."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

WEIGHT_DECAY = 0.15
VECTOR_LR_FACTOR = 0.2  # for biases and scales, which take Adam's update
# Stored in checkpoints.
MOMENTUM_KEY, SQUARE_KEY = "momentum", "square"


def _orthogonalize(matrix: Tensor) -> Tensor:
    """Move every singular value to about 1, by five Newton-Schulz iterations."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if is_tall else matrix) / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.T * (matrix.shape[0] / matrix.shape[1]) ** 0.5 if is_tall else x


class Muon(torch.optim.Optimizer):
    """Muon in float32, for parameters of any rank.

    `torch.optim.Muon` accepts matrices only and computes in bf16, which many CPUs emulate slowly.

    Args:
        parameters: One parameter group.
        lr: The learning rate. Set the group's "lr" to a 0-d tensor on the parameters' device to
            capture `step` in a CUDA graph, after one eager step has created the state.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        lr = group["lr"]
        # A tensor passed as `alpha` or `value` would be read on the host.
        tensor_lr, scalar_lr = (lr, 1.0) if isinstance(lr, Tensor) else (1.0, lr)
        decay = 1 - lr * WEIGHT_DECAY
        for weight in group["params"]:
            if (gradient := weight.grad) is None:
                continue
            state = self.state[weight]
            if not state:
                state[MOMENTUM_KEY] = torch.zeros_like(weight)
                if weight.ndim <= 1:
                    state[SQUARE_KEY] = gradient**2
            momentum = state[MOMENTUM_KEY].lerp_(gradient, 0.1)
            if weight.ndim > 1:
                update = _orthogonalize(gradient.lerp(momentum, 0.9).flatten(1)) * tensor_lr
                weight.mul_(decay).sub_(update.reshape(weight.shape), alpha=scalar_lr)
            else:
                deviation = state[SQUARE_KEY].lerp_(gradient**2, 0.02).sqrt() + 1e-8
                weight.addcdiv_(
                    momentum * tensor_lr, deviation, value=-scalar_lr * VECTOR_LR_FACTOR
                )

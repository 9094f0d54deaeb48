"""Adam for a stack of trials, each with its own learning rate, clipping and early stop."""

from typing import Any

import torch
from torch import Tensor, nn

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-5  # SB3's


class StackedAdam:
    """Keeps all parameters of `module` in one tensor [T, P], so a step is a few kernels.

    Args:
        module: The result of `stack_modules`. Its parameters become views of that tensor.
        trial_count: T.
    """

    def __init__(self, module: nn.Module, trial_count: int) -> None:
        self.parameters = list(module.parameters())
        self.weights = self._flatten_tensors(
            [parameter.detach() for parameter in self.parameters], trial_count
        )
        self.shapes = [p.shape[trial_count > 1 :] for p in self.parameters]
        self.sizes = [shape.numel() for shape in self.shapes]
        for parameter, view in zip(self.parameters, self.weights.split(self.sizes, 1), strict=True):
            parameter.data = view.view(parameter.shape)
        self.exp_avg, self.exp_avg_sq = (
            torch.zeros_like(self.weights),
            torch.zeros_like(self.weights),
        )
        self.step_count = self.weights.new_zeros(trial_count, 1)

    @staticmethod
    def _flatten_tensors(tensors: Any, trial_count: int) -> Tensor:
        return torch.cat([tensor.reshape(trial_count, -1) for tensor in tensors], 1)

    def step(self, loss: Tensor, lr: Tensor, max_norm: Tensor, active: Tensor) -> None:
        """Descend `loss`. The other arguments are [T, 1]; an inactive trial stays unchanged."""
        gradient = self._flatten_tensors(
            torch.autograd.grad(loss, self.parameters), len(self.weights)
        )
        scale = (max_norm / (gradient.norm(dim=1, keepdim=True) + 1e-6)).clamp(max=1)
        gradient = torch.where(active, gradient * scale, 0)
        self.step_count += active
        self.exp_avg.lerp_(gradient, active * (1 - BETA_1))
        self.exp_avg_sq.lerp_(gradient.square(), active * (1 - BETA_2))
        t = self.step_count.clamp(min=1)
        denominator = (self.exp_avg_sq / (1 - BETA_2**t)).sqrt_().add_(EPSILON)
        self.weights.addcdiv_(self.exp_avg * (active * lr / (BETA_1**t - 1)), denominator)


class StackedAdamSlice:
    """One trial's state of a `StackedAdam`, in the format of `torch.optim.Adam`."""

    def __init__(self, optimizer: StackedAdam, trial: int) -> None:
        self.state = {
            index: {
                "step": optimizer.step_count[trial, 0],
                "exp_avg": mean.view(shape),
                "exp_avg_sq": square.view(shape),
            }
            for index, (shape, mean, square) in enumerate(
                zip(
                    optimizer.shapes,
                    optimizer.exp_avg[trial].split(optimizer.sizes),
                    optimizer.exp_avg_sq[trial].split(optimizer.sizes),
                    strict=True,
                )
            )
        }

    def state_dict(self) -> dict[str, Any]:
        return {"state": self.state}

    def load_state_dict(self, state_dict: dict[str, Any], /) -> None:
        for index, moments in state_dict["state"].items():
            for name, value in moments.items():
                self.state[index][name].copy_(value.view_as(self.state[index][name]))

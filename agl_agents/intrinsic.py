"""Intrinsic reward terms with their own weights. They use only the public interface of a term."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from agl_env import Transition

INPUT_CLIP = 5.0  # standard deviations


def _create_mlp(in_features: int, hidden: int, out_features: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(in_features, hidden), nn.ReLU(), nn.Linear(hidden, out_features))


class RunningMean(nn.Module):
    """The mean [size] of all rows that `add_rows` has received."""

    total: Tensor
    count: Tensor

    def __init__(self, *size: int) -> None:
        super().__init__()
        self.register_buffer("total", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))

    def add_rows(self, rows: Tensor) -> Tensor:
        """Include `rows` [N, size], and return the mean."""
        self.total += rows.sum(0, dtype=torch.float64)
        self.count += len(rows)
        return self()

    def forward(self) -> Tensor:
        return self.total / self.count


class PatchNormaliser(nn.Module):
    """Standardises patch features [N, size] by their running statistics."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.mean, self.mean_square = RunningMean(size), RunningMean(size)

    def forward(self, observation: Mapping[str, Tensor], update: bool = False) -> Tensor:
        x = observation["patch"].double()
        if update:
            self.mean.add_rows(x)
            self.mean_square.add_rows(x.square())
        std = (self.mean_square() - self.mean().square()).clamp(min=1e-12).sqrt()
        return ((x - self.mean()) / std).clamp(-INPUT_CLIP, INPUT_CLIP).float()


class RND(nn.Module):
    """Random network distillation (Burda et al., 2019) on the next patch's features.

    The reward is `weight` times the predictor's error, divided by the running mean of that error.

    Args:
        sizes: The observation widths, which the learner provides.
        weight: The mean reward.
        width: The hidden and output width of both networks.
        lr: The predictor's learning rate.
    """

    def __init__(
        self, sizes: Mapping[str, int], weight: float = 0.05, width: int = 64, lr: float = 1e-3
    ) -> None:
        super().__init__()
        self.weight, self.mean_error = weight, RunningMean()
        self.normalise = PatchNormaliser(sizes["patch"])
        self.target = _create_mlp(sizes["patch"], width, width).requires_grad_(False)
        self.predictor = _create_mlp(sizes["patch"], width, width)
        self.optimizer = torch.optim.Adam(self.predictor.parameters(), lr)

    def _compute_error(self, x: Tensor) -> Tensor:
        return (self.predictor(x) - self.target(x)).square().mean(1)

    def forward(self, transition: Transition) -> Tensor:
        error = self._compute_error(self.normalise(transition.next_observation, update=True))
        self.logged = {"error": error}
        return self.weight * error / self.mean_error.add_rows(error)

    def update(self, transitions: Transition) -> None:
        self.optimizer.zero_grad()
        self._compute_error(self.normalise(transitions.next_observation)).mean().backward()
        self.optimizer.step()


class ICM(nn.Module):
    """The intrinsic curiosity module (Pathak et al., 2017) on patch features.

    The reward is `weight` times the forward model's error, divided by its running mean.

    Args:
        sizes: The observation widths, which the learner provides.
        weight: The mean reward.
        width: The width of the embedding phi and of the hidden layers.
        lr: The learning rate.
        beta: The forward loss's share of the total loss.
    """

    def __init__(
        self,
        sizes: Mapping[str, int],
        weight: float = 0.05,
        width: int = 64,
        lr: float = 1e-3,
        beta: float = 0.2,
    ) -> None:
        super().__init__()
        self.weight, self.beta, self.mean_error = weight, beta, RunningMean()
        self.normalise = PatchNormaliser(sizes["patch"])
        self.embed = _create_mlp(sizes["patch"], width, width)
        self.embed_action = nn.Embedding(sizes["action"], width)
        self.forward_model = _create_mlp(2 * width, width, width)
        self.inverse_model = _create_mlp(2 * width, width, sizes["action"])
        self.optimizer = torch.optim.Adam(self.parameters(), lr)

    def _compute_predictions(self, transition: Transition, update: bool) -> tuple[Tensor, Tensor]:
        """The forward model's error [N], and the inverse model's logits [N, actions]."""
        next_phi = self.embed(self.normalise(transition.next_observation, update))
        phi = self.embed(self.normalise(transition.observation))
        inputs = torch.cat([phi.detach(), self.embed_action(transition.action)], 1)
        error = (self.forward_model(inputs) - next_phi.detach()).square().mean(1)
        return error, self.inverse_model(torch.cat([phi, next_phi], 1))

    def forward(self, transition: Transition) -> Tensor:
        error = self._compute_predictions(transition, update=True)[0]
        self.logged = {"error": error}
        return self.weight * error / self.mean_error.add_rows(error)

    def update(self, transitions: Transition) -> None:
        error, logits = self._compute_predictions(transitions, update=False)
        inverse_loss = F.cross_entropy(logits, transitions.action)
        self.optimizer.zero_grad()
        (self.beta * error.mean() + (1 - self.beta) * inverse_loss).backward()
        self.optimizer.step()


class Count(nn.Module):
    """`weight` / sqrt(n), for the visit count n of the next patch's SimHash (Tang et al., 2017).

    Args:
        sizes: The observation widths, which the learner provides.
        weight: The reward of a first visit.
        bits: The length of the hash, from 1 to 24.
    """

    projection: Tensor
    counts: Tensor

    def __init__(self, sizes: Mapping[str, int], weight: float = 0.2, bits: int = 16) -> None:
        super().__init__()
        if not 1 <= bits <= 24:
            raise ValueError(f"bits must be from 1 to 24, got {bits}")
        self.weight, self.normalise = weight, PatchNormaliser(sizes["patch"])
        self.register_buffer("projection", torch.randn(sizes["patch"], bits))
        self.register_buffer("counts", torch.zeros(1 << bits, dtype=torch.long))

    def forward(self, transition: Transition) -> Tensor:
        signs = self.normalise(transition.next_observation, update=True) @ self.projection > 0
        code = (signs.long() << torch.arange(signs.shape[1], device=signs.device)).sum(1)
        self.counts.index_add_(0, code, torch.ones_like(code))
        return self.weight * self.counts[code].rsqrt()

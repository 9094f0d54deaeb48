"""Input layers: standardised features and a sinusoidal code of the cell."""

import math

import torch
from torch import Tensor, nn

from agl_agents.agent import Observations
from agl_env.core.simulator import SearchSimulator
from agl_env.training.stacking import STACKED_LAYERS, StackedLayer
from agl_env.training.stage import TrainingStage

FREQUENCY_COUNT = 4
POSITION_CODE_SIZE = 4 * FREQUENCY_COUNT
SCALE_SAMPLE_SIZE = 8192


class PositionCode(nn.Module):
    """Maps positions [..., 2] in [0, 1] to sinusoids [..., POSITION_CODE_SIZE] of unit mean square.

    The lowest frequency has half a period across the grid, so every cell has a distinct code.
    Between the cells of the training grid the code is interpolated: exact sinusoids would be out
    of distribution there, which costs about 0.1 SR on larger grids.
    """

    table: Tensor  # [K, 2, FREQUENCY_COUNT]: the sines and cosines of each row or column

    def __init__(self, grid_size: int) -> None:
        super().__init__()
        position = torch.arange(grid_size) / (grid_size - 1)
        angle = position[:, None] * (math.pi * torch.arange(1, FREQUENCY_COUNT + 1))
        table = math.sqrt(2) * torch.stack([angle.sin(), angle.cos()], 1)
        self.register_buffer("table", table, persistent=False)

    def forward(self, position: Tensor) -> Tensor:
        coordinate = position * (len(self.table) - 1)
        lower = coordinate.long().clip(max=len(self.table) - 2)
        code = self.table[lower].lerp(self.table[lower + 1], (coordinate - lower)[..., None, None])
        return code.transpose(-3, -2).flatten(-3)


def sample_observations(simulator: SearchSimulator, stage: TrainingStage) -> Observations:
    """Return the first observations of random episodes, for `Standardise.fit`."""
    return simulator.get_observation(simulator.sample_state(stage.reseed(), SCALE_SAMPLE_SIZE))


class Standardise(nn.Module):
    """Centres and scales features [..., size], so that one setting suits every encoder."""

    mean: Tensor
    scale: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))

    def fit(self, sample: Tensor) -> None:
        """Take the statistics of `sample` [N, size]."""
        std = sample.float().std(0)
        self.mean.copy_(sample.float().mean(0))
        # The minimum keeps a nearly constant feature bounded on other data.
        self.scale.copy_(std.clip(min=0.1 * float(std.mean()) or 1.0))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.scale


class StackedStandardise(StackedLayer):
    mean: Tensor
    scale: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return ((self.group_rows(x) - self.mean[:, None]) / self.scale[:, None]).view(x.shape)


STACKED_LAYERS[Standardise] = StackedStandardise

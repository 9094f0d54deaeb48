"""A GRU as the history encoder's sequence model."""

import torch
from torch import Tensor, nn

from agl_agents.history.sequence_model import SequenceModel, overwrite_rows
from agl_agents.settings import HistorySettings


class GRULayer(nn.Module):
    """The equations of `nn.GRU` on linear layers, which trials can stack."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.input_gates = nn.Linear(width, 3 * width)
        self.hidden_gates = nn.Linear(width, 3 * width)

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        """Map inputs [N, t, W] and the initial hidden state [N, W] to hidden states [N, t, W]."""
        states = []
        for gates in self.input_gates(x).unbind(1):
            (x_r, x_z, x_n), (h_r, h_z, h_n) = gates.chunk(3, 1), self.hidden_gates(h).chunk(3, 1)
            r, z = (x_r + h_r).sigmoid(), (x_z + h_z).sigmoid()
            h = (1 - z) * (x_n + r * h_n).tanh() + z * h
            states.append(h)
        return torch.stack(states, 1)


class GRU(SequenceModel):
    """`history.layers` residual GRU layers of `history.width`. Its cache is [N, layers, W]."""

    def __init__(self, settings: HistorySettings) -> None:
        super().__init__()
        self.layers = nn.ModuleList(GRULayer(settings.width) for _ in range(settings.layers))
        self.norm = nn.LayerNorm(settings.width)

    def _run_layers(self, x: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        final = []
        for layer, h in zip(self.layers, hidden.unbind(1), strict=True):
            states = layer(x, h)
            final.append(states[:, -1])
            x = x + states
        return self.norm(x), torch.stack(final, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.encode_prefix(x)[0]

    def create_cache(self, count: int, capacity: int, width: int) -> Tensor:
        return self.norm.weight.new_zeros(count, len(self.layers), width)

    def encode_prefix(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._run_layers(x, self.create_cache(*x.shape))

    def restart_episodes(self, cache: Tensor, prefix: Tensor, mask: Tensor) -> None:
        overwrite_rows(cache, prefix, mask)

    def append_tokens(self, x: Tensor, cache: Tensor) -> Tensor:
        states, hidden = self._run_layers(x, cache)
        cache.copy_(hidden)
        return states

"""A causal Transformer with multi-query attention and a KV cache.

Order enters through ALiBi, an attention bias that is linear in the distance between tokens. No
weight depends on the context length, so a model trained at one budget runs at any other.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from agl_agents.history.sequence_model import SequenceModel, overwrite_rows
from agl_agents.settings import HistorySettings

MAX_ATTENTION_BATCH = 65_535  # the limit of CUDA's attention kernels
CUDA_KEY_ALIGNMENT = 8  # they copy a bias whose rows are not a multiple of this


@dataclass
class KVCache:
    """The keys and values of N sequences of different lengths. All updates are in place."""

    kv: Tensor  # [layers, N, capacity, 2 * head]
    length: Tensor  # [N]; later entries are stale, and masked
    bias: Tensor  # [capacity, heads, capacity]: the attention bias of each query position


def _compute_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    if len(query) <= MAX_ATTENTION_BATCH:
        return F.scaled_dot_product_attention(query, key, value, bias)
    inputs = (query, key, value, bias.expand(len(query), -1, -1, -1))
    chunks = zip(*(tensor.split(MAX_ATTENTION_BATCH) for tensor in inputs), strict=True)
    return torch.cat([_compute_attention(*chunk) for chunk in chunks])


class TransformerBlock(nn.Module):
    def __init__(self, settings: HistorySettings) -> None:
        super().__init__()
        width = settings.width
        self.head_size = width // settings.heads
        self.norm_attention, self.norm_mlp = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv = nn.Linear(width, width + 2 * self.head_size)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, settings.mlp), nn.GELU(), nn.Linear(settings.mlp, width)
        )

    def forward(
        self, x: Tensor, bias: Tensor, past: Tensor | None = None, position: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the output [N, t, W] and the new keys and values [N, t, 2 * head].

        With `past` [N, capacity, 2 * head], those are written into it at `position` [N, t].
        """
        count, _, width = x.shape
        query, new_kv = self.qkv(self.norm_attention(x)).split([width, 2 * self.head_size], -1)
        kv = new_kv
        if past is not None and position is not None:
            kv = past.scatter_(1, position[..., None].expand_as(new_kv), new_kv)
        key, value = kv[:, None].chunk(2, -1)
        # With one key head, the query heads are additional queries.
        attended = _compute_attention(query.reshape(count, 1, -1, self.head_size), key, value, bias)
        x = x + self.out(attended.reshape(x.shape))
        return x + self.mlp(self.norm_mlp(x)), new_kv


class Transformer(SequenceModel):
    """The default sequence model. With its cache, a move costs two tokens at any length."""

    slopes: Tensor

    def __init__(self, settings: HistorySettings) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(TransformerBlock(settings) for _ in range(settings.layers))
        self.norm = nn.LayerNorm(settings.width)
        self.head_size = settings.width // settings.heads
        # From a head that attends mostly to the last token to one that is nearly uniform.
        self.register_buffer("slopes", 2 ** -torch.linspace(0, 8, settings.heads), persistent=False)

    def _compute_bias(self, length: int) -> Tensor:
        """[query, heads, key]."""
        position = torch.arange(length, device=self.slopes.device)
        offset = (position - position[:, None])[:, None]
        bias = (offset * self.slopes[:, None]).to(self.norm.weight.dtype)
        return bias.masked_fill(offset > 0, -torch.inf)

    def create_cache(self, count: int, capacity: int, width: int) -> KVCache:
        if self.slopes.is_cuda:
            capacity += -capacity % CUDA_KEY_ALIGNMENT
        kv = self.norm.weight.new_zeros(len(self.blocks), count, capacity, 2 * self.head_size)
        return KVCache(kv, kv.new_zeros(count, dtype=torch.long), self._compute_bias(capacity))

    def _run_blocks(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        bias, layer_kvs = self._compute_bias(x.shape[1]).flatten(0, 1)[None, None], []
        for block in self.blocks:
            x, kv = block(x, bias)
            layer_kvs.append(kv)
        return self.norm(x), layer_kvs

    def encode_prefix(self, x: Tensor) -> tuple[Tensor, Tensor]:
        states, layer_kvs = self._run_blocks(x)
        return states, torch.stack(layer_kvs, 1)

    def restart_episodes(self, cache: KVCache, prefix: Tensor, mask: Tensor) -> None:
        overwrite_rows(cache.kv[:, :, : prefix.shape[2]].transpose(0, 1), prefix, mask)
        cache.length.masked_fill_(mask, prefix.shape[2])

    def forward(self, x: Tensor) -> Tensor:
        return self._run_blocks(x)[0]

    def append_tokens(self, x: Tensor, cache: KVCache) -> Tensor:
        position = cache.length[:, None] + torch.arange(x.shape[1], device=x.device)
        bias = cache.bias.index_select(0, position.flatten()).view(len(x), 1, -1, len(cache.bias))
        for block, past in zip(self.blocks, cache.kv, strict=True):
            x = block(x, bias, past, position)[0]
        cache.length += x.shape[1]
        return self.norm(x)

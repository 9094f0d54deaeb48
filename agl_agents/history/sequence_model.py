"""The base class of the causal models that a history encoder can be built on."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass
class TokenCache:
    tokens: Tensor  # [N, capacity, W]
    length: Tensor  # [N]; later tokens are stale


class SequenceModel(nn.Module):
    """A causal map from tokens [N, t, W] to states [N, t, W], built from `HistorySettings`.

    A subclass needs only `forward`. The other methods run it on the whole history at each move;
    override them together to make a move cheaper. They update the cache in place.
    """

    def forward(self, x: Tensor) -> Tensor:
        """Return the states. State i must not depend on any token after i."""
        raise NotImplementedError

    def create_cache(self, count: int, capacity: int, width: int) -> Any:
        """Return an empty cache for `count` sequences of at most `capacity` tokens."""
        tokens = next(self.parameters()).new_zeros(count, capacity, width)
        return TokenCache(tokens, tokens.new_zeros(count, dtype=torch.long))

    def encode_prefix(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the states of the first tokens `x` [M, t, W], and their cache entries [M, ...]."""
        return self(x), x

    def restart_episodes(self, cache: Any, prefix: Tensor, mask: Tensor) -> None:
        """Where `mask` [N] is true, replace the sequence by the entry of `prefix` [N, ...]."""
        overwrite_rows(cache.tokens[:, : prefix.shape[1]], prefix, mask)
        cache.length.masked_fill_(mask, prefix.shape[1])

    def append_tokens(self, x: Tensor, cache: Any) -> Tensor:
        """Append the tokens `x` [N, t, W] to the sequences in `cache`, and return their states."""
        position = cache.length[:, None] + torch.arange(x.shape[1], device=x.device)
        index = position[..., None].expand_as(x)
        cache.length += x.shape[1]
        return self(cache.tokens.scatter_(1, index, x)).gather(1, index)


def overwrite_rows(target: Tensor, source: Tensor, mask: Tensor) -> None:
    """Copy the rows of `source` where `mask` [N] is true into `target`, with static shapes."""
    target.copy_(source.where(mask.view(-1, *[1] * (source.ndim - 1)), target))

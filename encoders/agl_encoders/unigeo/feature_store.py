"""A frozen network's features of many items, kept in the feature cache and read on demand."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import batched
from typing import Any

import numpy as np
import torch

from agl_env import store
from agl_env.errors import AGLError
from agl_env.features.cache import FeatureCache
from agl_env.utils.lru_cache import get_cached_array
from agl_env.utils.progress import track_progress

BATCH_SIZE = 16
SORT_WINDOW = 16 * BATCH_SIZE  # items that are sorted by length together, to reduce padding


class FeatureStore:
    """One feature array per item. Only recently read arrays stay in memory.

    Args:
        fingerprint: Identifies the network and its preprocessing.
        items: Image arrays or strings.
        compute: Maps a batch of items to their features. It runs only on cache misses.
        count: The number of items, for the progress bar.

    Raises:
        AGLError: `items` is empty, or `compute` returns non-finite features.
    """

    def __init__(
        self,
        fingerprint: str,
        items: Iterable[Any],
        compute: Callable[[list[Any]], Iterable[np.ndarray]],
        count: int | None = None,
    ) -> None:
        self.cache = FeatureCache(fingerprint)
        self.keys: list[str] = []
        progress = track_progress(items, fingerprint.partition("-")[0], count)
        for window in batched(progress, SORT_WINDOW):
            keys = [_compute_key(item) for item in window]
            self.keys += keys
            items_by_key = dict(zip(keys, window, strict=True))
            missing = [key for key in items_by_key if self.cache.read(key) is None]
            missing.sort(key=lambda key: len(items_by_key[key]))
            for batch in batched(missing, BATCH_SIZE):
                features = compute([items_by_key[key] for key in batch])
                for key, row in zip(batch, features, strict=True):
                    self.cache.write(key, row)
        if not self.keys:
            raise AGLError("expected at least one image or text to encode, got none")

    def __len__(self) -> int:
        return len(self.keys)

    def read_rows(self, indices: Iterable[Any] | None = None) -> list[np.ndarray]:
        """Return the features of the items at `indices`; by default, of all items."""
        keys = self.keys if indices is None else [self.keys[index] for index in indices]
        prefix = "feature_row", self.cache.fingerprint
        return [get_cached_array((*prefix, key), partial(self._read_entry, key)) for key in keys]

    def read_tensor(self, indices: Iterable[Any], device: torch.device) -> torch.Tensor:
        """Stack the equally shaped features at `indices` as float32 on `device`."""
        return torch.from_numpy(np.stack(self.read_rows(indices))).to(device).float()

    def split_indices(self, size: int) -> list[range]:
        """Split the item indices into consecutive ranges of at most `size`."""
        return [range(len(self))[start : start + size] for start in range(0, len(self), size)]

    def _read_entry(self, key: str) -> np.ndarray:
        if (features := self.cache.read(key)) is None:
            raise AGLError(
                f"an entry of the cache {store.get_cache_directory()} was deleted or damaged "
                "while in use; run the command again"
            )
        return features


def _compute_key(item: np.ndarray | str) -> str:
    if isinstance(item, np.ndarray):
        return store.compute_array_digest(item)
    return store.compute_digest(item)

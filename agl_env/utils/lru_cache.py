"""The process-wide cache of decoded arrays, bounded by one byte limit."""

import os
from collections.abc import Callable, Hashable
from operator import itemgetter
from threading import Condition

import numpy as np
from cachetools import LRUCache, cached

MAX_BYTES = 2 << 30
STREAMING_WEIGHT = 8


class SharedArrayCache:
    """A thread-safe LRU cache. Concurrent requests for one key share one computation.

    An array larger than `max_bytes` evicts every other entry and is kept, so that the tiles of a
    large image still decode it once.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.clear()

    def clear(self) -> None:
        """Drop every entry, and replace the lock, which a dead thread may hold after a fork."""
        entries: LRUCache = LRUCache(self.max_bytes, getsizeof=itemgetter(1))
        memoize = cached(entries, key=lambda key, *_: key, condition=Condition())
        self._get_entry = memoize(self._compute_entry)

    def get_array(
        self, key: Hashable, compute: Callable[[], np.ndarray], *, streaming: bool = False
    ) -> np.ndarray:
        """Return the array cached under `key`, computing it on a miss.

        Args:
            key: Identifies the array. Start it with a namespace, as in `("image", digest)`.
            compute: Produces the array. An exception propagates and is not cached.
            streaming: Whether the array is reused only briefly, as in one pass over a dataset.
                It is charged `STREAMING_WEIGHT` times its size, so that such a pass occupies
                only that fraction of the limit.

        Returns:
            The shared array. Copy it before modifying it.
        """
        return self._get_entry(key, compute, streaming)[0]

    def _compute_entry(
        self, key: Hashable, compute: Callable[[], np.ndarray], streaming: bool
    ) -> tuple[np.ndarray, int]:
        """Return the array and the number of bytes that it is charged."""
        array = compute()
        charge = array.nbytes
        if streaming:  # capped, or the arrays derived from a large image would evict it
            charge = max(charge, min(charge * STREAMING_WEIGHT, self.max_bytes // 2))
        return array, min(charge, self.max_bytes)


_cache = SharedArrayCache(MAX_BYTES)
get_cached_array = _cache.get_array
if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_cache.clear)

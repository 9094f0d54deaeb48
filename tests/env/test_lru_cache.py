"""The shared array cache: eviction order, byte limit and concurrency."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest

from agl_env.utils.lru_cache import SharedArrayCache


def list_misses(cache, keys, size, **options):
    """Request an array of `size` bytes for each key; return the keys that were computed."""
    misses = []
    for key in keys:
        cache.get_array(key, lambda k=key: misses.append(k) or np.zeros(size, np.uint8), **options)
    return "".join(misses)


def test_least_recently_used_array_is_evicted_at_the_byte_limit():
    assert list_misses(SharedArrayCache(200), "abacab", 100) == "abcb"


def test_array_over_the_limit_is_kept_until_the_next_miss():
    assert list_misses(SharedArrayCache(200), "aaba", 300) == "aba"


def test_streaming_arrays_occupy_an_eighth_of_the_limit():
    assert list_misses(SharedArrayCache(1600), "ababca", 100, streaming=True) == "abca"


def test_small_streaming_array_does_not_evict_a_large_one():
    cache = SharedArrayCache(1600)
    list_misses(cache, "a", 400, streaming=True)
    list_misses(cache, "b", 10, streaming=True)
    assert list_misses(cache, "a", 400, streaming=True) == ""


def test_concurrent_requests_share_one_computation():
    cache, barrier = SharedArrayCache(1 << 30), Barrier(4)

    def request_array(_):
        barrier.wait()
        return cache.get_array("key", lambda: np.random.default_rng(0).random(1 << 20))

    with ThreadPoolExecutor(4) as pool:
        arrays = list(pool.map(request_array, range(4)))
    assert len({id(array) for array in arrays}) == 1


def test_failed_computation_is_not_cached():
    cache = SharedArrayCache(100)
    with pytest.raises(ZeroDivisionError):
        cache.get_array("a", lambda: 1 / 0)
    assert list_misses(cache, "a", 10) == "a"

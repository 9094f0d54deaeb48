import threading
from contextlib import closing

import numpy as np

from agl_encoders.piis.batches import BatchLoader
from agl_encoders.retrieval.datasets.cross_view import CrossViewSplit, RetrievalSample
from agl_encoders.retrieval.datasets.sampling import PairSampler, build_simulated_split
from agl_env.data.synthetic import Synthetic


def test_prefetching_does_not_change_the_batches_of_any_round():
    sampler = PairSampler(build_simulated_split("val", Synthetic().scenes("val", 2)[:2]))

    def load_rounds(prefetch_count):
        with closing(BatchLoader(sampler, 3, prefetch_count)) as loader:
            generators = [np.random.default_rng(seed) for seed in (0, 1)]
            return np.array([loader.load_batch(rng) for rng in generators for _ in range(3)])

    expected = load_rounds(0)
    assert expected.shape[:2] == (6, 6) and not np.array_equal(expected[0], expected[1])
    assert np.array_equal(load_rounds(4), expected)


def test_later_batches_are_read_before_they_are_requested():
    reads = threading.Semaphore(0)

    class CountedImage:
        def read(self):
            reads.release()
            return np.zeros((4, 4, 3), np.uint8)

    samples = [RetrievalSample(CountedImage(), place) for place in "ab"]
    sampler = PairSampler(CrossViewSplit("counted", *[samples] * 4, frozenset()))
    with closing(BatchLoader(sampler, 2, prefetch_count=2)) as loader:
        loader.load_batch(np.random.default_rng(0))
        assert all(reads.acquire(timeout=60) for _ in range(3 * 4))

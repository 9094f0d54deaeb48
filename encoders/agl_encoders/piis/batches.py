"""Augmented training batches, rendered ahead of the optimizer."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from agl_encoders.retrieval.datasets.cross_view import read_images
from agl_encoders.retrieval.datasets.sampling import PairSampler
from agl_env.data.augmentation import apply_symmetry
from agl_env.data.scene import ImageSource
from agl_env.interfaces import Items


class BatchLoader:
    """Samples batches on the calling thread, and decodes and renders them on worker threads.

    Random draws keep their order, so the batches of a generator do not depend on `prefetch_count`.

    Args:
        sampler: The source of pairs.
        batch_size: Pairs per batch.
        prefetch_count: The number of batches to prepare in advance.
    """

    def __init__(self, sampler: PairSampler, batch_size: int, prefetch_count: int = 0) -> None:
        self.sampler, self.batch_size, self.prefetch_count = sampler, batch_size, prefetch_count
        self._pool = ThreadPoolExecutor(max(1, prefetch_count))
        self._pending: deque[Future[Items]] = deque()
        self._rng: np.random.Generator | None = None

    def load_batch(self, rng: np.random.Generator) -> Items:
        """Return the next batch of `rng`: B drone images, then their B satellite images.

        The loader draws ahead, so `rng` must have no other consumer. Another generator, such as
        that of the next round, discards the prefetched batches.
        """
        if rng is not self._rng:
            self._rng = rng
            while self._pending:
                self._pending.pop().cancel()
        while len(self._pending) <= self.prefetch_count:
            self._pending.append(self._pool.submit(_render_batch, *self._sample_batch(rng)))
        return self._pending.popleft().result()

    def close(self) -> None:
        """Discard the prefetched batches and stop the worker threads."""
        self._pool.shutdown(cancel_futures=True)

    def _sample_batch(self, rng: np.random.Generator) -> tuple[list[ImageSource], list[int]]:
        drones, satellites = zip(*self.sampler.sample_pairs(rng, self.batch_size), strict=True)
        # A pair is mirrored together. Only the satellite image is rotated: a drone has any heading.
        mirrors = 4 * rng.integers(2, size=len(drones))
        symmetries = [*mirrors, *mirrors + rng.integers(4, size=len(drones))]
        return [sample.image for sample in drones + satellites], symmetries


def _render_batch(sources: Sequence[ImageSource], symmetries: Sequence[int]) -> Items:
    images = [apply_symmetry(*pair) for pair in zip(read_images(sources), symmetries, strict=True)]
    # One array takes one transfer and one resize on the device.
    return np.stack(images) if len({image.shape for image in images}) == 1 else images

"""Drone and satellite images of places, and the retrieval tasks between them."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from agl_encoders.retrieval.ranking import Matches, find_matches
from agl_env.data import oblique
from agl_env.data.oblique import Pose
from agl_env.data.scene import ImageSource, Scene, view_as_patches
from agl_env.features.cache import READER_THREAD_COUNT
from agl_env.store import compute_digest
from agl_env.utils.lru_cache import get_cached_array

CELL_DIGEST_PREFIX = "cell"  # part of stored cache keys
STREAM_CHUNK_SIZE = 64


@dataclass(frozen=True)
class CellImage:
    """One cell of a scene's lattice: the nadir patch, or a simulated view from `pose`."""

    source: ImageSource
    shape: tuple[int, int]
    cell: int
    pose: Pose | None = None

    def digest(self) -> str:
        """Return a digest of the cell's pixels."""
        camera = self.pose and (oblique.RENDERER_VERSION, *map(float, self.pose))
        source = self.source.digest()
        return compute_digest(CELL_DIGEST_PREFIX, source, self.shape, self.cell, camera)

    def read(self) -> np.ndarray:
        """Return the pixels, uint8 [h, w, 3]."""
        image = get_cached_array(("image", self.source.digest()), self.source.read)
        if self.pose:
            return oblique.render_view(image, self.shape, self.cell, self.pose)
        return view_as_patches(image, self.shape)[divmod(self.cell, self.shape[1])].copy()


def read_images(images: Iterable[ImageSource]) -> list[np.ndarray]:
    """Decode `images` in a thread pool, each to uint8 [h, w, 3]."""
    with ThreadPoolExecutor(READER_THREAD_COUNT) as pool:
        return list(pool.map(lambda image: image.read(), images))


def stream_images(images: Sequence[ImageSource]) -> Iterator[np.ndarray]:
    """Decode `images` lazily, `STREAM_CHUNK_SIZE` at a time."""
    for start in range(0, len(images), STREAM_CHUNK_SIZE):
        yield from read_images(images[start : start + STREAM_CHUNK_SIZE])


class RetrievalSample(NamedTuple):
    """A drone or satellite image of a place."""

    image: ImageSource
    place: str  # the ID of the geographic location
    pose: Pose | None = None
    height: int | None = None  # the flight height in metres, if the dataset reports by height


class RetrievalTask(NamedTuple):
    """The queries and the gallery of one direction at one flight height."""

    direction: str
    height: int | None
    queries: Sequence[RetrievalSample]
    gallery: Sequence[RetrievalSample]
    matches: Matches

    @property
    def kinds(self) -> tuple[str, str]:
        """The encoder input kinds of the queries and of the gallery."""
        return ("drone", "aerial") if self.direction.startswith("drone") else ("aerial", "drone")


@dataclass(frozen=True)
class CrossViewSplit:
    """One split of a cross-view dataset.

    Attributes:
        name: The dataset's name in results.
        drones: The drone gallery. Either gallery may hold places that have no query.
        satellites: The satellite gallery.
        drone_queries: The queries of drone-to-satellite retrieval.
        satellite_queries: The queries of satellite-to-drone retrieval.
        source_digests: Content digests, to compare with a model's `trained_on`.
        scenes: The scenes from which the views are simulated; empty for a benchmark.
    """

    name: str
    drones: Sequence[RetrievalSample]
    satellites: Sequence[RetrievalSample]
    drone_queries: Sequence[RetrievalSample]
    satellite_queries: Sequence[RetrievalSample]
    source_digests: frozenset[str]
    scenes: Sequence[Scene] = ()

    @property
    def label(self) -> str:
        """The value of the `data` column in results."""
        return f"{self.name} (simulated views)" if self.scenes else self.name

    @cached_property
    def content_digest(self) -> str:
        """A digest of the images, poses and matches, independent of file names."""
        place_indices: dict[str, int] = {}
        return compute_digest(
            [
                (
                    sample.image.digest(),
                    place_indices.setdefault(sample.place, len(place_indices)),
                    sample.pose and tuple(map(float, sample.pose)),
                    sample.height,
                )
                for samples in (
                    self.drones,
                    self.satellites,
                    self.drone_queries,
                    self.satellite_queries,
                )
                for sample in samples
            ]
        )

    def iterate_tasks(self) -> Iterator[RetrievalTask]:
        """Yield both retrieval directions at each flight height."""
        heights = {sample.height for sample in self.drone_queries}
        for height in sorted(heights, key=lambda value: value or 0):
            drone_queries, drones = (
                [sample for sample in samples if sample.height == height]
                for samples in (self.drone_queries, self.drones)
            )
            for direction, queries, gallery in (
                ("drone-to-satellite", drone_queries, self.satellites),
                ("satellite-to-drone", self.satellite_queries, drones),
            ):
                matches = find_matches([s.place for s in queries], [s.place for s in gallery])
                yield RetrievalTask(direction, height, queries, gallery, matches)

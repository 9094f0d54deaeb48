"""Open the `data` setting as drone and satellite images, and sample training pairs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from agl_encoders.retrieval.datasets import drone_benchmarks
from agl_encoders.retrieval.datasets.cross_view import CellImage, CrossViewSplit, RetrievalSample
from agl_encoders.retrieval.datasets.settings import RetrievalDataSettings
from agl_env.data import oblique
from agl_env.data.leakage.provenance import compute_source_digests
from agl_env.data.scene import Scene
from agl_env.errors import AGLError

CROSS_VIEW_LOADERS = {
    "university1652": drone_benchmarks.load_university1652,
    "sues200": drone_benchmarks.load_sues200,
}


def open_cross_view_split(source: RetrievalDataSettings, split: str) -> CrossViewSplit:
    """Open one split of a drone benchmark, or simulated views of a raster dataset.

    Raises:
        AGLError: The data cannot be read, or the split lacks drone or satellite queries.
    """
    name, root = source.resolve_benchmark(CROSS_VIEW_LOADERS)
    if root:
        dataset = CROSS_VIEW_LOADERS[name](root, split)
    else:
        dataset = build_simulated_split(*source.load_scenes(split))
    if not dataset.drone_queries or not dataset.satellite_queries:
        raise AGLError(
            f"the {split} split of {source.data} has no place with both drone and satellite images"
        )
    return dataset


def build_simulated_split(name: str, scenes: Sequence[Scene]) -> CrossViewSplit:
    """Make each cell a place. Drone views show the search image, satellites the cue image."""
    drones, satellites = [], []
    for scene in scenes:
        poses = oblique.generate_poses(scene.search.digest(), scene.shape[0] * scene.shape[1])
        for cell, pose in enumerate(poses):
            place = f"{scene.id}:{cell}"
            view = CellImage(scene.search, scene.shape, cell, pose)
            patch = CellImage(scene.aerial_image, scene.shape, cell)
            drones.append(RetrievalSample(view, place, pose))
            satellites.append(RetrievalSample(patch, place))
    digests = frozenset(digest for scene in scenes for digest in compute_source_digests(scene))
    return CrossViewSplit(name, drones, satellites, drones, satellites, digests, scenes)


class PairSampler:
    """Samples pairs of distinct places, since a repeated place would be a false negative.

    Raises:
        AGLError: `split` has fewer than 2 places.
    """

    def __init__(self, split: CrossViewSplit) -> None:
        drones = defaultdict(list)
        for sample in split.drones:
            drones[sample.place].append(sample)
        satellites = {sample.place: sample for sample in split.satellites if sample.place in drones}
        self.places = [(drones[place], satellite) for place, satellite in satellites.items()]
        if len(self.places) < 2:
            raise AGLError(
                f"a split of {split.name} has {len(self.places)} places; training needs at least 2"
            )

    def sample_pairs(
        self, rng: np.random.Generator, count: int
    ) -> list[tuple[RetrievalSample, RetrievalSample]]:
        """Sample up to `count` (drone, satellite) pairs. Simulated views get new random poses."""
        pairs = []
        for index in rng.choice(len(self.places), min(count, len(self.places)), replace=False):
            drones, satellite = self.places[index]
            drone = drones[rng.integers(len(drones))]
            if isinstance(drone.image, CellImage):
                pose = oblique.Pose.sample(rng)
                drone = RetrievalSample(replace(drone.image, pose=pose), drone.place, pose)
            pairs.append((drone, satellite))
        return pairs

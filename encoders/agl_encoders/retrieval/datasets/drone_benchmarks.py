"""Loaders of University-1652 (Zheng et al., 2020) and SUES-200 (Zhu et al., 2023)."""

from collections.abc import Collection, Sequence
from pathlib import Path

from agl_encoders.retrieval.datasets.cross_view import CrossViewSplit, RetrievalSample
from agl_encoders.retrieval.datasets.file_index import BenchmarkFileIndex, select_split_places
from agl_encoders.retrieval.datasets.kml import TourIndex
from agl_env.data.io import files

# The official training places of SUES-200. The other 80 are the queries.
SUES_TRAIN_RANGES = (
    "1-7 9-11 13 15-16 20-21 24-34 36-37 39 43-45 51 55-58 60 64 66-67 69-70 73-74 76-77 80-82 "
    "84-91 94 96-97 100-106 113 116 118-120 123 125-127 129 132 134 137 139 141-142 145-149 "
    "151-152 155-160 163 166-169 171 174 179-180 182-187 191-193 196-200"
)

type Samples = Sequence[RetrievalSample]


def load_university1652(root: Path, split: str) -> CrossViewSplit:
    """Load the split "train", "val" or "test", with poses from any KML tours under `root`."""
    index = BenchmarkFileIndex("university1652", root)
    tours = TourIndex(index.files)
    if split != "test":
        drones = tours.attach_poses(index.require_samples("train/drone/{place}"))
        satellites = index.require_samples("train/satellite/{place}")
        return _build_training_split(index.name, drones, satellites, split)
    return _build_split(
        index.name,
        index.require_samples("test/gallery_drone/{place}"),
        index.require_samples("test/gallery_satellite/{place}"),
        tours.attach_poses(index.require_samples("test/query_drone/{place}")),
        index.require_samples("test/query_satellite/{place}"),
    )


def get_sues_train_places() -> set[str]:
    """Return the IDs of SUES-200's 120 official training places."""
    ranges = [[int(bound) for bound in text.split("-")] for text in SUES_TRAIN_RANGES.split()]
    return {f"{place:04}" for bounds in ranges for place in range(bounds[0], bounds[-1] + 1)}


def load_sues200(root: Path, split: str) -> CrossViewSplit:
    """Load the split "train", "val" or "test", as released or after its split script."""
    index = BenchmarkFileIndex("sues200", root)
    if drones := index.find_samples("drone_view_512/{place}/{height}"):
        satellites = index.require_samples("satellite-view/{place}")
        places = get_sues_train_places()
        if split == "test":
            places = {sample.place for sample in (*drones, *satellites)} - places
        selected = _filter_by_place(drones, places), _filter_by_place(satellites, places)
        if split == "test":
            return _build_split(index.name, drones, satellites, *selected)
        return _build_training_split(index.name, *selected, split)
    if split != "test":
        satellites = _deduplicate(index.require_samples("training/{height}/satellite/{place}"))
        drones = index.require_samples("training/{height}/drone/{place}")
        return _build_training_split(index.name, drones, satellites, split)
    return _build_split(
        index.name,
        index.require_samples("testing/{height}/gallery_drone/{place}"),
        _deduplicate(index.require_samples("testing/{height}/gallery_satellite/{place}")),
        index.require_samples("testing/{height}/query_drone/{place}"),
        _deduplicate(index.require_samples("testing/{height}/query_satellite/{place}")),
    )


def _build_split(
    name: str,
    drones: Samples,
    satellites: Samples,
    drone_queries: Samples,
    satellite_queries: Samples,
) -> CrossViewSplit:
    digests = frozenset(sample.image.digest() for sample in satellite_queries)
    return CrossViewSplit(name, drones, satellites, drone_queries, satellite_queries, digests)


def _build_training_split(
    name: str, drones: Samples, satellites: Samples, split: str
) -> CrossViewSplit:
    drone_places, satellite_places = ({s.place for s in view} for view in (drones, satellites))
    unpaired = sorted(drone_places ^ satellite_places)
    files.warn_skipped(name, "places without both drone and satellite images", unpaired)
    places = select_split_places(name, drone_places & satellite_places, split)
    drones, satellites = _filter_by_place(drones, places), _filter_by_place(satellites, places)
    return _build_split(name, drones, satellites, drones, satellites)


def _filter_by_place(samples: Samples, places: Collection[str]) -> list[RetrievalSample]:
    return [sample for sample in samples if sample.place in places]


def _deduplicate(satellites: Samples) -> list[RetrievalSample]:
    """SUES-200's split script copies each satellite image to every height; keep one."""
    return list({sample.place: sample._replace(height=None) for sample in satellites}.values())

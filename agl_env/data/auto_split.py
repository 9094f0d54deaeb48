"""The automatic split of a user's images, in which no two splits share any ground.

An image is assigned by the hash of its file, and the tiles of a large image by position. Scenes
that overlap form a group, which goes to one split. A group too large for that is partitioned, and
the scenes on the boundaries are dropped.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from agl_env import store
from agl_env.data import splits
from agl_env.data.io.files import compute_file_digest
from agl_env.data.leakage.no_data import get_uncropped
from agl_env.data.leakage.overlap import find_overlaps, match_footprints, register_crops
from agl_env.data.leakage.records import ImageRecord, build_records
from agl_env.data.leakage.scan import SCAN_VERSION
from agl_env.data.leakage.signature import SIGNATURE_VERSION
from agl_env.data.raster import Raster

SPLIT_VERSION = 1  # part of the cache key: increment it when an assignment would change
MIN_TILES_FOR_BANDS = 9  # an image with fewer tiles goes to one split
VAL_FRACTION, TEST_FRACTION = 0.1, 0.2
MIN_KEPT_FRACTION = 2 / 3  # of a group, for partitioning it by choice

type Assignment = dict[int, str | None]  # scene index -> split, or None if it is dropped


def assign_splits(rasters: Sequence[Raster]) -> list[str | None]:
    """Assign each raster to train, val or test, in proportions of about 70, 10 and 20%.

    The result depends on content only, not on paths or order.

    Args:
        rasters: Whole images, or disjoint tiles of them.

    Returns:
        The split of each raster; None for one that overlaps another split and must be dropped.
    """
    if len({raster.path for raster in rasters}) == 1:
        return list(_assign_bands(rasters))
    digests = [raster.digest() for raster in rasters]
    order = sorted(range(len(rasters)), key=digests.__getitem__)
    key = store.compute_digest(SPLIT_VERSION, SCAN_VERSION, SIGNATURE_VERSION, sorted(digests))
    cache_path = store.get_cache_directory() / "splits" / f"{key}.json"
    try:
        assigned = store.read_json(cache_path)["splits"]
    except OSError, ValueError, KeyError:
        assigned = _compute_splits([rasters[index] for index in order])
        with suppress(OSError):  # a read-only cache only costs time
            store.write_json(cache_path, {"splits": assigned})
    return [assigned[rank] for rank in np.argsort(order)]


def _compute_splits(rasters: Sequence[Raster]) -> list[str | None]:
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import connected_components

    records, bands = build_records(rasters), _assign_bands_per_file(rasters)
    pairs = find_overlaps(records, records)
    graph = csr_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(len(rasters),) * 2)
    graph = graph + graph.T
    groups: dict[int, list[int]] = defaultdict(list)
    for index, label in enumerate(connected_components(graph)[1]):
        groups[label].append(index)

    assignment: Assignment = {}
    group_keys: dict[int, str] = {}
    for group in groups.values():
        partition, fraction = None, len(group) / len(rasters)
        if len(group) > 2 and fraction > TEST_FRACTION:
            group_records = [records[index] for index in group]
            partition = _partition_group(graph[group][:, group], group_records, fraction)
        if partition:
            assignment |= {group[index]: split for index, split in partition.items()}
        elif band := next((bands[index] for index in group if index in bands), None):
            assignment |= dict.fromkeys(group, band)
        else:
            key = min(compute_file_digest(rasters[index].path) for index in group)
            group_keys |= dict.fromkeys(group, key)
    key_splits = splits.assign_splits_by_key(group_keys.values())
    assignment |= {index: key_splits[key] for index, key in group_keys.items()}
    return [assignment[index] for index in range(len(rasters))]


def _assign_bands_per_file(rasters: Sequence[Raster]) -> dict[int, str]:
    """Return the split of each tile of the images that have enough tiles for bands."""
    indices_by_path: dict[Path, list[int]] = defaultdict(list)
    for index, raster in enumerate(rasters):
        indices_by_path[raster.path].append(index)
    return {
        index: split
        for indices in indices_by_path.values()
        if len(indices) >= MIN_TILES_FOR_BANDS
        for index, split in zip(indices, _assign_bands([rasters[i] for i in indices]), strict=True)
    }


def _assign_bands(tiles: Sequence[Raster]) -> list[str]:
    """Split the tiles of one image into three bands across its longer side."""
    origins = [get_uncropped(tile).get_bounds()[:2] for tile in tiles]
    axis = int(len({left for _, left in origins}) >= len({top for top, _ in origins}))
    positions, preceding_count = {}, 0
    for coordinate, count in sorted(Counter(origin[axis] for origin in origins).items()):
        positions[coordinate] = (preceding_count + count / 2) / len(origins)
        preceding_count += count
    band_splits = splits.assign_splits_by_position(positions)
    return [band_splits[origin[axis]] for origin in origins]


def _partition_group(
    graph: Any, records: Sequence[ImageRecord], dataset_fraction: float
) -> Assignment | None:
    """Take test from one end of a connected group and val from the other; drop their neighbours.

    Args:
        graph: The group's sparse, symmetric overlap matrix.
        records: The group's records.
        dataset_fraction: The group's fraction of all scenes. A group larger than the train split
            is partitioned however much that drops, since the others cannot fill val and test.

    Returns:
        The assignment by index in the group, or None if the group is better kept whole.
    """
    from scipy.sparse.csgraph import breadth_first_order

    def order_from(start: int) -> list[int]:
        return breadth_first_order(graph, start, return_predecessors=False).tolist()

    def find_neighbours(indices: list[int]) -> list[int]:
        # The graph has only the nearest overlaps of each scene, so footprints are compared too.
        pairs = match_footprints(records, [records[index] for index in indices])
        return np.union1d(graph[indices].indices, pairs[:, 0]).tolist()

    records, size = register_crops(records), len(records)
    test_order = order_from(order_from(order_from(0)[-1])[-1])
    orders = {"test": test_order, "val": order_from(test_order[-1])}
    test_count, val_count = (max(1, round(size * share)) for share in (TEST_FRACTION, VAL_FRACTION))
    # If too little is left for training, halve the held-out splits, and finally omit val.
    for counts in ((test_count, val_count), (-(-test_count // 2), -(-val_count // 2)), (1, 0)):
        assignment: Assignment = {}
        for (split, order), count in zip(orders.items(), counts, strict=True):
            if selected := [index for index in order if index not in assignment][:count]:
                assignment = dict.fromkeys(find_neighbours(selected)) | assignment
                assignment |= dict.fromkeys(selected, split)
        train = [index for index in range(size) if index not in assignment]
        if len(train) >= sum(counts):
            kept_count = len(train) + sum(map(bool, assignment.values()))
            if dataset_fraction <= splits.VAL_START and kept_count < MIN_KEPT_FRACTION * size:
                return None
            return assignment | dict.fromkeys(train, "train")
    return None

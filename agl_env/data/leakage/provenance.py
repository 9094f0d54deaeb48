"""Recording the imagery that a model was trained on, and recognising it at evaluation.

`trained_on` is a set of strings, so the sets of several models combine by union. An entry is a
source digest or a serialized `ImageRecord`. Both are stored formats.
"""

from collections.abc import Collection, Iterable, Sequence
from itertools import combinations, product

from agl_env.data.augmentation import AugmentedImage
from agl_env.data.io.files import compute_file_digest
from agl_env.data.leakage.no_data import get_uncropped
from agl_env.data.leakage.overlap import find_overlaps
from agl_env.data.leakage.records import RECORD_PREFIX, ImageRecord, build_records
from agl_env.data.raster import Raster
from agl_env.data.scene import ImageSource, Scene
from agl_env.store import compute_digest

SAMPLE_POINT_SPACING = 256  # px


def compute_source_digests(scene: Scene) -> set[str]:
    """Return digests of the imagery behind a scene or an augmented view, without decoding it.

    Two scenes share a digest if they share an image, or a sample point of one file.
    """
    digests = set()
    for image in _get_source_images(scene):
        digests.add(image.digest())
        if isinstance(image, Raster):
            digests.add(get_uncropped(image).compute_source_digest())
            digests |= _compute_point_digests(image)
    return digests


def record_training_scenes(scenes: Iterable[Scene]) -> set[str]:
    """Return the entries of `trained_on` for a model that learned from `scenes`.

    Image files are decoded once, unless their scans are cached. An image takes about 1.5 KB.
    """
    scenes = list(scenes)
    digests = {digest for scene in scenes for digest in compute_source_digests(scene)}
    return digests | {record.to_text() for record in _build_scene_records(scenes)[1]}


def find_seen_scenes(scenes: Sequence[Scene], trained_on: Collection[str]) -> list[Scene]:
    """Return the scenes that are, copy or overlap imagery in `trained_on`.

    Args:
        scenes: The scenes to evaluate on.
        trained_on: Entries from `record_training_scenes`, or plain source digests.

    Raises:
        AGLError: If an entry is corrupt.
    """
    entries = frozenset(trained_on)
    is_seen = [not entries.isdisjoint(compute_source_digests(scene)) for scene in scenes]
    references = [
        ImageRecord.from_text(entry) for entry in sorted(entries) if entry.startswith(RECORD_PREFIX)
    ]
    if references and not all(is_seen):
        owners, queries = _build_scene_records(scenes)
        for query_index, _ in find_overlaps(queries, references):
            is_seen[owners[query_index]] = True
    return [scene for scene, seen in zip(scenes, is_seen, strict=True) if seen]


def find_split_overlaps(
    split_scenes: Sequence[tuple[str, Scene]],
) -> list[tuple[tuple[str, Scene], tuple[str, Scene]]]:
    """Find the scenes that share imagery with a scene of another split.

    Args:
        split_scenes: (split, scene) pairs, with train first and test last.

    Returns:
        Pairs (earlier, later) of those items. For each pair of splits, every affected scene of the
        later one appears once.
    """
    by_split: dict[str, list[Scene]] = {}
    for split, scene in split_scenes:
        by_split.setdefault(split, []).append(scene)
    overlaps = []
    for (first_split, first), (second_split, second) in combinations(by_split.items(), 2):
        by_digest = {digest: scene for scene in first for digest in compute_source_digests(scene)}
        partners = {
            index: by_digest[digest]
            for index, scene in enumerate(second)
            for digest in sorted(compute_source_digests(scene) & by_digest.keys())
        }
        first_owners, references = _build_scene_records(first)
        second_owners, queries = _build_scene_records(second)
        for query_index, reference_index in find_overlaps(queries, references):
            partners.setdefault(second_owners[query_index], first[first_owners[reference_index]])
        overlaps += [
            ((first_split, partners[index]), (second_split, second[index]))
            for index in sorted(partners)
        ]
    return overlaps


def _get_source_images(scene: Scene) -> list[ImageSource]:
    images = []
    for image in (scene.search, scene.before) if scene.before else (scene.search,):
        while isinstance(image, AugmentedImage):
            image = image.source
        images.append(image)
    return images


def _build_scene_records(scenes: Sequence[Scene]) -> tuple[list[int], list[ImageRecord]]:
    """Return the scene index and the record of each image file that the scenes read."""
    rasters = [
        (index, image)
        for index, scene in enumerate(scenes)
        for image in _get_source_images(scene)
        if isinstance(image, Raster)
    ]
    return [index for index, _ in rasters], build_records([raster for _, raster in rasters])


def _compute_point_digests(raster: Raster) -> set[str]:
    """Hash the points of a fixed lattice over the file that lie in the raster's window."""
    top, left, height, width = raster.get_bounds()
    spacing = SAMPLE_POINT_SPACING
    rows, columns = (
        range(start + (spacing // 2 - start) % spacing, start + length, spacing)
        for start, length in ((top, height), (left, width))
    )
    file_digest = compute_file_digest(raster.path)
    return {compute_digest(file_digest, point) for point in product(rows, columns)}

"""Finding the images that show the same ground, in O(n log n).

Three tests are combined. Each takes a bounded number of candidates per image from a k-d tree and
verifies them:

- footprints that intersect;
- thumbnails that agree, for copies that were re-encoded, resized, rotated by 90 degrees or flipped;
- keypoints that agree on one translation, for overlapping crops without georeferencing.
"""

from collections import defaultdict, deque
from collections.abc import Sequence

import numpy as np

from agl_env.data.augmentation import apply_symmetry
from agl_env.data.leakage.records import GEOGRAPHIC_FRAME, ImageRecord, map_window
from agl_env.data.leakage.signature import DESCRIPTOR_SCALE, HEADER_DTYPE, THUMBNAIL_SIZE

NEIGHBOUR_COUNT = 12
BATCH_SIZE = 20_000  # candidate pairs verified at a time, which bounds memory use
MIN_OVERLAP_DEPTH = 0.01  # of the shorter side; abutting tiles intersect by rounding errors
MAX_THUMBNAIL_DISTANCE = 0.3  # between 4 x 4 averages of unit norm
MIN_DETAIL = 6  # thumbnail levels; the sign of a smaller second difference is noise
MIN_DETAIL_COUNT, MIN_SIGN_AGREEMENT = 32, 0.9
MAX_DESCRIPTOR_DISTANCE = 0.12 * DESCRIPTOR_SCALE
MIN_MATCH_COUNT = 2
# Of the keypoints in the overlap. A logo that two images share accounts for fewer.
MIN_MATCH_FRACTION = 0.2

# The orthonormal 4 x 4 DCT preserves distances, and concentrates the variance of a descriptor in a
# few axes, along which a k-d tree prunes well.
_COSINES = np.cos(np.outer(np.arange(4) + 0.5, np.arange(4)) * np.pi / 4) / np.sqrt([4, 2, 2, 2])
DCT_BASIS = np.kron(_COSINES, _COSINES)[:, 1:]


def find_overlaps(queries: Sequence[ImageRecord], references: Sequence[ImageRecord]) -> np.ndarray:
    """Find the references that each query overlaps.

    Returns:
        int [P, 2], unique pairs (query index, reference index). A query that overlaps many
        references is paired with the nearest of them only.
    """
    if not queries or not references:
        return np.empty((0, 2), int)
    matchers = (match_footprints, _match_pixel_hashes, _match_thumbnails, _match_keypoints)
    pairs = [match(queries, references)[:, :2] for match in matchers]
    return np.unique(np.concatenate(pairs), axis=0)


def register_crops(records: Sequence[ImageRecord]) -> list[ImageRecord]:
    """Give overlapping crops without georeferencing footprints in a common frame.

    Chaining their translations reveals overlaps that are too small to match directly.
    """
    neighbours = defaultdict(list)
    for first, second, *shift in _match_keypoints(records, records).tolist():
        if GEOGRAPHIC_FRAME not in (records[first].frame, records[second].frame):
            neighbours[first].append((second, -np.array(shift)))
            neighbours[second].append((first, np.array(shift)))
    registered: dict[int, ImageRecord] = {}
    for root in neighbours:
        queue = deque([(root, np.zeros(2, int))])
        while queue:
            index, origin = queue.popleft()
            if index not in registered:
                signature = records[index].signature
                window = signature.header["window"] + np.append(origin, (0, 0))
                registered[index] = ImageRecord(f"crops-{root}", map_window(window), signature)
                queue.extend((other, origin + offset) for other, offset in neighbours[index])
    return [registered.get(index, record) for index, record in enumerate(records)]


def _find_neighbours(
    queries: np.ndarray,
    references: np.ndarray,
    radius: float,
    deduplicate: bool = True,
    eps: float = 0.0,
) -> np.ndarray:
    """Return pairs [P, 2] of each query and its nearest references within `radius`.

    With `deduplicate`, identical references count once, so that they cannot crowd out others.
    `eps` > 0 makes the search approximate: it is exhaustive within `radius / (1 + eps)` only.
    """
    from scipy.spatial import KDTree

    indices = np.arange(len(references))
    if deduplicate:
        references, indices = np.unique(references, axis=0, return_index=True)
    _, nearest = KDTree(references, balanced_tree=False).query(
        queries, NEIGHBOUR_COUNT, eps=eps, distance_upper_bound=radius
    )
    query_index, rank = np.nonzero(nearest < len(references))
    return np.stack([query_index, indices[nearest[query_index, rank]]], 1)


def _split_batches(pairs: np.ndarray) -> list[np.ndarray]:
    return np.array_split(pairs, 1 + len(pairs) // BATCH_SIZE)


def match_footprints(
    queries: Sequence[ImageRecord], references: Sequence[ImageRecord]
) -> np.ndarray:
    """Apply only the footprint test of `find_overlaps`. Neither argument may be empty."""
    records, query_count = [*queries, *references], len(queries)
    lon, lat = np.radians([record.corners for record in records]).reshape(-1, 4, 2).T
    corners = np.array([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)]).T
    centres = corners.mean(1)
    radii = np.linalg.norm(corners - centres[:, None], axis=2).max(1).clip(1e-12)
    # A fourth coordinate puts each frame out of reach of the others.
    frames = np.unique([record.frame for record in records], return_inverse=True)[1]
    points = np.column_stack([centres, 10.0 * frames])

    # One tree per size class, because a large footprint overlaps some whose centres are far away.
    size_classes, matches = np.ceil(np.log2(radii[query_count:])), []
    for size_class in np.unique(size_classes):
        members = query_count + np.flatnonzero(size_classes == size_class)
        radius = radii[members].max() + radii[:query_count].max()
        pairs = _find_neighbours(points[:query_count], points[members], radius)
        pairs[:, 1] = members[pairs[:, 1]]
        for batch in _split_batches(pairs):
            matches.append(batch[_test_intersection(*corners[batch.T])])
    return np.concatenate(matches) - np.array([0, query_count])


def _test_intersection(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Apply the separating axis test to quadrilaterals [P, 4, 3] on the unit sphere."""
    depths, sides = [], []
    for polygon, other in ((first, second), (second, first)):
        edges = np.roll(polygon, -1, 1) - polygon
        normals = np.cross(polygon, edges)
        normals /= np.linalg.norm(normals, axis=2, keepdims=True).clip(1e-30)
        to_centre = polygon.mean(1, keepdims=True) - polygon
        inward = normals * np.sign((normals * to_centre).sum(2, keepdims=True))
        distances = np.einsum("ped,pecd->pec", inward, other[:, None] - polygon[:, :, None])
        depths.append(distances.max(2).min(1))
        sides.append(np.linalg.norm(edges, axis=2).min(1))
    return np.minimum(*depths) > MIN_OVERLAP_DEPTH * np.minimum(*sides)


def _stack_headers(records: Sequence[ImageRecord]) -> np.ndarray:
    return np.array([record.signature.header for record in records], HEADER_DTYPE)


def _match_pixel_hashes(
    queries: Sequence[ImageRecord], references: Sequence[ImageRecord]
) -> np.ndarray:
    """Match lossless copies, including those with too little detail for a thumbnail test."""
    query_hashes, reference_hashes = (
        _stack_headers(records)["pixel_hash"].tolist() for records in (queries, references)
    )
    indices = {key: index for index, key in enumerate(reference_hashes)}
    pairs = [(index, indices[key]) for index, key in enumerate(query_hashes) if key in indices]
    return np.array(pairs, int).reshape(-1, 2)


def _match_thumbnails(
    queries: Sequence[ImageRecord], references: Sequence[ImageRecord]
) -> np.ndarray:
    # [size, size, N], since symmetries act on the first two axes.
    query_thumbnails, reference_thumbnails = (
        _stack_headers(records)["thumbnail"].transpose(1, 2, 0).astype(np.int16)
        for records in (queries, references)
    )
    reference_points, matches = _pool_thumbnails(reference_thumbnails), []
    for symmetry in range(8):
        thumbnails = apply_symmetry(query_thumbnails, symmetry)
        pairs = _find_neighbours(
            _pool_thumbnails(thumbnails), reference_points, MAX_THUMBNAIL_DISTANCE
        )
        for batch in _split_batches(pairs):
            first, second = thumbnails[..., batch[:, 0]], reference_thumbnails[..., batch[:, 1]]
            matches.append(batch[_test_detail_agreement(first, second)])
    return np.concatenate(matches)


def _pool_thumbnails(thumbnails: np.ndarray) -> np.ndarray:
    """Convert thumbnails [size, size, N] to centred 4 x 4 averages of unit norm, [N, 16]."""
    is_valid = thumbnails > 0
    mean = thumbnails.sum((0, 1)) / is_valid.sum((0, 1)).clip(1)
    block = THUMBNAIL_SIZE // 4
    pooled = ((thumbnails - mean) * is_valid).reshape(4, block, 4, block, -1).mean((1, 3))
    pooled = pooled.reshape(16, -1).T
    return pooled / np.linalg.norm(pooled, axis=1, keepdims=True).clip(1e-9)


def _test_detail_agreement(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compare the signs of the mixed second differences of thumbnails [size, size, P].

    Unlike a correlation, this is not dominated by a gradient or by one coastline.
    """
    is_valid = (first > 0) & (second > 0)
    is_valid = is_valid[1:] & is_valid[:-1]
    is_valid = is_valid[:, 1:] & is_valid[:, :-1]
    first, second = (np.diff(np.diff(array, axis=0), axis=1) for array in (first, second))
    is_detail = is_valid & (abs(first) + abs(second) >= MIN_DETAIL)
    detail_count = is_detail.sum((0, 1))
    agreement_count = (is_detail & (np.sign(first) == np.sign(second))).sum((0, 1))
    return (detail_count >= MIN_DETAIL_COUNT) & (
        agreement_count >= MIN_SIGN_AGREEMENT * detail_count
    )


def _match_keypoints(
    queries: Sequence[ImageRecord], references: Sequence[ImageRecord]
) -> np.ndarray:
    """Return [P, 4]: query index, reference index, and the (y, x) shift from query to reference."""
    if all(record.frame == GEOGRAPHIC_FRAME for record in (*queries, *references)):
        return np.empty((0, 4), int)
    query_owners, query_points = _stack_keypoints(queries)
    reference_owners, reference_points = _stack_keypoints(references)
    first, second = _find_neighbours(
        query_points["descriptor"] @ DCT_BASIS,
        reference_points["descriptor"] @ DCT_BASIS,
        MAX_DESCRIPTOR_DISTANCE,
        deduplicate=False,
        eps=2.0,
    ).T
    shifts = reference_points["position"][second].astype(int) - query_points["position"][first]
    votes = np.column_stack([query_owners[first], reference_owners[second], shifts])
    candidates, counts = np.unique(votes, axis=0, return_counts=True)
    is_supported, pairs = counts >= MIN_MATCH_COUNT, []
    for (query_index, reference_index, *shift), count in zip(
        candidates[is_supported].tolist(), counts[is_supported].tolist(), strict=True
    ):
        query, reference = queries[query_index], references[reference_index]
        if query.frame == reference.frame:  # their footprints are authoritative
            continue
        window = reference.signature.header["window"].astype(int)
        positions = query.signature.keypoints["position"] + np.array(shift) - window[:2]
        if count >= MIN_MATCH_FRACTION * ((positions >= 0) & (positions < window[2:])).all(1).sum():
            pairs.append((query_index, reference_index, *shift))
    return np.array(pairs, int).reshape(-1, 4)


def _stack_keypoints(records: Sequence[ImageRecord]) -> tuple[np.ndarray, np.ndarray]:
    """Return the record index of each keypoint, and the keypoints."""
    keypoints = [record.signature.keypoints for record in records]
    owners = np.repeat(np.arange(len(records)), [len(points) for points in keypoints])
    return owners, np.concatenate(keypoints)

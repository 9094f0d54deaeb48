"""Chunked gallery search, and retrieval metrics."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np
import torch

from agl_env.data.io.files import format_names
from agl_env.errors import AGLError

MAX_SCORES_PER_CHUNK = 1 << 23

type Matches = Sequence[np.ndarray]  # for each query, the gallery indices of its true matches


def find_matches(query_places: Sequence[Hashable], gallery_places: Sequence[Hashable]) -> Matches:
    """Return, for each query, the gallery indices with the same place ID.

    Raises:
        AGLError: A query's place is not in the gallery.
    """
    indices = defaultdict(list)
    for index, place in enumerate(gallery_places):
        indices[place].append(index)
    if missing := [place for place in dict.fromkeys(query_places) if place not in indices]:
        raise AGLError(
            f"the queries of place {format_names(missing)} have no true match in the gallery; "
            "restore the missing images, or remove those queries"
        )
    matches_by_place = {place: np.array(values) for place, values in indices.items()}
    return [matches_by_place[place] for place in query_places]


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Scale `vectors` [..., D] to unit length. Zero vectors stay zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def iterate_cosine_scores(queries: np.ndarray, gallery: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the cosines [G] of each of `queries` [Q, D] with `gallery` [G, D].

    At most `MAX_SCORES_PER_CHUNK` scores are computed at a time.
    """
    # Multiply in torch: NumPy's BLAS threads would busy-wait while an encoder needs the cores.
    gallery_tensor = torch.as_tensor(gallery)
    gallery_norms = gallery_tensor.norm(dim=1).clamp(min=1e-12)
    chunk_size = max(1, MAX_SCORES_PER_CHUNK // len(gallery))
    for start in range(0, len(queries), chunk_size):
        chunk = gallery_tensor.new_tensor(normalize_vectors(queries[start : start + chunk_size]))
        with torch.autocast("cpu", enabled=False):
            products = chunk @ gallery_tensor.T
        yield from products.div_(gallery_norms).numpy()


def select_top_k(scores: np.ndarray, k: int) -> np.ndarray:
    """Return the indices of the `k` highest `scores` [G], in descending order of score."""
    indices = np.argpartition(-scores, min(k, len(scores)) - 1)[:k]
    return indices[np.lexsort((indices, -scores[indices]))]


def compute_ranks(scores: np.ndarray, matches: np.ndarray) -> np.ndarray:
    """Return the zero-based ranks of `matches` under `scores` [G], in ascending order.

    A match ranks behind every non-match that it ties with.

    Raises:
        AGLError: `scores` contains NaN, or a match's score is infinite.
    """
    negative_scores = scores.copy()
    negative_scores[matches] = -np.inf
    negative_scores.sort()
    if np.isnan(negative_scores[-1]) or not np.isfinite(scores[matches]).all():
        raise AGLError("retrieval scores must be finite, got NaN or infinity")
    negatives_ahead = len(scores) - negative_scores.searchsorted(np.sort(scores[matches])[::-1])
    return negatives_ahead + np.arange(len(matches))


def compute_retrieval_metrics(
    scores: Iterable[np.ndarray], matches: Matches, trapezoid: bool
) -> dict[str, float]:
    """Compute Recall@K and mean average precision.

    Args:
        scores: The gallery scores [G] of each query.
        matches: The true matches of each query.
        trapezoid: Average each precision with the one just before its match, as University-1652's
            evaluation code does.

    Returns:
        "recall@1", "recall@5", "recall@10", "recall@1%" and "ap", as fractions. As in
        University-1652, 1% of the gallery is its first round(G / 100) + 1 items.
    """
    query_ranks = []
    for query_scores, query_matches in zip(scores, matches, strict=True):
        query_ranks.append(compute_ranks(query_scores, query_matches))
    counts = np.array([len(ranks) for ranks in query_ranks])
    starts, ranks = counts.cumsum() - counts, np.concatenate(query_ranks)
    matches_ahead = np.arange(len(ranks)) - starts.repeat(counts)
    precision = (matches_ahead + 1) / (ranks + 1)
    if trapezoid:
        precision = (precision + np.where(ranks > 0, matches_ahead / np.maximum(ranks, 1), 1)) / 2
    cutoffs = {"1": 1, "5": 5, "10": 10, "1%": round(len(query_scores) / 100) + 1}
    recalls = {f"recall@{name}": float((ranks[starts] < k).mean()) for name, k in cutoffs.items()}
    return recalls | {"ap": float((np.add.reduceat(precision, starts) / counts).mean())}

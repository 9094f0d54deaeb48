"""Choose the verifier's weight on val, so that re-ranking does not harm its retriever."""

from collections.abc import Mapping

import numpy as np

from agl_encoders.retrieval.ranking import compute_retrieval_metrics
from agl_encoders.unigeo.rerank import GalleryIndex, ScoreWeights
from agl_encoders.unigeo.retrievers import Retriever
from agl_encoders.unigeo.settings import RerankingSettings

CALIBRATION_VERSION = 1  # part of cache keys: increment it when the selected weight could change
VERIFIER_WEIGHTS = (0.0, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1.0)
MAX_QUERIES = 200
MIN_STANDARD_ERRORS = 2.0  # by which the mean gain in AP must exceed 0


def build_convex_weights(verifier_weight: float) -> ScoreWeights:
    """Return weights that sum to 1: 0 is the retriever alone, and 1 the paper's rule."""
    return ScoreWeights(verifier_weight, 1 - verifier_weight)


def select_verifier_weight(metrics: Mapping[float, np.ndarray]) -> float:
    """Return the weight with the highest mean AP among those that beat weight 0, or else 0.

    A weight beats 0 if its paired gain in AP is significant and its Recall@10 is no lower.

    Args:
        metrics: For each weight, including 0, the AP and Recall@10 of each query, [Q, 2].
    """

    def beats_retriever(weight: float) -> bool:
        ap_gains, recall_gains = (metrics[weight] - metrics[0]).T
        if len(ap_gains) < 2 or recall_gains.mean() < 0:
            return False
        return ap_gains.mean() > MIN_STANDARD_ERRORS * ap_gains.std(ddof=1) / len(ap_gains) ** 0.5

    return max(filter(beats_retriever, metrics), key=lambda w: metrics[w][:, 0].mean(), default=0.0)


def calibrate_verifier_weight(
    gallery: GalleryIndex, retriever: Retriever, direction: str, settings: RerankingSettings
) -> float:
    """Run the whole re-ranking pipeline with each of `VERIFIER_WEIGHTS`, and select one.

    Args:
        gallery: The val split.
        retriever: The retriever, built on that split.
        direction: `TEXT_TO_IMAGE` or `IMAGE_TO_TEXT`.
        settings: The settings with which the weight will be used.
    """
    queries = gallery.select_queries(direction, MAX_QUERIES)
    rows: dict[float, list[tuple[float, float]]] = {weight: [] for weight in VERIFIER_WEIGHTS}
    results = gallery.find_candidates(queries, retriever, settings)
    for candidates, matches in zip(results, queries.matches, strict=True):
        for weight in VERIFIER_WEIGHTS:
            scores = gallery.compute_scores(candidates, build_convex_weights(weight), settings)
            metrics = compute_retrieval_metrics([scores], [matches], trapezoid=False)
            rows[weight].append((metrics["ap"], metrics["recall@10"]))
    return select_verifier_weight({weight: np.array(values) for weight, values in rows.items()})

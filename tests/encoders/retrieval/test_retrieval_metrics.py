"""Ranking metrics and metric-learning losses, against values computed by hand."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from agl_encoders.retrieval import ranking
from agl_encoders.retrieval.losses import compute_info_nce_loss, compute_triplet_loss
from agl_env.errors import AGLError


def score_rankings(*rankings, trapezoid=True):
    """Each ranking is a string, best first, with x for a true match."""
    scores = [-np.arange(len(text), dtype=float) for text in rankings]
    matches = [np.flatnonzero([char == "x" for char in text]) for text in rankings]
    return ranking.compute_retrieval_metrics(scores, matches, trapezoid)


@pytest.mark.parametrize(
    ("rankings", "trapezoid", "expected"),
    [
        (["x..."], True, 1),
        ([".x.."], True, 0.25),
        ([".x.."], False, 0.5),
        (["x.x."], True, (1 + (1 / 2 + 2 / 3) / 2) / 2),
        (["x.x.", "...x"], False, (5 / 6 + 1 / 4) / 2),
    ],
)
def test_average_precision_has_the_expected_value(rankings, trapezoid, expected):
    assert score_rankings(*rankings, trapezoid=trapezoid)["ap"] == pytest.approx(expected)


def test_recall_counts_matches_within_each_cutoff():
    metrics = score_rankings(*("." * rank + "x" + "." * (950 - rank) for rank in (0, 4, 9, 10, 11)))
    assert [metrics[f"recall@{k}"] for k in ("1", "5", "10", "1%")] == [0.2, 0.4, 0.6, 0.8]


@given(st.lists(st.tuples(st.integers(-3, 3), st.booleans()), min_size=1, max_size=30))
def test_ranks_equal_a_full_sort_with_ties_against_the_match(gallery):
    gallery = [(gallery[0][0], True), *gallery[1:]]
    scores, is_match = np.array(gallery, float).T
    order = sorted(gallery, key=lambda item: (-item[0], item[1]))
    expected = [rank for rank, (_, match) in enumerate(order) if match]
    assert ranking.compute_ranks(scores, np.flatnonzero(is_match)).tolist() == expected


def test_chunking_does_not_change_cosines(monkeypatch):
    queries, gallery = np.random.default_rng(0).normal(size=(2, 13, 4))
    monkeypatch.setattr(ranking, "MAX_SCORES_PER_CHUNK", 40)
    expected = ranking.normalize_vectors(queries) @ ranking.normalize_vectors(gallery).T
    scores = np.stack(list(ranking.iterate_cosine_scores(queries, gallery)))
    assert scores == pytest.approx(expected)


def test_nan_scores_are_rejected():
    with pytest.raises(AGLError, match="NaN"):
        ranking.compute_ranks(np.array([1, np.nan, 0]), np.array([0]))


def test_info_nce_averages_both_cross_entropies():
    logits = torch.tensor([[3.0, 1.0], [1.0, 1.0]]).log()
    assert float(compute_info_nce_loss(logits)) == pytest.approx(-np.log([3 / 4, 1 / 2]).mean())
    smoothed = -(0.95 * np.log(3 / 4) + 0.05 * np.log(1 / 4) + np.log(1 / 2)) / 2
    assert float(compute_info_nce_loss(logits, 0.1)) == pytest.approx(smoothed)


def test_triplet_loss_is_the_margin_violation():
    axes = torch.eye(2)
    assert float(compute_triplet_loss(axes, axes, 0.3)) == 0
    swapped = float(compute_triplet_loss(axes, axes.flip(0), 0.3))
    assert swapped == pytest.approx(2**0.5 + 0.3, abs=1e-3)

"""Record the data that a retrieval model was trained on, and recognize it at evaluation."""

from collections.abc import Collection

from agl_encoders.retrieval.datasets.corpus import Corpus
from agl_encoders.retrieval.datasets.cross_view import CrossViewSplit
from agl_env.data.leakage.provenance import find_seen_scenes, record_training_scenes


def record_training_split(split: Corpus | CrossViewSplit) -> set[str]:
    """Return the entries of `trained_on` for a model that learned from `split`."""
    return record_training_scenes(split.scenes) | split.source_digests


def is_held_out(split: Corpus | CrossViewSplit, trained_on: Collection[str]) -> bool:
    """Return whether no image of `split` is, copies or overlaps one in `trained_on`."""
    return split.source_digests.isdisjoint(trained_on) and not find_seen_scenes(
        split.scenes, trained_on
    )

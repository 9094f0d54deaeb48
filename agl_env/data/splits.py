"""Deterministic splits for data that has none: about 70% train, 10% val and 20% test."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence

from agl_env.data.leakage.provenance import find_seen_scenes, record_training_scenes
from agl_env.data.scene import SPLITS, Scene
from agl_env.errors import build_name_error
from agl_env.store import compute_digest

VAL_START, TEST_START = 0.7, 0.8


def assign_splits_by_position[K](positions: Mapping[K, float]) -> dict[K, str]:
    """Assign a split to each key from its position in [0, 1).

    The boundaries `VAL_START` and `TEST_START` move only to keep a split from being empty. Two
    keys give train and test; one gives train.
    """
    keys = sorted(positions, key=positions.__getitem__)
    values, count = [positions[key] for key in keys], len(keys)
    val_rank, test_rank = 1, 1
    if count >= 3:
        val_rank = min(max(bisect_left(values, VAL_START), 1), count - 2)
        test_rank = min(max(bisect_left(values, TEST_START), val_rank + 1), count - 1)
    return {key: SPLITS[(rank >= val_rank) + (rank >= test_rank)] for rank, key in enumerate(keys)}


def assign_splits_by_key(keys: Iterable[str]) -> dict[str, str]:
    """Assign a split to each key from its hash, independently of order and of any seed."""
    return assign_splits_by_position(
        {key: int(compute_digest("split", key), 16) / 16**32 for key in keys}
    )


def select_split[T](items: Sequence[tuple[str, T]], split: str) -> list[T]:
    """Return the items of `split` from (split, item) pairs; "all" selects every item.

    Raises:
        AGLError: If `split` is not in `SPLITS`.
    """
    if split not in SPLITS:
        raise build_name_error("split", split, SPLITS)
    return [item for item_split, item in items if split in (item_split, "all")]


def subsample_items[T](items: Sequence[T], max_count: int | None) -> list[T]:
    """Return at most `max_count` items, evenly spaced: a prefix might cover only one region."""
    count = min(max_count or len(items), len(items))
    return [items[index * len(items) // count] for index in range(count)]


def select_train_and_val(
    train: Sequence[Scene], val: Sequence[Scene], max_train_count: int | None = None
) -> tuple[list[Scene], list[Scene]]:
    """Return the scenes to train on and the scenes to validate on.

    Args:
        train: The dataset's train split.
        val: The dataset's val split. If it is empty, a tenth of `train` is held out instead, and
            the scenes that overlap it are dropped, unless that leaves none.
        max_train_count: Upper bound on the number of training scenes.
    """
    if not val and len(train) > 1:
        # Ordered by content, so that renaming a file does not move it.
        train = sorted(train, key=lambda scene: scene.aerial_image.digest())
        val_count = max(1, len(train) // 10)
        train, val = train[:-val_count], train[-val_count:]
        overlapping = set(find_seen_scenes(train, record_training_scenes(val)))
        train = [scene for scene in train if scene not in overlapping] or train
    return subsample_items(train, max_train_count), list(val)

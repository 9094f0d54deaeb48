"""The feature cache: each image is decoded and encoded once, and keyed by its content.

Images are decoded in threads while the model runs, and concurrent processes divide the work.
"""

import os
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import batched
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from agl_env import store
from agl_env.data.layers import Layer, get_layer
from agl_env.data.scene import Scene
from agl_env.errors import AGLError
from agl_env.features.cache_entries import acquire_cache_lock, read_cache_entry, write_cache_entry
from agl_env.interfaces import Encoder, Items, Matcher, get_fingerprint
from agl_env.plugins import compute_plugin_digest
from agl_env.utils.progress import track_progress

FEATURES_DIRECTORY, FEATURES_KEY, SOURCE_KEY = "features", "features", "source"  # stored names
READER_THREAD_COUNT = min(8, os.cpu_count() or 1)
SHARD_SIZE = 64  # layers that a process locks at a time


class FeatureCache:
    """The cached outputs of one model: one array per key.

    Args:
        fingerprint: Identifies the model's weights and preprocessing.
        source_digest: The digest of a user plugin's source code. An entry that was computed by
            other code counts as missing, even if the plugin's fingerprint has not changed.
    """

    def __init__(self, fingerprint: str, source_digest: str | None = None) -> None:
        self.fingerprint, self.source_digest = fingerprint, source_digest
        self._directory = Path(FEATURES_DIRECTORY, store.compute_digest(fingerprint))

    def read(self, key: str) -> np.ndarray | None:
        """Return the array stored under `key`, or None if it is missing, damaged or stale."""
        if (entry := read_cache_entry(self._directory / f"{key}.safetensors")) is None:
            return None
        features, stored_digest = entry[0].get(FEATURES_KEY), entry[1].get(SOURCE_KEY)
        if features is None or self.source_digest in (None, stored_digest):
            return features
        if stored_digest is not None:
            return None
        self.write(key, features)  # record the digest, so that the next edit is detected
        return features

    def write(self, key: str, features: np.ndarray, label: str | None = None) -> None:
        """Store `features` under `key`. `label` names the input in error messages.

        Raises:
            AGLError: `features` contains NaN or infinity.
        """
        if not np.isfinite(features).all():
            raise AGLError(
                f"{self.fingerprint} returned NaN or infinite features for {label or 'an input'}; "
                "features must be finite"
            )
        metadata = {SOURCE_KEY: self.source_digest} if self.source_digest else {}
        name = self._directory / f"{key}.safetensors"
        write_cache_entry(name, {FEATURES_KEY: features}, **metadata)


class FeatureFunction(NamedTuple):
    """A function from items and their kind to features [N, ...], with `FeatureCache` arguments."""

    fingerprint: str
    run: Callable[[Items, str], np.ndarray]
    source_digest: str | None = None

    @classmethod
    def from_encoder(cls, encoder: Encoder, layer: str) -> Self:
        """Wrap `encoder.encode` for a scene layer or an input kind."""
        fingerprint = get_fingerprint(encoder, _get_layer_kind(layer))
        return cls(fingerprint, encoder.encode, compute_plugin_digest("encoder", encoder))

    @classmethod
    def from_matcher(cls, matcher: Matcher, layer: str) -> Self:
        """Wrap `matcher.describe` for a scene layer or an input kind."""
        fingerprint = get_fingerprint(matcher, _get_layer_kind(layer))
        return cls(fingerprint, matcher.describe, compute_plugin_digest("matcher", matcher))


def _get_layer_kind(layer: str) -> str:
    """Return the input kind of a scene layer: "aerial" for "search", else the layer's name."""
    return "aerial" if layer == "search" else layer


def embed_scenes(
    scenes: Sequence[Scene], layer: str, functions: Sequence[FeatureFunction]
) -> list[list[np.ndarray]]:
    """Compute the features of one layer of each scene.

    Args:
        scenes: Scenes with imagery.
        layer: "search"; "aerial", every cell of the image that aerial cues come from; or another
            cue kind.
        functions: The feature functions, which share one decoding of each scene.

    Returns:
        For each function and each scene, an array with one row per cell or cue.
    """
    return embed_layers([get_layer(scene, layer) for scene in scenes], functions)


def embed_layers(
    layers: Sequence[Layer], functions: Sequence[FeatureFunction]
) -> list[list[np.ndarray]]:
    """Read each layer's features from the cache, computing and storing those that are missing.

    Each layer is a separate model call, so a result does not depend on what was cached before.

    Args:
        layers: The inputs.
        functions: The feature functions. Of those with equal fingerprints, only the first runs.

    Returns:
        For each function and each layer, an array with one row per item.

    Raises:
        AGLError: A function returns non-finite features or the wrong number of rows.
    """
    unique = {function.fingerprint: function for function in reversed(functions)}
    caches = {name: FeatureCache(name, each.source_digest) for name, each in unique.items()}
    features: dict[tuple[str, str], np.ndarray] = {}  # by (fingerprint, key)

    def read_cached(key: str) -> bool:
        """Load the entries of `key` into `features`; return whether all of them exist."""
        for name, cache in caches.items():
            if (name, key) not in features and (entry := cache.read(key)) is not None:
                features[name, key] = entry
        return all((name, key) in features for name in caches)

    keys = [layer.compute_cache_key() for layer in layers]
    layers_by_key = dict(zip(keys, layers, strict=True))
    missing = {key for key in layers_by_key if not read_cached(key)}

    def iterate_missing() -> Generator[tuple[str, Items]]:
        for shard in _lock_shards(list(layers_by_key), missing):
            # Another process may have filled the shard since the first look-up.
            pending = [key for key in shard if not read_cached(key)]
            items = _prefetch_items([layers_by_key[key] for key in pending])
            yield from zip(pending, items, strict=True)

    with closing(iterate_missing()) as inputs:
        for key, items in track_progress(inputs, "embed", len(missing)):
            layer = layers_by_key[key]
            for name, function in unique.items():
                if (name, key) in features:
                    continue
                rows = np.asarray(function.run(items, layer.kind))
                if rows.shape[:1] != (len(items),):
                    raise AGLError(
                        f"{name} returned features of shape {rows.shape} for {layer.label!r}; "
                        f"expected one row for each of its {len(items)} items"
                    )
                caches[name].write(key, rows, repr(layer.label))
                features[name, key] = rows
    return [[features[function.fingerprint, key] for key in keys] for function in functions]


def _prefetch_items(layers: Sequence[Layer]) -> Iterator[Items]:
    """Decode in threads, at most `READER_THREAD_COUNT` layers ahead of the consumer."""
    with ThreadPoolExecutor(READER_THREAD_COUNT) as pool:
        pending: deque[Future[Items]] = deque()
        for layer in layers:
            pending.append(pool.submit(layer.read_items))
            if len(pending) > READER_THREAD_COUNT:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _lock_shards(keys: list[str], missing: Collection[str]) -> Iterator[list[str]]:
    """Yield the missing keys of each shard under its lock, deferring shards that are locked."""
    shards = deque((shard, False) for shard in batched(keys, SHARD_SIZE))
    while shards:
        shard, blocking = shards.popleft()
        if not (pending := [key for key in shard if key in missing]):
            continue
        name = Path(FEATURES_DIRECTORY, "locks", f"{shard[0][:2]}.lock")
        with acquire_cache_lock(name, blocking) as is_available:
            if is_available:
                yield pending
            else:
                shards.append((shard, True))

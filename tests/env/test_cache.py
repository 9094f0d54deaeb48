import errno
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import toys
from agl_env import store
from agl_env.core.blind_optimum import get_blind_optimum
from agl_env.errors import AGLError
from agl_env.features.cache import FeatureCache, FeatureFunction, embed_scenes


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("AGL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


class CountingEncoder:
    def __init__(self, interrupt_at=None):
        self.call_count, self.interrupt_at = 0, interrupt_at

    def embed(self, scenes, fingerprint="counting", source_digest=None):
        function = FeatureFunction(fingerprint, self.encode, source_digest)
        return embed_scenes(scenes, "search", [function])[0]

    def encode(self, items, kind):
        if self.call_count == self.interrupt_at:
            raise KeyboardInterrupt
        self.call_count += 1
        return toys.ColourEncoder().encode(items, kind)


def make_scenes(count):
    return [toys.make_labelled_scene(index) for index in range(count)]


def fail_writes(monkeypatch, directory, code):
    """Permission bits do not bind root, so fail the `mkdir` that precedes every write instead."""
    mkdir = Path.mkdir

    def failing_mkdir(path, *args, **kwargs):
        if path.is_relative_to(directory):
            raise OSError(code, os.strerror(code))
        mkdir(path, *args, **kwargs)

    monkeypatch.setattr(Path, "mkdir", failing_mkdir)


def test_key_depends_on_content_lattice_gap_and_fingerprint():
    encoder, scene = CountingEncoder(), toys.make_labelled_scene(1, (10, 10))
    coarse = replace(scene, shape=(5, 5))
    encoder.embed([scene, replace(scene, id="renamed")])
    encoder.embed([scene])
    assert encoder.call_count == 1
    encoder.embed([toys.make_labelled_scene(2, (10, 10)), coarse, replace(coarse, gap=0.25)])
    encoder.embed([scene], "other weights")
    assert encoder.call_count == 5


def test_changed_source_digest_invalidates_an_entry():
    encoder, call_counts = CountingEncoder(), []
    for source_digest in (None, "first", "first", "second", "second"):
        encoder.embed(make_scenes(1), source_digest=source_digest)
        call_counts.append(encoder.call_count)
    assert call_counts == [1, 1, 1, 2, 2]


def test_encoder_with_per_kind_fingerprints_is_cached_by_kind():
    class PerKindEncoder(toys.ColourEncoder):
        def fingerprint_of(self, kind):
            return f"colour-{kind}"

    functions = [FeatureFunction.from_encoder(PerKindEncoder(), x) for x in ("search", "ground")]
    assert [function.fingerprint for function in functions] == ["colour-aerial", "colour-ground"]


def test_interrupted_embedding_keeps_finished_entries():
    scenes, encoder = make_scenes(5), CountingEncoder()
    with pytest.raises(KeyboardInterrupt):
        CountingEncoder(interrupt_at=3).embed(scenes)
    assert [rows[0, 0] for rows in encoder.embed(scenes)] == [0, 1, 2, 3, 4]
    assert encoder.call_count == 2


@pytest.mark.parametrize("corrupt", [lambda b: b"", lambda b: b[:-9], lambda b: b[:-2] + b"xx"])
def test_corrupt_entry_is_recomputed(cache_directory, corrupt):
    encoder = CountingEncoder()
    (expected,) = encoder.embed(make_scenes(1))
    (entry,) = cache_directory.rglob("*.safetensors")
    entry.write_bytes(corrupt(entry.read_bytes()))
    assert (encoder.embed(make_scenes(1))[0] == expected).all()
    assert encoder.call_count == 2


def test_concurrent_callers_encode_each_scene_once(cache_directory):
    scenes, encoders = make_scenes(30), [CountingEncoder() for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda encoder: encoder.embed(scenes), encoders))
    assert sum(encoder.call_count for encoder in encoders) == 30
    assert all([rows[0, 0] for rows in result] == list(range(30)) for result in results)
    assert len([store.read_arrays(path) for path in cache_directory.rglob("*.safetensors")]) == 30


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (np.full((25, 2), np.nan), "NaN"),
        (np.ones((3, 2)), r"shape \(3, 2\)"),
        (None, r"shape \(\)"),
    ],
)
def test_invalid_features_are_rejected_and_not_stored(cache_directory, features, message):
    function = FeatureFunction("invalid", lambda items, kind: features)
    with pytest.raises(AGLError, match=f"{message}.*'scene-0'"):
        embed_scenes(make_scenes(1), "search", [function])
    assert not list(cache_directory.rglob("*.safetensors"))


@pytest.mark.parametrize("code", [errno.EACCES, errno.EROFS])
def test_read_only_cache_serves_old_and_new_entries(cache_directory, monkeypatch, code):
    encoder = CountingEncoder()
    encoder.embed(make_scenes(2))
    fail_writes(monkeypatch, cache_directory, code)
    for _ in range(2):
        assert [rows[0, 0] for rows in encoder.embed(make_scenes(3))] == [0, 1, 2]
    assert encoder.call_count == 3
    prior = gym.make(toys.ENV_ID, grid=2).unwrapped.simulator.tasks.prior
    assert get_blind_optimum(2, 3, prior).sr == pytest.approx(1)
    assert len(list(cache_directory.rglob("*.safetensors"))) == 2


def test_full_disk_is_an_error(cache_directory, monkeypatch):
    fail_writes(monkeypatch, cache_directory, errno.ENOSPC)
    with pytest.raises(OSError, match="No space"):
        FeatureCache("model").write("key", np.ones(2))

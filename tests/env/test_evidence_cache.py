import errno
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Barrier

import numpy as np
import pytest

import toys
from agl_env import interfaces, store
from agl_env.core.feature_tables import FeatureTables
from agl_env.features import cache_entries, evidence_cache
from agl_env.features.extractor import FeatureExtractor

PAIR_COUNT = 3 * 9 * 9  # scenes, goals, cells


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("AGL_CACHE", str(tmp_path))
    return tmp_path


class ScaledMatcher(toys.ColourEncoder):
    describe = toys.ColourEncoder.encode

    def __init__(self, scale=1, is_cached=True):
        self.scale, self.is_cached, self.pair_count = scale, is_cached, 0

    def get_evidence_fingerprint(self, kind):
        return f"scaled-{self.scale}" if self.is_cached else None

    def compare(self, cue, patch, kind):
        self.pair_count += len(cue) if len(cue) > 1 else 0  # one pair probes the width
        return self.scale * (cue - 2 * patch)


def build_tables(matcher, first_scene=0, size=3, control="none", **scene_fields):
    indices = range(first_scene, first_scene + 3)
    scenes = [replace(toys.make_labelled_scene(i, (3, 3)), **scene_fields) for i in indices]
    extractor = FeatureExtractor.build_feature_extractor(toys.ColourEncoder(), matcher=matcher)
    return FeatureTables(scenes, size, "aerial", extractor).apply_control(control)


def test_a_cached_table_is_read_without_comparing():
    first, second = ScaledMatcher(), ScaledMatcher()
    expected = build_tables(first).evidence_table
    np.testing.assert_array_equal(build_tables(second).evidence_table, expected)
    assert (first.pair_count, second.pair_count) == (PAIR_COUNT, 0)


@pytest.mark.parametrize(
    ("scale", "changes"),
    [
        (2, {}),
        (1, {"first_scene": 1}),
        (1, {"size": 2}),
        (1, {"goals": (0, 4)}),
        (1, {"control": "wrong-cue"}),
        (1, {"control": "wrong-scene"}),
    ],
)
def test_a_changed_input_gives_the_uncached_table(scale, changes):
    original = build_tables(ScaledMatcher()).evidence_table
    expected = build_tables(ScaledMatcher(scale, is_cached=False), **changes).evidence_table
    assert not np.array_equal(original, expected)
    actual = build_tables(ScaledMatcher(scale), **changes).evidence_table
    np.testing.assert_array_equal(actual, expected)


def test_options_enter_the_key():
    matcher = ScaledMatcher()
    key = evidence_cache.compute_matcher_key(matcher, ["aerial"])
    interfaces.set_cache_salt(matcher, [("threshold", 2)])
    assert evidence_cache.compute_matcher_key(matcher, ["aerial"]) != key


def test_a_control_on_tensors_shares_the_entry_of_arrays():
    expected = build_tables(ScaledMatcher(), control="wrong-cue").evidence_table
    matcher = ScaledMatcher()
    actual = build_tables(matcher).to("cpu").apply_control("wrong-cue").evidence_table
    np.testing.assert_array_equal(actual.numpy(), expected)
    assert matcher.pair_count == 0


def test_a_matcher_without_a_key_stores_nothing(cache_directory):
    build_tables(ScaledMatcher(is_cached=False))
    assert not (cache_directory / "evidence").exists()


def test_a_damaged_table_is_rebuilt(cache_directory):
    expected, matcher = build_tables(ScaledMatcher()).evidence_table, ScaledMatcher()
    (path,) = cache_directory.glob("evidence/*.safetensors")
    path.write_bytes(path.read_bytes()[:-1] + b"x")
    np.testing.assert_array_equal(build_tables(matcher).evidence_table, expected)
    assert matcher.pair_count == PAIR_COUNT


def test_a_read_only_cache_computes_a_table_once_in_a_process(cache_directory, monkeypatch):
    write_arrays, matcher = store.write_arrays, ScaledMatcher()

    def raise_read_only(*args):
        raise OSError(errno.EROFS, "Read-only file system")

    def write_elsewhere(path, arrays, **metadata):
        if path.is_relative_to(cache_directory):
            raise_read_only()
        write_arrays(path, arrays, **metadata)

    monkeypatch.setattr(store, "write_arrays", write_elsewhere)
    monkeypatch.setattr(cache_entries, "FileLock", raise_read_only)
    np.testing.assert_array_equal(*(build_tables(matcher).evidence_table for _ in range(2)))
    assert matcher.pair_count == PAIR_COUNT


def test_workers_that_miss_together_compute_once(monkeypatch):
    barrier, calls, acquire = Barrier(2), [], evidence_cache.acquire_cache_lock

    def acquire_after_both_miss(name):
        barrier.wait(timeout=60)
        return acquire(name)

    def compute_table():
        calls.append(None)
        return np.arange(3.0)

    monkeypatch.setattr(evidence_cache, "acquire_cache_lock", acquire_after_both_miss)
    with ThreadPoolExecutor(2) as pool:
        tables = pool.map(evidence_cache.load_evidence_table, ["key"] * 2, [compute_table] * 2)
        assert [table.tolist() for table in tables] == [[0, 1, 2]] * 2
    assert len(calls) == 1

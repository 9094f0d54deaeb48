"""Packaged runs: `agl package`, `pretrained` and `hf://`. No test uses the network."""

import shutil

import gymnasium as gym
import huggingface_hub.constants
import numpy as np
import pytest

from agl_encoders.dense.matcher import DenseMatcher
from agl_encoders.pretrained import runs
from agl_env.core import feature_tables
from agl_env.errors import AGLError
from agl_experiments import load_agent, read_results
from agl_experiments.artifacts.packaging import ABSOLUTE_PATH, package_run
from agl_experiments.cli.main import main
from agl_experiments.config import Config
from agl_experiments.evaluate import evaluate
from agl_experiments.run import compute_batch_key
from agl_experiments.sweep import sweep
from pretrained_toys import train_dense_run
from sweep_toys import BASE, write_images

COMMIT = "a" * 40


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("private")
    run = train_dense_run(root)
    (run / "calibration.json").write_text('{"format": 1}')
    assert main(["package", str(run), "--out", str(root / "package")]) == 0
    shutil.rmtree(root / "matcher")
    return root


@pytest.fixture
def pretrained(root, monkeypatch):
    monkeypatch.setattr(runs, "PRETRAINED_DIRECTORY", root / "package")


@pytest.fixture
def hub_snapshot(root, tmp_path, monkeypatch):
    """The package as the cached snapshot of the repository me/run, in offline mode."""
    repo = tmp_path / "hub/models--me--run"
    snapshot = shutil.copytree(root / "package", repo / "snapshots" / COMMIT)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(COMMIT)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return snapshot


def test_a_package_has_the_files_that_the_hub_loader_downloads_and_no_local_path(root):
    paths = list((root / "package").iterdir())
    assert {path.name for path in paths} == set(runs.HUB_FILES)
    assert not any(root.name.encode() in path.read_bytes() for path in paths)
    config = load_agent(root / "package").config
    assert (config.data, config.matcher) == (("images",), "dense")


def test_pretrained_scores_as_its_run_did(root, pretrained):
    (row,), (expected,) = evaluate("pretrained", data=root / "images"), read_results(root / "run")
    assert row == expected | {"agent": "pretrained"}


def test_pretrained_recognises_its_training_images_under_other_names(root, pretrained, tmp_path):
    write_images(tmp_path, ["new.png"], seed=9)
    shutil.copy(root / "images/train/train-1.png", tmp_path / "renamed.png")
    (row,) = evaluate("pretrained", data=tmp_path, split="all")
    assert (row["scenes"], row["seen_scenes"]) == (2, 1)


def test_pretrained_accepts_the_scene_size_of_other_data(pretrained, tmp_path):
    data = write_images(tmp_path, ["large.png"], seed=9)
    (row,) = evaluate("pretrained", data=data, split="all", settings={"scene_size": 20})
    assert row["scenes"] == 4


@pytest.mark.parametrize("matcher", ["pretrained", "dense:hf://me/run"])
def test_an_environment_gets_the_evidence_of_the_runs_matcher(
    root, pretrained, hub_snapshot, matcher
):
    def get_evidence(matcher):
        env = gym.make("AGL/Raster-v0", root=root / "images", grid=3, matcher=matcher)
        return env.reset(seed=0)[0]["match"]

    np.testing.assert_array_equal(get_evidence(matcher), get_evidence(f"dense:{root / 'run'}"))


@pytest.mark.parametrize("source", ["hf://me/run", f"hf://me/run@{COMMIT}"])
def test_a_hub_run_loads_from_its_cache(hub_snapshot, source):
    agent = load_agent(source)
    assert (agent.directory, agent.name) == (hub_snapshot, source)


def test_a_hub_run_cannot_import_code(hub_snapshot):
    path = hub_snapshot / "config.toml"
    path.write_text(path.read_text().replace('"texture"', '"their_module:Encoder"'))
    with pytest.raises(AGLError, match="would import and run 'their_module:Encoder'"):
        evaluate("hf://me/run")


@pytest.mark.parametrize("source", ["hf://me/other", "hf://a/b/c"])
def test_an_unavailable_repository_is_named_in_one_line(hub_snapshot, source, capsys):
    assert main(["eval", source]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert f"cannot download {source}" in line


def test_packaging_replaces_a_package_but_not_a_run(root):
    assert len(package_run(root / "run", root / "package")) == len(runs.HUB_FILES)
    with pytest.raises(AGLError, match="holds a different run"):
        package_run(root / "package", root / "run")


def test_local_paths_are_told_from_hub_names():
    local = ["/a/w.npy", "timm:/a/b", "open_clip:ViT-B-32//a/b.pt", r"piis:C:\runs"]
    remote = ["texture", "timm:timm/resnet18", "dense:hf://me/run", "open_clip:ViT-B-32/openai"]
    assert [spec for spec in local + remote if ABSOLUTE_PATH.search(spec)] == local


@pytest.mark.skipif(not runs.PRETRAINED_DIRECTORY.exists(), reason="no weights in this checkout")
def test_the_shipped_run_is_a_small_package_that_uses_the_cue():
    paths = list(runs.PRETRAINED_DIRECTORY.iterdir())
    assert sum(path.stat().st_size for path in paths) <= 5_000_000
    assert load_agent("pretrained").config.matcher == "dense"
    (row,) = evaluate("pretrained", split="val", protocol="uniform", trials=1)
    assert row["lift"] > 0.1 and row["data"] == "synthetic"


def test_only_a_matcher_that_the_run_fits_splits_batches_by_seed(root, pretrained):
    def count_batches(matcher):
        configs = (Config.load(agent="dyncur-match", matcher=matcher, seed=s) for s in range(3))
        return len(set(map(compute_batch_key, configs)))

    matchers = "pretrained", f"dense:{root / 'package'}", "dense", "learned"
    assert list(map(count_batches, matchers)) == [1, 1, 3, 3]


def test_a_later_evaluation_reads_the_cached_evidence(root, pretrained, monkeypatch):
    compare, pair_counts = DenseMatcher.compare, []

    def count_pairs(self, cue, patch, kind):
        pair_counts.append(len(cue))
        return compare(self, cue, patch, kind)

    monkeypatch.setattr(DenseMatcher, "compare", count_pairs)
    evaluate("pretrained", data=root / "images")
    assert pair_counts == [1]  # the probe of the evidence's width


def test_a_sweep_over_a_trained_matcher_builds_each_table_once(
    root, pretrained, tmp_path, monkeypatch
):
    load_table, keys = feature_tables.load_evidence_table, []

    def record_key(key, compute_table):
        keys.append(key)
        return load_table(key, compute_table)

    monkeypatch.setattr(feature_tables, "load_evidence_table", record_key)
    base = BASE | {"agent": "dyncur-match", "matcher": "pretrained", "data": str(root / "images")}
    base |= {"grid": 3, "budget": 4, "views": 1, "view_gaps": []}
    result = sweep({"seeds": 3, "base": base}, tmp_path, executor="inline")
    assert (len(result.rows), result.failures) == (3, {})
    assert len(keys) == len(set(keys)) == 3  # train, val and test

"""A real two-node Ray cluster on loopback."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from agl_env import store
from agl_experiments.config import Config
from agl_experiments.run import run
from agl_experiments.sweep import sweep
from sweep_toys import BASE, FATAL_SWEEP, SWEEP, read_outputs, wait_until

GATED_BASE = BASE | {
    "reward": {"terms": ["progress", "curiosity", "pbrs", "sweep_toys:wait_at_gate"]}
}


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # binds 127.0.0.1 alone
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.setenv("SWEEP_GATE", str(tmp_path / "gate"))
    monkeypatch.setenv("HOME", str(tmp_path))  # Ray keeps a token there
    utils = pytest.importorskip("ray.cluster_utils")
    monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)  # read at import
    # With the dashboard and usage statistics off, this process still asks cloud metadata servers.
    monkeypatch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
    cluster = utils.Cluster()
    try:
        options = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 80 << 20}
        for _ in range(2):
            cluster.add_node(node_ip_address="127.0.0.1", include_dashboard=False, **options)
        monkeypatch.setenv("RAY_ADDRESS", cluster.address)
        yield cluster
    finally:
        cluster.shutdown()


def test_a_sweep_survives_losing_a_worker_and_then_a_node(cluster, tmp_path):
    gate, directory = tmp_path / "gate", tmp_path / "out"

    def wait_for_workers(count):
        wait_until(lambda: len(list(tmp_path.glob("pid-*"))) >= count)
        return [int(path.name.removeprefix("pid-")) for path in tmp_path.glob("pid-*")]

    def inject_failures():
        try:
            os.kill(wait_for_workers(2)[0], signal.SIGKILL)
            wait_for_workers(3)  # its job is running again
            [node] = cluster.worker_nodes
            node.kill_raylet(check_alive=False)
        finally:
            gate.unlink()

    gate.touch()
    with ThreadPoolExecutor(1) as pool:
        injection = pool.submit(inject_failures)
        result = sweep(SWEEP | {"base": GATED_BASE}, directory, executor="ray")
    injection.result()
    assert (len(result.rows), result.failures) == (4, {})
    assert not (directory / "shared").exists()  # only finished trials are sent back
    assert not list((store.get_cache_directory() / "sweeps").iterdir())
    for row in result.rows:
        single_run = tmp_path / row["trial"]
        run(Config.load(directory / row["trial"] / "config.toml"), single_run, report=False)
        assert read_outputs(single_run) == read_outputs(directory / row["trial"])

    # Evaluating again sends the stored weights to a node, instead of training there.
    events = set(directory.glob("trials/*/tensorboard/*"))
    result = sweep(SWEEP | {"base": GATED_BASE}, directory, executor="ray", eval={"split": "val"})
    assert [row["split"] for row in result.rows] == ["val"] * 4
    assert set(directory.glob("trials/*/tensorboard/*")) == events


def test_batches_equal_single_runs_and_a_fatal_batch_is_repeated_one_by_one(
    cluster, tmp_path, monkeypatch
):
    """The batches are those of a search: two rounds of proposals, then the best one's seeds."""
    pytest.importorskip("optuna")
    search = {"proposals": 4, "round_size": 2, "space": {"ppo.lr": {"low": 0.001, "high": 0.1}}}
    content = {"seeds": 2, "base": BASE, "search": search}
    result = sweep(content, tmp_path / "out", executor="ray", workers=1)
    assert (len(result.rows), result.failures) == (2, {})
    logs = [path.read_text() for path in result.out.glob("logs/*.log")]
    assert ["training 2 trials as one batch" in text for text in logs] == [True] * 6
    trial_directory = result.out / result.rows[-1]["trial"]
    run(Config.load(trial_directory / "config.toml"), tmp_path / "single", report=False)
    assert read_outputs(tmp_path / "single") == read_outputs(trial_directory)

    monkeypatch.setattr("agl_experiments.sweep.executors.ray.MAX_RETRIES", 0)
    result = sweep(FATAL_SWEEP, tmp_path / "fatal", executor="ray", workers=1)
    assert result.failures == {"fatal-seed0": "its Ray task was lost (WorkerCrashedError)"}
    assert [row["variant"] for row in result.rows] == ["healthy"]

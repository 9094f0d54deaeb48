"""W&B in offline mode, and MLflow on a SQLite file."""

import json
import socket
import struct
import sys
from importlib.util import find_spec

import pytest

from agl_env.errors import AGLError
from agl_experiments import Config
from agl_experiments.artifacts.packaging import package_run
from agl_experiments.artifacts.training_log import read_event_log
from agl_experiments.cli.main import main
from agl_experiments.integrations.trackers import MlflowTracker
from agl_experiments.run import run
from agl_experiments.sweep import sweep
from sweep_toys import SWEEP, make_config, read_outputs

pytestmark = pytest.mark.skipif(
    not (find_spec("wandb") and find_spec("mlflow")), reason="needs the wandb and mlflow extras"
)

CURVE = "ppo/reward_pbrs"


@pytest.fixture(scope="module", autouse=True)
def stay_offline(tmp_path_factory):
    """Route HTTP, that of subprocesses too, to a loopback socket, which must stay unused."""
    root = tmp_path_factory.mktemp("trackers")
    with pytest.MonkeyPatch.context() as patch, socket.create_server(("127.0.0.1", 0)) as proxy:
        variables = {
            "WANDB_MODE": "offline",
            "WANDB_ERROR_REPORTING": "false",
            **{f"WANDB_{name}_DIR": str(root / name) for name in ("CONFIG", "CACHE", "DATA")},
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_TRACKING_URI": f"sqlite:///{root / 'mlflow.db'}",
        }
        for name, value in variables.items():
            patch.setenv(name, value)
        for spell in (str.lower, str.upper):
            patch.delenv(spell("no_proxy"), raising=False)
            for name in ("http_proxy", "https_proxy"):
                patch.setenv(spell(name), f"http://127.0.0.1:{proxy.getsockname()[1]}")
        patch.delenv("WANDB_DIR", raising=False)
        patch.chdir(root)
        yield
        if wandb := sys.modules.get("wandb"):
            wandb.teardown()
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def list_mlflow_runs(experiment):
    client, experiment_id = MlflowTracker.prepare_project(experiment)
    return client.search_runs([experiment_id])


def read_mlflow_curve(mlflow_run):
    history = MlflowTracker.prepare_project("Default")[0].get_metric_history
    return sorted((each.step, each.value) for each in history(mlflow_run.info.run_id, CURVE))


def read_wandb_records(directory):
    """Parse the offline run's log: a 7-byte header, then LevelDB records in 32 KiB blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = directory.glob("wandb/offline-run-*/*.wandb")
    content, offset, payload, records = path.read_bytes(), 7, b"", {}
    while offset < len(content):
        if (remainder := -offset % 32768) < 7:
            offset += remainder
        length, kind = struct.unpack_from("<4xHB", content, offset)
        payload += content[offset + 7 : (offset := offset + 7 + length)]
        if kind in (1, 4):  # a whole record, or its last fragment
            record, payload = Record.FromString(payload), b""
            name = record.WhichOneof("record_type")
            records.setdefault(name, []).append(getattr(record, name))
    return records


def parse_wandb_items(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def check_trackers(directory, mlflow_run, row):
    """Both trackers must hold the directory's own settings, TensorBoard curve and result."""
    config = Config.load(directory / "config.toml")
    expected_curve = [
        (step, pytest.approx(scalars["reward_pbrs"], rel=1e-6))
        for stage, step, scalars in read_event_log(directory)
        if stage == "ppo"
    ]
    assert len(expected_curve) == 3 and read_mlflow_curve(mlflow_run) == expected_curve
    assert (mlflow_run.info.status, mlflow_run.data.metrics["test/sr"]) == ("FINISHED", row["sr"])
    assert mlflow_run.data.params["reward.beta"] == str(config.reward.beta)

    records = read_wandb_records(directory)
    history = [parse_wandb_items(each.item) for each in records["history"]]
    assert [(each["ppo/step"], each[CURVE]) for each in history if CURVE in each] == expected_curve
    summary = parse_wandb_items(item for each in records["summary"] for item in each.update)
    assert (summary["test/sr"], records["exit"][0].exit_code) == (row["sr"], 0)
    assert parse_wandb_items(records["run"][0].config.update)["seed"] == config.seed
    return records["run"][0]


def test_each_trial_of_a_batch_is_a_run_in_both_trackers(tmp_path):
    tracking = {"wandb": "batch", "mlflow": "batch"}
    result = sweep(SWEEP, tmp_path / "betas", workers=1, tracking=tracking)
    assert "4 trials as one batch" in next(result.out.glob("logs/*.log")).read_text()
    mlflow_runs = {each.info.run_name: each for each in list_mlflow_runs("batch")}
    assert len(mlflow_runs) == len(result.rows) == 4
    for row in result.rows:
        directory = result.out / row["trial"]
        wandb_run = check_trackers(directory, mlflow_runs[directory.name], row)
        assert (wandb_run.display_name, wandb_run.project) == (directory.name, "batch")
        assert wandb_run.run_group == mlflow_runs[directory.name].data.tags["group"] == "betas"


def test_tracking_changes_neither_the_identity_nor_the_outputs_of_a_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (row,) = run(make_config(), report=False)
    (directory,) = tmp_path.glob("runs/*")
    weights_time = (directory / "agent.safetensors").stat().st_mtime_ns
    for _ in range(2):  # the finished run is sent once
        run(make_config(tracking={"wandb": "late", "mlflow": "late"}), report=False)
    assert list(tmp_path.glob("runs/*")) == [directory]
    assert (directory / "agent.safetensors").stat().st_mtime_ns == weights_time
    (mlflow_run,) = list_mlflow_runs("late")
    check_trackers(directory, mlflow_run, row)

    run(make_config(tracking={"wandb": "live", "mlflow": "live"}), tmp_path / "live", report=False)
    assert (tmp_path / "live/job.json").read_text() == (directory / "job.json").read_text()
    assert read_outputs(tmp_path / "live") == read_outputs(directory)
    package_run(tmp_path / "live", tmp_path / "package", trust_code=True)
    assert "live" not in (tmp_path / "package/config.toml").read_text()


def test_a_failed_run_resumes_as_the_same_tracker_run(tmp_path, monkeypatch):
    config = make_config(tracking={"mlflow": "resumed"}, eval={"budget": [3, 4]})
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr("agl_experiments.run.evaluate_batch", None)
        run(config, tmp_path, report=False)
    assert [each.info.status for each in list_mlflow_runs("resumed")] == ["FAILED"]
    rows = run(config, tmp_path, report=False)
    (mlflow_run,) = list_mlflow_runs("resumed")
    assert (mlflow_run.info.status, len(read_mlflow_curve(mlflow_run))) == ("FINISHED", 3)
    for row in rows:
        assert mlflow_run.data.metrics[f"test/budget_{row['budget']}/sr"] == row["sr"]


def test_a_tracker_that_fails_does_not_stop_training(tmp_path, monkeypatch, caplog):
    config = make_config(tracking={"mlflow": "outage"})
    with monkeypatch.context() as patch:
        patch.setattr(MlflowTracker, "log_scalars", None)
        (row,) = run(config, tmp_path, report=False)
    assert caplog.text.count("tracking to mlflow:outage stopped") == 1
    run(config, tmp_path, report=False)
    assert [each.data.metrics["test/sr"] for each in list_mlflow_runs("outage")] == [row["sr"]]


def test_an_unusable_store_is_rejected_before_training(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "unknown://store")
    with pytest.raises(AGLError, match=r"cannot log to mlflow: .*omit tracking\.mlflow"):
        run(make_config(tracking={"mlflow": "any"}), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_a_missing_library_names_its_extra(name, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, name, None)
    assert main(["run", f"--tracking.{name}", "any", "--out", str(tmp_path / "out")]) == 2
    assert f"[{name}]" in capsys.readouterr().err

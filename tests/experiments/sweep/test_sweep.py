import csv
import shutil
from pathlib import Path

import pytest
import tomli_w
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from agl_agents.dyncur import DynCur
from agl_encoders.versions import PREPROCESSING_VERSION
from agl_env.errors import AGLError
from agl_experiments import memory, read_results
from agl_experiments.cli.main import main
from agl_experiments.run import run
from agl_experiments.sweep import sweep
from agl_experiments.sweep.executor import SweepJob, TrialRequest
from agl_experiments.sweep.worker import run_sweep_job
from sweep_toys import (
    BASE,
    FATAL_SWEEP,
    SWEEP,
    make_config,
    read_outputs,
    start_agl,
    wait_until,
    write_dataset,
    write_images,
)


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return sweep(SWEEP, tmp_path_factory.mktemp("sweep"), workers=1)


def write_toml(path, content):
    path.write_text(tomli_w.dumps(content))
    return str(path)


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.glob("trials/*/[!.]*")}


def make_job(*configs):
    trials = (TrialRequest(f"trial-{i}", each.model_dump_json()) for i, each in enumerate(configs))
    return SweepJob(tuple(trials), PREPROCESSING_VERSION)


def test_rows_name_their_variant_and_trial(result):
    assert not result.failures
    assert [(r["variant"], r["seed"], r["params"], r["trial"]) for r in result.rows] == [
        (
            f"reward.beta={beta}",
            seed,
            {"reward.beta": beta},
            f"trials/reward.beta={beta}-seed{seed}",
        )
        for beta in (0.0, 0.5)
        for seed in (0, 1)
    ]
    assert read_results(result.out) == result.rows
    table = csv.DictReader((result.out / "results.csv").read_text().splitlines())
    assert [float(row["sr"]) for row in table] == [row["sr"] for row in result.rows]
    assert "reward.beta=0.5" in (result.out / "report.html").read_text()
    assert not list(result.out.glob("trials/*/report.html"))


def test_a_batched_trial_with_shared_pretraining_equals_a_single_run(result, tmp_path):
    assert len(list(result.out.glob("shared/*/pretrain*"))) == 2  # one per seed
    run(make_config(seed=1, reward={"beta": 0.5}), tmp_path, report=False)
    outputs = read_outputs(tmp_path)
    assert outputs == read_outputs(result.out / "trials/reward.beta=0.5-seed1")
    assert outputs[1] != read_outputs(result.out / "trials/reward.beta=0.0-seed1")[1]


def test_each_trial_of_a_batch_has_its_own_log_and_events(result):
    for row in result.rows:
        log_text = (result.out / "logs" / f"{Path(row['trial']).name}.log").read_text()
        assert "training 4 trials as one batch" in log_text
        events = EventAccumulator(str(result.out / row["trial"] / "tensorboard")).Reload()
        assert events.Scalars("pretrain/action_loss")
        has_shaping = any(event.value for event in events.Scalars("ppo/reward_pbrs"))
        assert has_shaping == (row["params"]["reward.beta"] > 0)


def test_a_finished_sweep_starts_no_worker(result, monkeypatch):
    monkeypatch.delattr("agl_experiments.sweep.executors.local.WorkerProcess")
    assert sweep(SWEEP, result.out).rows == result.rows


def test_a_label_with_other_settings_or_imagery_is_rejected(result, monkeypatch):
    times = get_modification_times(result.out)
    with pytest.raises(AGLError, match=r"different ppo\.steps; give another --out"):
        sweep(SWEEP, result.out, ppo={"steps": 64})
    monkeypatch.setattr("agl_experiments.inputs.compute_source_digests", lambda scene: {"edited"})
    with pytest.raises(AGLError, match="different training imagery"):
        sweep(SWEEP, result.out)
    assert get_modification_times(result.out) == times


def test_a_rerun_extends_the_sweep_and_continues_past_failures(result, tmp_path, capsys):
    directory = Path(shutil.copytree(result.out, tmp_path / "out"))
    times = get_modification_times(directory)
    variants = {
        "renamed": {"reward.beta": 0.5},
        "new": {"reward.beta": 2},
        "twin": {"reward.beta": 2.0},
        "failing": {"reward.terms": ["sweep_toys:raise_error"]},
    }
    path = write_toml(tmp_path / "s.toml", {"baseline": "new", "base": BASE, "variants": variants})
    assert main(["sweep", path, "--out", str(directory), "--seeds", "3", "--workers", "1"]) == 1
    output = capsys.readouterr()
    assert "7 of 9 trials to run" in output.err
    assert "trial failing-seed2 failed: RuntimeError: the reward term failed" in output.err
    assert "Traceback" in (directory / "logs/failing-seed2.log").read_text()
    assert "Traceback" not in (directory / "logs/new-seed2.log").read_text()
    assert "blind SR" in output.out and "+0.000" in output.out
    assert times.items() <= get_modification_times(directory).items()
    assert [(r["variant"], r["trial"]) for r in read_results(directory) if r["seed"] == 1] == [
        ("renamed", "trials/reward.beta=0.5-seed1"),
        ("new", "trials/new-seed1"),
        ("twin", "trials/new-seed1"),
    ]


def test_a_worker_that_dies_fails_only_the_trial_at_fault(tmp_path):
    """The surviving trial also checks the stdin that keeps workers from hanging on Windows."""
    grid = {"reward.terms": ["sweep_toys:kill_process", "sweep_toys:check_stdin_is_null"]}
    result = sweep({"seeds": 1, "base": BASE, "grid": grid}, tmp_path, workers=1)
    name = "reward.terms=sweep_toys_kill_process-seed0"
    assert result.failures == {name: "its worker died (Killed)"}
    assert [row["variant"] for row in result.rows] == [f"reward.terms={grid['reward.terms'][1]}"]


def test_a_batch_whose_worker_dies_is_repeated_one_by_one(tmp_path):
    result = sweep(FATAL_SWEEP, tmp_path, workers=1)
    assert result.failures == {"fatal-seed0": "its worker died (Killed)"}
    assert [row["variant"] for row in result.rows] == ["healthy"]
    assert "2 trials as one batch" in (tmp_path / "logs/healthy-seed0.log").read_text()


def record_batch_sizes(monkeypatch, max_size):
    """Make `fit_batch` run out of memory above `max_size` trials; return the sizes it gets."""
    sizes, fit_batch = [], DynCur.fit_batch

    def fit_within_memory(agents, trainings):
        sizes.append(len(agents))
        if len(agents) > max_size:
            raise torch.OutOfMemoryError
        return fit_batch(agents, trainings)

    monkeypatch.setattr(DynCur, "fit_batch", staticmethod(fit_within_memory))
    return sizes


def test_a_batch_that_runs_out_of_memory_is_halved(tmp_path, monkeypatch):
    sizes = record_batch_sizes(monkeypatch, max_size=2)
    job = make_job(*(make_config(seed=seed) for seed in range(4)))
    assert (run_sweep_job(job, tmp_path), sizes) == ([None] * 4, [4, 2, 2])


def test_a_batch_is_bounded_by_the_estimated_memory(tmp_path, monkeypatch):
    sizes = record_batch_sizes(monkeypatch, max_size=3)
    trial_bytes = DynCur.estimate_trial_bytes(make_config(), BASE["budget"])
    monkeypatch.setattr(memory, "CPU_BATCH_BYTES", 2 * trial_bytes)
    job = make_job(*(make_config(seed=seed) for seed in range(3)))
    assert (run_sweep_job(job, tmp_path), sizes) == ([None] * 3, [1, 2])


def test_a_trial_with_a_damaged_file_fails_alone_in_its_batch(tmp_path):
    (tmp_path / "trials/trial-0").mkdir(parents=True)
    (tmp_path / "trials/trial-0/job.json").write_text("{")
    first, second = run_sweep_job(make_job(make_config(), make_config(seed=1)), tmp_path)
    assert "job.json is damaged" in first and second is None


def is_process_alive(pid):
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


@pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="reads /proc")
def test_a_killed_sweep_ends_its_workers_and_resumes_exactly(result, tmp_path, monkeypatch):
    gate, directory = tmp_path / "gate", tmp_path / "out"
    monkeypatch.setenv("SWEEP_GATE", str(gate))
    gate.touch()
    # The additional term is 0, so the trials must equal those without it.
    terms = ["progress", "curiosity", "pbrs", "sweep_toys:wait_at_gate"]
    content = SWEEP | {"base": BASE | {"reward": {"terms": terms}}}
    path = write_toml(tmp_path / "s.toml", content)
    with start_agl("sweep", path, "--out", directory, "--workers", 2) as parent:
        try:
            wait_until(lambda: len(list(tmp_path.glob("pid-*"))) == 2 or parent.poll() is not None)
            pids = [file.name.removeprefix("pid-") for file in tmp_path.glob("pid-*")]
            assert [is_process_alive(pid) for pid in pids] == [True, True]
        finally:
            parent.kill()
    try:
        wait_until(lambda: not any(map(is_process_alive, pids)), timeout_seconds=30)
    finally:
        gate.unlink()
    sweep(content, directory, workers=1)
    assert read_outputs(directory) == read_outputs(result.out)


def test_a_sweep_whose_data_has_moved_resumes_in_its_default_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    content = {"seeds": 1, "base": BASE}
    first = sweep(content, data=write_dataset(tmp_path / "before/city"))
    weights = first.out / "trials/dyncur-seed0/agent.safetensors"
    modification_time = weights.stat().st_mtime_ns
    (tmp_path / "before").rename(tmp_path / "after")
    moved = sweep(content, data=str(tmp_path / "after/city"))
    assert (moved.out, moved.rows) == (first.out, first.rows)
    assert weights.stat().st_mtime_ns == modification_time

    monkeypatch.setattr("agl_experiments.sweep.runner.TrialRunner.run_variants", lambda *_: [])
    assert sweep(content, data=str(tmp_path / "after/city"), budget=5).out != first.out
    write_images(tmp_path / "after/city/test", ["added.png"], seed=9)
    assert sweep(content, data=str(tmp_path / "after/city")).out != first.out

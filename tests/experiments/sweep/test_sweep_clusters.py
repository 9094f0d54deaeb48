"""The requests of the Slurm and Ray executors, against test doubles. No cluster is started."""

import os
import sys
from types import SimpleNamespace

import pytest

from agl_env.errors import AGLError
from agl_experiments.sweep import sweep
from agl_experiments.sweep.executor import SweepResources
from agl_experiments.sweep.executors import ray as ray_executor
from agl_experiments.sweep.executors import slurm as slurm_executor
from sweep_toys import BASE, FATAL_SWEEP

# sbatch saves the script and its environment, and its tasks run when the queue is next polled.
SLURM_COMMANDS = {
    "sbatch": """cp "$1" "$0.sh"; env > "$0.env"; echo >> "$0.count"; touch "$0.pending"
        echo Submitted batch job $(wc -l < "$0.count")""",
    "srun": 'shift 5; exec "$@"',
    "squeue": """cd "${0%/*}"; rm sbatch.pending || exit 0; id=$(($(wc -l < sbatch.count)))
        last=$(sed -n 's/.*--array=0-\\([0-9]*\\).*/\\1/p' sbatch.sh)
        [ "$last" ] || SLURM_JOB_ID=$id sh sbatch.sh >&2
        for task in $(seq 0 "${last:--1}"); do
            SLURM_JOB_ID=$id SLURM_ARRAY_JOB_ID=$id SLURM_ARRAY_TASK_ID=$task sh sbatch.sh >&2
        done; true""",
    "scontrol": 'touch "${0%/*}/requeued"',
    "scancel": "true",
}


@pytest.fixture
def slurm_bin(tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    (tmp_path / "bin").mkdir()
    for name, text in SLURM_COMMANDS.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.setattr(slurm_executor, "POLL_INTERVAL_SECONDS", 0)
    return tmp_path / "bin"


def test_slurm_runs_a_batch_from_an_allocation_into_a_path_with_percent_signs(
    slurm_bin, tmp_path, monkeypatch
):
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "4000")
    monkeypatch.setenv("SLURM_CONF", "cluster.conf")
    directory = tmp_path / "50%accurate" / "%j"
    result = sweep({"seeds": 2, "base": BASE}, directory, executor="slurm", batch_size=2)
    assert ([row["seed"] for row in result.rows], result.failures) == ([0, 1], {})
    assert "50%" not in (slurm_bin / "sbatch.sh").read_text()
    variables = (slurm_bin / "sbatch.env").read_text().splitlines()
    assert [line for line in variables if line.startswith("SLURM_")] == ["SLURM_CONF=cluster.conf"]
    assert os.environ["SLURM_MEM_PER_CPU"] == "4000"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["50%accurate", "bin"]


def test_slurm_repeats_a_killed_batch_one_by_one(slurm_bin, tmp_path):
    result = sweep(FATAL_SWEEP, tmp_path / "out", executor="slurm", batch_size=2)
    assert result.failures == {"fatal-seed0": "Slurm job 2_1 was cancelled, killed or timed out"}
    assert [row["variant"] for row in result.rows] == ["healthy"]
    assert "2 trials as one batch" in (result.out / "logs/healthy-seed0.log").read_text()


def test_slurm_options_replace_the_defaults_and_a_timeout_is_not_requeued(slurm_bin, tmp_path):
    options = {"cpus-per-task": "4", "job-name": "mine", "time": "2"}
    content = {"seeds": 1, "base": BASE | {"reward": {"terms": ["sweep_toys:signal_timeout"]}}}
    result = sweep(content, tmp_path / "out", executor="slurm", sbatch=options)
    lines = (slurm_bin / "sbatch.sh").read_text().splitlines()
    for name, value in options.items():
        assert [line for line in lines if f"--{name}=" in line] == [f"#SBATCH --{name}={value}"]
    assert not (slurm_bin / "requeued").exists() and not list(result.out.glob(".slurm*"))
    assert "timed-out" in result.failures["dyncur-seed0"]


@pytest.mark.parametrize(
    ("limit", "minutes"),
    [
        *[("90", 90), ("5:30", 5), ("2:10:00", 130)],
        *[("1-2", 1560), ("1-2:03", 1563), ("1-0:3:9", 1443)],
        *[("0", float("inf")), ("UNLIMITED", float("inf"))],
    ],
)
def test_each_format_of_a_slurm_time_limit_is_parsed(limit, minutes):
    assert slurm_executor.parse_time_limit(limit) == minutes


def test_ray_is_never_asked_to_start_a_cluster(tmp_path, monkeypatch):
    init_calls = []
    ray = SimpleNamespace(is_initialized=lambda: False, init=lambda *a, **_: init_calls.append(a))
    monkeypatch.setattr(ray_executor, "import_extra", lambda *_: ray)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ADDRESS", "local")
    with pytest.raises(AGLError, match="ray start --head"):
        next(ray_executor.execute_jobs([], tmp_path, SweepResources()))
    assert not init_calls


@pytest.mark.parametrize(("gpus", "max_calls"), [(0, 0), (0.5, 1)])
def test_a_ray_worker_runs_only_one_job_on_a_gpu(gpus, max_calls, tmp_path):
    """Ray may assign its next job another GPU, which a process that has used CUDA cannot use."""
    requested = {}
    ray = SimpleNamespace(remote=lambda **options: requested.update(options) or (lambda task: task))
    assert not list(ray_executor._run_tasks(ray, [], tmp_path, SweepResources(gpus=gpus), "token"))
    assert (requested["num_gpus"], requested["max_calls"]) == (gpus, max_calls)

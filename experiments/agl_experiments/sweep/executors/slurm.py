"""The Slurm executor: one job array, through submitit. The sweep's directory must be shared."""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from math import ceil, inf
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from agl_env.errors import AGLError, import_extra
from agl_experiments.sweep.executor import (
    Completions,
    SweepJob,
    SweepResources,
    get_log_path,
    split_jobs,
)
from agl_experiments.sweep.worker import SINGLE_THREAD_ENVIRONMENT, run_sweep_job

DEFAULT_TIME_LIMIT_MINUTES = 240
POLL_INTERVAL_SECONDS = 5
# These configure the Slurm client. Other SLURM_ variables describe the enclosing allocation.
CLIENT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


def parse_time_limit(limit: str) -> float:
    """Return the whole minutes of M, M:S, H:M:S, D-H, D-H:M or D-H:M:S; inf for no limit."""
    units = (1440, 60, 1) if "-" in limit else (60, 1) if limit.count(":") == 2 else (1,)
    numbers = map(int, re.findall(r"\d+", limit))
    return sum(number * unit for number, unit in zip(numbers, units, strict=False)) or inf


def execute_jobs(
    jobs: Sequence[SweepJob], directory: Path, resources: SweepResources
) -> Completions:
    """Run jobs as one Slurm job array; see `Executor`.

    Raises:
        AGLError: Slurm is not available, or rejects the array.
    """
    submitit = import_extra("submitit", "slurm")
    if not all(map(shutil.which, ("sbatch", "srun", "squeue"))):
        raise AGLError("Slurm's commands are not on the PATH; run the sweep on a login node")
    # By default each CPU trial is a job of its own, and GPU batches are as large as they can be.
    is_batched = resources.gpus or resources.batch_size
    default_worker_count = 1 if is_batched else sum(len(job.trials) for job in jobs)
    batches = split_jobs(jobs, resources.workers or default_worker_count, resources)
    # In submitit's spelling, or its own #SBATCH line would follow the user's and override it.
    options = {name.replace("-", "_"): value for name, value in resources.sbatch.items()}
    options.setdefault("time", str(DEFAULT_TIME_LIMIT_MINUTES))
    temporary_directory, running = _create_submission_directory(directory), {}
    try:
        executor = submitit.SlurmExecutor(temporary_directory)
        executor.update_parameters(
            job_name="agl-sweep",
            # submitit treats a signal before this time as pre-emption, and requeues the job.
            time=parse_time_limit(options["time"]),
            cpus_per_task=1,
            gpus_per_node=ceil(resources.gpus) or None,
            array_parallelism=resources.workers or len(batches),
            setup=[f"export {name}={value}" for name, value in SINGLE_THREAD_ENVIRONMENT.items()],
            additional_parameters=options,
        )
        running = _submit_array(executor, batches, directory)
        while running:
            time.sleep(POLL_INTERVAL_SECONDS)
            queued_ids = _list_queued_jobs()
            for batch, slurm_job in list(running.items()):
                if queued_ids is None or slurm_job.job_id in queued_ids:
                    continue
                del running[batch]
                if slurm_job.paths.result_pickle.exists() and slurm_job.exception() is None:
                    names = (trial.name for trial in batch.trials)
                    yield from zip(names, slurm_job.result(), strict=True)
                    continue
                _append_to_logs(slurm_job.stderr() or "", batch, directory)
                if len(batch.trials) > 1:  # repeated one by one, so only the trial at fault fails
                    single_jobs = batch.split_trials(len(batch.trials))
                    running |= _submit_array(executor, single_jobs, directory)
                else:
                    message = f"Slurm job {slurm_job.job_id} was cancelled, killed or timed out"
                    yield batch.trials[0].name, message
    finally:
        if running:
            subprocess.run(["scancel", *(job.job_id for job in running.values())], check=False)
        shutil.rmtree(temporary_directory, ignore_errors=True)


def _submit_array(
    executor: Any, batches: Sequence[SweepJob], directory: Path
) -> dict[SweepJob, Any]:
    """Return submitit's job for each batch."""
    from submitit.core.utils import FailedJobError

    try:
        with _hide_allocation_variables():
            array = executor.map_array(run_sweep_job, batches, [str(directory)] * len(batches))
    except FailedJobError as error:
        reason = str(error).strip().partition("\n")[0]
        raise AGLError(f"Slurm rejected the jobs ({reason}); check --sbatch") from error
    return dict(zip(batches, array, strict=True))


def _create_submission_directory(directory: Path) -> str:
    """Slurm and submitit expand "%" in this path, so use the nearest ancestor without one."""
    directory = directory.resolve()
    parent = next(path for path in (directory, *directory.parents) if "%" not in str(path))
    try:
        return mkdtemp(prefix=".slurm-", dir=parent)
    except PermissionError as error:
        raise AGLError(
            f"Slurm's job files need a path without %, and {parent} is not writable; "
            "give another --out"
        ) from error


@contextmanager
def _hide_allocation_variables() -> Generator[None]:
    """Jobs inherit the environment, and srun rejects an outer allocation's memory or CPU masks."""
    names = [name for name in os.environ if name.startswith("SLURM_")]
    hidden = {name: os.environ.pop(name) for name in names if name not in CLIENT_VARIABLES}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _list_queued_jobs() -> set[str] | None:
    """Return the IDs of this user's jobs, or None while Slurm does not respond.

    submitit queries sacct, which without an accounting database never reports a killed job.
    """
    command = ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i"]
    response = subprocess.run(command, capture_output=True, text=True, check=False)
    return None if response.returncode else set(response.stdout.split())


def _append_to_logs(text: str, batch: SweepJob, directory: Path) -> None:
    for trial in batch.trials:
        log_path = get_log_path(directory, trial.name)
        log_path.parent.mkdir(exist_ok=True)
        with log_path.open("a", encoding="utf-8") as file:
            file.write(text)

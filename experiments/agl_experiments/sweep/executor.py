"""The contract of an executor, and the division of jobs among its workers."""

from collections import Counter
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from math import ceil
from pathlib import Path
from typing import NamedTuple

EXECUTORS = {
    "local": "agl_experiments.sweep.executors.local:execute_jobs",
    "inline": "agl_experiments.sweep.executors.inline:execute_jobs",
    "ray": "agl_experiments.sweep.executors.ray:execute_jobs",
    "slurm": "agl_experiments.sweep.executors.slurm:execute_jobs",
}
TRIALS_DIRECTORY, SHARED_DIRECTORY, LOGS_DIRECTORY = "trials", "shared", "logs"

CPU_BATCH_SIZE = 5  # larger batches gain nothing on one thread, and balance worse
GPU_BATCH_SIZE = 200  # a trial holds up to 4 open files, and the usual limit is 1,024


class TrialRequest(NamedTuple):
    """One trial, in a form that can be sent to another process.

    Attributes:
        name: The name of its directory.
        config_json: Its `Config`, as JSON.
        stage_key: Equal for trials that share their matcher and their pretraining.
    """

    name: str
    config_json: str
    stage_key: str = ""


@dataclass(frozen=True)
class SweepJob:
    """Trials with equal batch keys, for one worker, and the sweep's preprocessing version."""

    trials: tuple[TrialRequest, ...]
    preprocessing_version: int

    def split_trials(self, job_count: int) -> list[SweepJob]:
        """Divide the trials, in order, into `job_count` jobs of nearly equal size."""
        bounds = [len(self.trials) * index // job_count for index in range(job_count + 1)]
        return [replace(self, trials=self.trials[i:j]) for i, j in pairwise(bounds)]


@dataclass(frozen=True)
class SweepResources:
    """The resource flags of a sweep.

    Attributes:
        workers: Jobs at once. None selects the executor's default.
        gpus: GPUs per job: 0, 1 or a fraction.
        sbatch: Options for Slurm.
        batch_size: The maximum number of trials per job. None selects the device's default.
    """

    workers: int | None = None
    gpus: float = 0
    sbatch: Mapping[str, str] = field(default_factory=dict)
    batch_size: int | None = None


# Yields each trial's name and error message, or None, as it ends. Closing it cancels the rest.
type Completions = Generator[tuple[str, str | None]]
# Divides the jobs with `split_jobs` and runs them, with the sweep's directory for their output.
type Executor = Callable[[Sequence[SweepJob], Path, SweepResources], Completions]


def get_log_path(directory: Path, trial_name: str) -> Path:
    """Return the log file of a trial of the sweep in `directory`."""
    return directory / LOGS_DIRECTORY / f"{trial_name}.log"


def split_jobs(
    jobs: Sequence[SweepJob], worker_count: int, resources: SweepResources
) -> list[SweepJob]:
    """Split jobs into the largest batches that keep `worker_count` workers busy.

    Returns:
        The batches, ordered so that those that share a stage are far apart: one would otherwise
        wait for the other's pretraining.
    """
    trial_count = sum(len(job.trials) for job in jobs)
    max_size = resources.batch_size or (GPU_BATCH_SIZE if resources.gpus else CPU_BATCH_SIZE)
    size = min(max_size, ceil(trial_count / max(worker_count, 1)))
    batches = [batch for job in jobs for batch in job.split_trials(ceil(len(job.trials) / size))]
    stage_counts: Counter[str] = Counter()

    def count_earlier_uses(batch: SweepJob) -> int:
        keys = {trial.stage_key for trial in batch.trials}
        stage_counts.update(keys)
        return max(stage_counts[key] for key in keys)

    return sorted(batches, key=count_earlier_uses)

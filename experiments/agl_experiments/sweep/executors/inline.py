"""The inline executor: jobs run one by one in this process, so plugins need not be importable."""

from collections.abc import Sequence
from pathlib import Path

import torch

from agl_experiments.sweep.executor import Completions, SweepJob, SweepResources, split_jobs
from agl_experiments.sweep.worker import run_sweep_job


def execute_jobs(
    jobs: Sequence[SweepJob], directory: Path, resources: SweepResources
) -> Completions:
    """Run jobs in this process; see `Executor`."""
    thread_count = torch.get_num_threads()  # a job uses one thread, as in a worker process
    try:
        for job in split_jobs(jobs, 1, resources):
            errors = run_sweep_job(job, directory)
            yield from zip((trial.name for trial in job.trials), errors, strict=True)
    finally:
        torch.set_num_threads(thread_count)

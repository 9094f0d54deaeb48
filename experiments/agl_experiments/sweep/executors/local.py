"""The local executor: long-lived worker processes that end with their parent."""

import json
import os
import signal
import sys
from collections import deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE, Popen

import torch

from agl_experiments.sweep.executor import Completions, SweepJob, SweepResources, split_jobs
from agl_experiments.sweep.worker import SINGLE_THREAD_ENVIRONMENT, encode_request

# multiprocessing would import the user's script again in every worker.
WORKER_CODE = "from agl_experiments.sweep.worker import serve_jobs; serve_jobs()"
WORKER_COMMAND = [sys.executable, "-P", "-c", WORKER_CODE]


class WorkerProcess:
    """A subprocess that runs one job at a time, with the given environment variables."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.environment = environment
        self.process = Popen(WORKER_COMMAND, stdin=PIPE, stdout=PIPE, text=True, env=environment)

    def run_job(self, job: SweepJob, directory: Path) -> list[str | None]:
        """Return each trial's error message, or None if it finished.

        Raises:
            ChildProcessError: The process died.
        """
        assert self.process.stdin and self.process.stdout
        with suppress(OSError):  # a dead worker's pipe; Windows reports EINVAL and not EPIPE
            print(encode_request(job, directory), file=self.process.stdin, flush=True)
        if response := self.process.stdout.readline():
            return json.loads(response)
        status = self.process.wait()
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        raise ChildProcessError(f"its worker died ({cause})")

    def stop(self) -> None:
        """Kill the process, close its pipes and wait for it."""
        self.process.kill()
        with suppress(OSError), self.process:
            pass


def build_worker_environments(
    jobs: Sequence[SweepJob], resources: SweepResources
) -> list[dict[str, str]]:
    """Return the environment variables of each worker. GPUs are assigned round-robin."""
    python_path = os.pathsep.join(entry or "." for entry in sys.path)
    common = os.environ | SINGLE_THREAD_ENVIRONMENT | {"PYTHONPATH": python_path}
    get_affinity = getattr(os, "sched_getaffinity", None)
    worker_count = len(get_affinity(0)) if get_affinity else os.cpu_count() or 1
    gpu_variables: list[dict[str, str]] = [{}]
    if resources.gpus:
        # A device "cuda:N" selects its GPU itself. The trials of a job have one device.
        if not any(":" in json.loads(job.trials[0].config_json)["device"] for job in jobs):
            indices = list(map(str, range(torch.cuda.device_count())))
            visible = common.get("CUDA_VISIBLE_DEVICES", ",".join(indices)).split(",")
            gpu_variables = [{"CUDA_VISIBLE_DEVICES": gpu} for gpu in visible[: len(indices)]]
        worker_count = min(worker_count, len(gpu_variables) * int(1 / resources.gpus))
    worker_count = min(resources.workers or worker_count, sum(len(job.trials) for job in jobs))
    return [common | gpu_variables[index % len(gpu_variables)] for index in range(worker_count)]


def execute_jobs(
    jobs: Sequence[SweepJob], directory: Path, resources: SweepResources
) -> Completions:
    """Run jobs in subprocesses; see `Executor`."""
    environments = build_worker_environments(jobs, resources)
    queue = deque(split_jobs(jobs, len(environments), resources))
    workers = [WorkerProcess(environment) for environment in environments[: len(queue)]]
    running: dict[Future[list[str | None]], tuple[int, SweepJob]] = {}
    with ThreadPoolExecutor(len(workers)) as pool:

        def dispatch_jobs() -> None:
            """Give each idle worker a job, restarting it if necessary, or else stop it."""
            busy_indices = {index for index, _ in running.values()}
            for index in sorted(set(range(len(workers))) - busy_indices):
                if not queue or workers[index].process.poll() is not None:
                    workers[index].stop()
                    if not queue:
                        continue
                    workers[index] = WorkerProcess(workers[index].environment)
                job = queue.popleft()
                running[pool.submit(workers[index].run_job, job, directory)] = index, job

        try:
            dispatch_jobs()
            while running:
                future, *_ = wait(running, return_when=FIRST_COMPLETED).done
                index, job = running.pop(future)
                errors: Sequence[str | None] = ()
                try:
                    errors = future.result()
                except ChildProcessError as error:
                    if len(job.trials) == 1:
                        errors = [str(error)]
                    else:  # repeated one by one, so that only the trial at fault fails
                        queue.extend(job.split_trials(len(job.trials)))
                if any(errors):  # the failure may have left CUDA unusable
                    workers[index].stop()
                dispatch_jobs()
                yield from zip((trial.name for trial in job.trials), errors, strict=False)
        finally:
            for worker in workers:
                worker.process.kill()
            wait(running)
            for worker in workers:
                worker.stop()

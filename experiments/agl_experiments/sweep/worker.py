"""Run one job, the same way under every executor. `serve_jobs` is the local worker process."""

import gc
import json
import logging
import os
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import ExitStack, contextmanager
from math import ceil
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

from filelock import FileLock

from agl_env.errors import AGLError
from agl_experiments.config import Config
from agl_experiments.sweep.executor import (
    LOGS_DIRECTORY,
    SHARED_DIRECTORY,
    TRIALS_DIRECTORY,
    SweepJob,
    TrialRequest,
    get_log_path,
)

log = logging.getLogger("agl")

# Floating-point sums depend on the thread count, so every worker uses one thread.
SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"
)


class Failure(NamedTuple):
    """An exception as text, which unlike the exception keeps no tensor alive."""

    message: str
    traceback: str
    is_out_of_memory: bool


def run_sweep_job(job: SweepJob, directory: str | Path) -> list[str | None]:
    """Run or resume the trials of `job`, in batches that fit in memory.

    Args:
        job: The trials.
        directory: The sweep's directory, or a node's temporary stand-in for it.

    Returns:
        For each trial, a one-line error message, or None if it finished.
    """
    directory = Path(directory)
    log_paths = [get_log_path(directory, trial.name) for trial in job.trials]
    (directory / LOGS_DIRECTORY).mkdir(parents=True, exist_ok=True)
    with ExitStack() as locks:
        # A Slurm job of a killed sweep may still run these trials. Sorting prevents a deadlock.
        for path in sorted(log_paths):
            locks.enter_context(FileLock(path.with_name(f".{path.stem}.lock")))
        with _redirect_output(log_paths):
            try:
                failures = _run_batches(job, directory)
            except Exception as error:
                failures = [_describe_failure(error)] * len(job.trials)
        for path, failure in zip(log_paths, failures, strict=True):
            if failure:
                with path.open("a", encoding="utf-8") as file:
                    file.write(failure.traceback)
    return [failure.message if failure else None for failure in failures]


def _run_batches(job: SweepJob, directory: Path) -> list[Failure | None]:
    import torch

    from agl_env.training.devices import select_device
    from agl_experiments.inputs import load_inputs
    from agl_experiments.memory import check_trial_memory, compute_max_batch_size
    from agl_experiments.run import run_batch
    from agl_experiments.train import Trial

    torch.set_num_threads(1)
    trials = {
        name: Trial(Config.load(**json.loads(config_json)), directory / TRIALS_DIRECTORY / name)
        for name, config_json, _ in job.trials
    }
    configs = [trial.config for trial in trials.values()]
    device = select_device(configs[0].device)
    check_trial_memory(configs[0], device)
    inputs = load_inputs(configs[0], job.preprocessing_version)
    max_size = compute_max_batch_size(configs, device)
    queue = deque(job.split_trials(ceil(len(trials) / max_size)))
    failures: dict[str, Failure | None] = {}
    while queue:
        batch = queue.popleft()
        names = [request.name for request in batch.trials]
        errors = run_batch([trials[name] for name in names], inputs, directory / SHARED_DIRECTORY)
        outcomes = [_describe_failure(error) if error else None for error in errors]
        del errors
        failures.update(zip(names, outcomes, strict=True))
        if len(names) > 1 and any(each and each.is_out_of_memory for each in outcomes):
            log.info("%d trials do not fit in memory together; resuming in halves", len(names))
            queue.extendleft(reversed(batch.split_trials(2)))
        if queue:
            gc.collect()  # tracebacks and models form cycles that hold device memory
    return [failures[name] for name in trials]


def _describe_failure(error: Exception) -> Failure:
    from agl_experiments.memory import DeviceMemoryError

    prefix = "" if isinstance(error, AGLError) else f"{type(error).__name__}: "
    message = prefix + str(error).strip().partition("\n")[0]
    text = "".join(traceback.format_exception(error))
    return Failure(message, text, isinstance(error, DeviceMemoryError))


@contextmanager
def _redirect_output(paths: Sequence[Path]) -> Generator[None]:
    """Append all output of this process, native code's too, to the first path as it is written.

    At the end of the block it is appended to the other paths.
    """
    saved_descriptors = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with paths[0].open("a", encoding="utf-8", buffering=1) as file:
        start_offset, handler = paths[0].stat().st_size, logging.StreamHandler(file)
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        for descriptor in saved_descriptors:
            os.dup2(file.fileno(), descriptor)
        try:
            yield
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            log.removeHandler(handler)
            for descriptor, saved in saved_descriptors.items():
                os.dup2(saved, descriptor)
                os.close(saved)
    output = paths[0].read_bytes()[start_offset:]
    for path in paths[1:]:
        with path.open("ab") as copy:
            copy.write(output)


def encode_request(job: SweepJob, directory: Path) -> str:
    """Return the line of input that makes `serve_jobs` run `job`."""
    return json.dumps([job.trials, job.preprocessing_version, str(directory)])


def serve_jobs() -> None:
    """Answer each `encode_request` line on stdin with a JSON line of error messages on stdout."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    requests, responses = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    # On Windows, loading a DLL that inspects stdin, as SciPy's do, blocks while another thread
    # reads from that pipe. So the pipe is read through a private descriptor.
    with Path(os.devnull).open("rb") as null_device:
        os.dup2(null_device.fileno(), 0)
    lines: SimpleQueue[str] = SimpleQueue()

    def read_requests() -> None:
        for line in requests:
            lines.put(line)
        os._exit(0)  # the pipe closes however the parent ends

    threading.Thread(target=read_requests, daemon=True).start()
    try:
        while True:
            trials, version, directory = json.loads(lines.get())
            job = SweepJob(tuple(TrialRequest(*trial) for trial in trials), version)
            print(json.dumps(run_sweep_job(job, directory)), file=responses)
    except BaseException:  # a normal exit would wait for the reader thread's lock on the pipe
        traceback.print_exc()
        os._exit(1)

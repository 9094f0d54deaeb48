"""The Ray executor. Trials run on each node's own disk, and their files are sent back."""

import os
import shutil
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from secrets import token_hex
from typing import Any

from agl_env import store
from agl_env.errors import AGLError, import_extra
from agl_experiments.artifacts.output_directory import TRAINING_FILE
from agl_experiments.sweep.executor import (
    TRIALS_DIRECTORY,
    Completions,
    SweepJob,
    SweepResources,
    get_log_path,
    split_jobs,
)
from agl_experiments.sweep.worker import SINGLE_THREAD_ENVIRONMENT, run_sweep_job

MAX_RETRIES = 3  # of a job whose worker or node was lost; an exception is never retried
RUNTIME_ENVIRONMENT = {"env_vars": SINGLE_THREAD_ENVIRONMENT}
CLEANUP_TIMEOUT_SECONDS = 30
TOKEN_FILE, TOKEN_KEY = ".ray.json", "token"

type TrialFiles = dict[str, bytes]  # by path within a trial's directory
type TrialOutput = tuple[str | None, str, TrialFiles]  # error message, log, and files on success


def execute_jobs(
    jobs: Sequence[SweepJob], directory: Path, resources: SweepResources
) -> Completions:
    """Run jobs as tasks of an existing Ray cluster; see `Executor`.

    Raises:
        AGLError: There is no cluster, or it has no GPU although one is requested.
    """
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray = import_extra("ray", "ray")
    with ExitStack() as stack:
        if not ray.is_initialized():
            _join_cluster(ray)
            stack.callback(ray.shutdown)
        available = ray.cluster_resources()
        if resources.gpus and not available.get("GPU"):
            raise AGLError("the Ray cluster has no GPU; add a node that has, or use --device cpu")
        capacity = available["GPU"] / resources.gpus if resources.gpus else available.get("CPU", 1)
        batches = split_jobs(jobs, resources.workers or int(capacity), resources)
        token = _get_sweep_token(directory)
        yield from _run_tasks(ray, batches, directory, resources, token)
        _clean_nodes(ray, token)


def _join_cluster(ray: Any) -> None:
    address = os.environ.get("RAY_ADDRESS") or "auto"
    remedy = "start one with `ray start --head`, or set $RAY_ADDRESS to its HOST:PORT"
    if address == "local":  # the one address for which Ray would start a cluster
        raise AGLError(f"a sweep only joins an existing Ray cluster; {remedy}")
    try:
        ray.init(address, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise AGLError(f"found no Ray cluster; {remedy}") from error


def _get_sweep_token(directory: Path) -> str:
    """The token names the sweep's directories on nodes, so that a rerun finds its checkpoints."""
    path = directory / TOKEN_FILE
    if not path.exists():
        store.write_json(path, {TOKEN_KEY: token_hex(8)})
    return store.compute_digest(store.read_json(path)[TOKEN_KEY])


def _run_tasks(
    ray: Any, jobs: Sequence[SweepJob], directory: Path, resources: SweepResources, token: str
) -> Completions:
    task = ray.remote(
        num_cpus=1,
        num_gpus=resources.gpus,
        max_retries=MAX_RETRIES,
        # A worker's next job may get another GPU, but CUDA binds a process to its first.
        max_calls=1 if resources.gpus else 0,
        runtime_env=RUNTIME_ENVIRONMENT,
    )(_run_on_node)
    queue, running = deque(jobs), dict[Any, SweepJob]()
    try:
        while queue or running:
            while queue and (resources.workers is None or len(running) < resources.workers):
                job = queue.popleft()
                paths = [directory / TRIALS_DIRECTORY / trial.name for trial in job.trials]
                # A trained trial is only evaluated again, which needs its weights.
                trained = {p.name: _read_files(p) for p in paths if (p / TRAINING_FILE).exists()}
                running[task.remote(job, token, trained)] = job
            [reference], _ = ray.wait(list(running))
            job = running.pop(reference)
            try:
                outputs = ray.get(reference)
            except ray.exceptions.RayError as error:
                if len(job.trials) > 1:  # repeated one by one, so that only the one at fault fails
                    queue.extend(job.split_trials(len(job.trials)))
                    continue
                outputs = [(f"its Ray task was lost ({type(error).__name__})", str(error), {})]
            for trial, (message, log_text, files) in zip(job.trials, outputs, strict=True):
                store.write_text(get_log_path(directory, trial.name), log_text)
                if message is None:
                    _replace_files(directory / TRIALS_DIRECTORY / trial.name, files)
                yield trial.name, message
    finally:
        for reference in running:
            ray.cancel(reference, force=True)


def _get_node_root(token: str) -> Path:
    return store.get_cache_directory() / "sweeps" / token


def _run_on_node(job: SweepJob, token: str, trained: dict[str, TrialFiles]) -> list[TrialOutput]:
    node_id = import_extra("ray", "ray").get_runtime_context().get_node_id()
    directory = _get_node_root(token) / node_id
    for name, files in trained.items():
        _replace_files(directory / TRIALS_DIRECTORY / name, files)
    outputs = []
    for trial, message in zip(job.trials, run_sweep_job(job, directory), strict=True):
        files = {}
        if message is None:
            files = _read_files(directory / TRIALS_DIRECTORY / trial.name)
            shutil.rmtree(directory / TRIALS_DIRECTORY / trial.name)
        log_text = get_log_path(directory, trial.name).read_text("utf-8", "replace")
        outputs.append((message, log_text, files))
    return outputs


def _read_files(directory: Path) -> TrialFiles:
    paths = filter(Path.is_file, directory.rglob("[!.]*"))
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def _replace_files(directory: Path, files: TrialFiles) -> None:
    """Write to a temporary directory and rename it, so that `directory` is never partial."""
    incoming = directory.with_name(f".{directory.name}.partial")
    replaced = directory.with_name(f".{directory.name}.replaced")
    for leftover in (incoming, replaced):
        shutil.rmtree(leftover, ignore_errors=True)
    for name, content in files.items():
        (incoming / name).parent.mkdir(parents=True, exist_ok=True)
        (incoming / name).write_bytes(content)
    if directory.exists():
        directory.rename(replaced)
    incoming.rename(directory)
    shutil.rmtree(replaced, ignore_errors=True)


def _delete_node_root(token: str) -> None:
    shutil.rmtree(_get_node_root(token), ignore_errors=True)


def _clean_nodes(ray: Any, token: str) -> None:
    task = ray.remote(num_cpus=0, max_retries=0, runtime_env=RUNTIME_ENVIRONMENT)(_delete_node_root)
    node_affinity = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
    references = [
        task.options(scheduling_strategy=node_affinity(node["NodeID"], soft=False)).remote(token)
        for node in ray.nodes()
        if node["Alive"]
    ]
    ray.wait(references, num_returns=len(references), timeout=CLEANUP_TIMEOUT_SECONDS)

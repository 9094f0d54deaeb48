"""File names of an output directory, and the lock that reserves it for one job."""

from collections.abc import Callable, Generator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from agl_env import store
from agl_env.errors import AGLError

CONFIG_FILE = "config.toml"
JOB_FILE = "job.json"
AGENT_FILE = "agent.safetensors"
MATCHER_FILE = "matcher.safetensors"
TRAINING_FILE = "training.json"
CALIBRATION_FILE = "calibration.json"
EVALUATION_FILE = "evaluation.json"
RESULTS_FILE = "results.json"
ROUTES_FILE = "routes.safetensors"
IMAGES_FILE = "pictures.safetensors"
REPORT_FILE = "report.html"

type Job = Mapping[str, Any]  # the content of JOB_FILE


def find_changed_key(stored: Job, current: Job) -> str | None:
    """Return the first dotted key of `stored` that has another value in `current`, if any.

    Keys that only `current` has are ignored, since a later version may have added them.
    """
    for key, value in stored.items():
        if isinstance(value, Mapping) and isinstance(current.get(key), Mapping):
            if inner_key := find_changed_key(value, current[key]):
                return f"{key}.{inner_key}"
        elif value != current.get(key):
            return key
    return None


@contextmanager
def lock_output_directory(
    directory: Path, job: Job, find_conflict: Callable[[Job, Job], str | None] = find_changed_key
) -> Generator[None]:
    """Create and lock `directory`, and record `job` in it if it is new.

    Args:
        directory: A path that is new, empty, or holds the same job.
        job: JSON values that identify the job.
        find_conflict: Maps the stored job and `job` to the name of a conflicting value, or None.

    Raises:
        AGLError: `directory` holds other files or another job, or another process has locked it.
    """
    job_path = directory / JOB_FILE
    if directory.exists() and not directory.is_dir():
        raise AGLError(f"{directory} is a file; give a directory as --out")
    if not job_path.exists() and any(directory.glob("[!.]*")):
        raise AGLError(
            f"{directory} already holds other files; give a new or empty directory as --out"
        )
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / ".lock").acquire(blocking=False)
    except Timeout:
        raise AGLError(
            f"another process is writing to {directory}; wait, or give another --out"
        ) from None
    with lock:
        if not job_path.exists():
            store.write_json(job_path, job)
        elif conflict := find_conflict(store.read_json(job_path), job):
            raise AGLError(
                f"{directory} holds a different run (its {conflict} differs); give another --out"
            )
        for partial_file in directory.glob(".*.partial*"):  # left by a killed process
            partial_file.unlink()
        yield

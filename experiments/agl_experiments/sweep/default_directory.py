"""The directory of a sweep that has no `--out`."""

from collections.abc import Collection, Sequence
from glob import escape
from pathlib import Path

from agl_env import store
from agl_env.errors import AGLError
from agl_experiments.artifacts import run_job
from agl_experiments.artifacts.output_directory import JOB_FILE
from agl_experiments.config import EXECUTION_KEYS
from agl_experiments.run import RUNS_DIRECTORY
from agl_experiments.sweep.spec import SweepSpec
from agl_experiments.sweep.trials import VariantInputs

CONTENT_KEY = "content"  # stored in a sweep's job: the result of `compute_content_keys`
DATA_KEYS = ("data", "eval.data")


def get_default_directory(name: str, spec: SweepSpec) -> Path:
    """Name it after the base config and the search, so that more seeds or variants extend it."""
    return RUNS_DIRECTORY / f"{name}-{_compute_spec_digest(spec)[:6]}"


def compute_content_keys(spec: SweepSpec, pairs: Sequence[VariantInputs]) -> list[str]:
    """Identify a sweep as its default name does, but with its scenes in place of their paths."""
    spec_digest = _compute_spec_digest(spec, DATA_KEYS)
    return sorted(
        {
            store.compute_digest(
                spec_digest,
                inputs.preprocessing_version,
                inputs.training_digests,
                [case.scene_digest for case in inputs.cases],
            )
            for inputs in {id(inputs): inputs for _, inputs in pairs}.values()
        }
    )


def record_content_keys(directory: Path, content_keys: Sequence[str]) -> None:
    """Store the keys in the job of the locked `directory`, for `find_moved_sweep`."""
    job = store.read_json(directory / JOB_FILE)
    if job.get(CONTENT_KEY) != content_keys:
        store.write_json(directory / JOB_FILE, job | {CONTENT_KEY: content_keys})


def find_moved_sweep(name: str, content_keys: Collection[str]) -> Path | None:
    """Return the default directory of this sweep from when its data had another path, if any."""
    for directory in sorted(RUNS_DIRECTORY.glob(f"{escape(name)}-{'[0-9a-f]' * 6}")):
        try:
            job = run_job.read_job(directory) or {}
        except AGLError:  # another sweep's damaged file must not block this one
            continue
        if any(key in content_keys for key in job.get(CONTENT_KEY, ())):
            return directory
    return None


def _compute_spec_digest(spec: SweepSpec, ignored_keys: Collection[str] = ()) -> str:
    base = sorted(
        (key, str(value))
        for key, value in spec.base.items()
        if key.partition(".")[0] not in EXECUTION_KEYS and key not in ignored_keys
    )
    search = [spec.search.dump_identity()] if spec.search else []
    return store.compute_digest(base, *search)

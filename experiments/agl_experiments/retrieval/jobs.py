"""The output directories of retrieval jobs, and the data that they run on.

job.json holds a job's settings and, under "inputs", digests of all else that its result depends on.
"""

import logging
import math
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from agl_encoders.retrieval.datasets.settings import RetrievalDataSettings
from agl_encoders.versions import RELEASE_PREPROCESSING_VERSION
from agl_env import store
from agl_env.errors import AGLError
from agl_env.training.devices import select_device
from agl_env.training.distributed import ProcessGroup
from agl_env.training.stage import TrainingStage
from agl_experiments.artifacts import training_log
from agl_experiments.artifacts.output_directory import (
    CONFIG_FILE,
    JOB_FILE,
    RESULTS_FILE,
    Job,
    find_changed_key,
    lock_output_directory,
)
from agl_experiments.artifacts.results import ResultRow, read_results, write_results
from agl_experiments.artifacts.trust import check_stored_plugins
from agl_experiments.config import flatten_tables, format_toml, validate_settings
from agl_experiments.memory import DeviceMemoryError
from agl_experiments.retrieval.settings import InferenceSettings
from agl_experiments.retrieval.sheets import Sheet, write_contact_sheet

# Keys that an older job.json lacks, with the values that its job had.
IMPLICIT_VALUES = {"image_bands": None, "preprocessing_version": RELEASE_PREPROCESSING_VERSION}
PATH_COLUMNS = ("data", "query")  # result columns that change when an input is only renamed

log = logging.getLogger("agl")


@dataclass
class JobOutput:
    """The result rows of an inference job, and its contact sheets by file name."""

    rows: list[ResultRow] = field(default_factory=list)
    sheets: dict[str, Sheet] = field(default_factory=dict)


def resolve_model_name(name: str) -> str:
    """Return the absolute path of `name` if it is a directory, otherwise `name`."""
    path = Path(name).expanduser()
    return str(path.absolute()) if name and path.is_dir() else name


def resolve_output_directory(out: str | Path | None, job: Job) -> Path:
    """Return `out`, or by default a directory under runs/ that is named after `job`."""
    if out:
        return Path(out)
    # Without the unset newer keys, an older training command resumes in the same directory.
    values = {k: v for k, v in job.items() if k not in IMPLICIT_VALUES or v is not None}
    return Path("runs", f"{job['command'].replace(' ', '-')}-{store.compute_digest(values)[:6]}")


def read_stored_job(directory: Path) -> dict[str, Any] | None:
    """Return the content of job.json in `directory`, with `IMPLICIT_VALUES`, if it exists."""
    path = directory / JOB_FILE
    return IMPLICIT_VALUES | store.read_json(path) if path.is_file() else None


def find_job_conflict(stored: Job, current: Job) -> str | None:
    """Return a dotted key that tells two jobs apart, if any.

    Data is compared by content instead of by path wherever `stored` has its digest. An input that
    only one job has, such as that of a later stage, is no conflict.
    """
    implicit = {key: value for key, value in IMPLICIT_VALUES.items() if key in current}
    old, new = flatten_tables(implicit | dict(stored)), flatten_tables(current)
    ignored = {key for key in old if key.startswith("inputs.") and key not in new}
    if "inputs" in stored or "imagery" in stored:
        ignored |= {"data", "generate.data"}
    return find_changed_key({k: v for k, v in old.items() if k not in ignored}, new)


@contextmanager
def open_training_job(
    directory: Path,
    job: Job,
    settings: RetrievalDataSettings,
    device: str,
    memory_keys: Sequence[str],
) -> Generator[TrainingStage]:
    """Lock `directory` for `job`, and yield this process's stage. Only rank 0 writes.

    Args:
        directory: The output directory.
        job: The command, its settings and its "inputs".
        settings: Written to config.toml.
        device: The requested device.
        memory_keys: The settings to lower if the device runs out of memory.

    Raises:
        AGLError: `directory` holds another job, or CUDA runs out of memory.
    """
    process_group, local_device = ProcessGroup.join(select_device(device))
    with ExitStack() as stack:
        logger = None
        if process_group.is_main_process:
            stack.enter_context(lock_output_directory(directory, job, find_job_conflict))
            inputs = store.read_json(directory / JOB_FILE).get("inputs", {}) | job["inputs"]
            store.write_json(directory / JOB_FILE, {**job, "inputs": inputs})
            store.write_text(directory / CONFIG_FILE, format_toml(settings))
            logger = stack.enter_context(training_log.open_event_log(directory))
        process_group.broadcast_value(None)
        try:
            yield TrainingStage(
                "train", job["seed"], local_device, directory, logger, process_group
            )
        except torch.OutOfMemoryError as error:
            raise DeviceMemoryError(
                f"CUDA ran out of memory; lower {' or '.join(memory_keys)}, or use --device cpu"
            ) from error
    if process_group.is_main_process:
        log.info("the model is in %s", directory)
    process_group.close()


def resolve_data_settings(
    directory: str | Path, stored: RetrievalDataSettings, requested: InferenceSettings
) -> RetrievalDataSettings:
    """Return the `stored` data settings of the model in `directory`, overridden by `requested`.

    Raises:
        AGLError: The stored settings name a plugin that `requested` neither names nor trusts.
    """
    keys = set(RetrievalDataSettings.model_fields)
    overrides = requested.model_dump(include=keys, exclude_none=True)
    merged = stored.model_copy(update=overrides)
    if not requested.trust_code:
        named_specs = requested.model_dump(include={"data", "retriever"}).values()
        check_stored_plugins(Path(directory), merged.list_plugin_specs(), named_specs)
    source = validate_settings(RetrievalDataSettings, merged.model_dump(include=keys))
    return source.model_copy(update={"data": source.get_absolute_data()})


@contextmanager
def open_inference_job(
    command: str,
    settings: InferenceSettings,
    source: RetrievalDataSettings,
    inputs: Mapping[str, Any],
    **identity: Any,
) -> Generator[JobOutput]:
    """Lock the output directory, and write the yielded output to it when the block ends.

    Args:
        command: The command's name.
        settings: Its flags.
        source: Its data.
        inputs: Digests of the data and the models.
        **identity: Further keys of job.json.

    Raises:
        AGLError: The directory holds another job, or other results of this one.
    """
    flags = settings.model_dump(mode="json", exclude={"out", "device", "trust_code"})
    job = {"command": command, **flags, **source.model_dump(mode="json"), **identity}
    job["inputs"] = {**inputs, "device": select_device(settings.device).type}
    directory, output = resolve_output_directory(settings.out, job), JobOutput()
    with lock_output_directory(directory, job, find_job_conflict):
        yield output
        if (directory / RESULTS_FILE).exists() and not _are_same(
            read_results(directory), output.rows
        ):
            raise AGLError(f"{directory} holds different results of this job; give another --out")
        for name, sheet in output.sheets.items():
            write_contact_sheet(directory / name, sheet)
        write_results(directory, output.rows)
    log.info("results and images are in %s", directory)


def _are_same(stored_rows: Sequence[ResultRow], rows: Sequence[ResultRow]) -> bool:
    """Compare the stored columns, allowing for rounding in nondeterministic kernels."""

    def is_same_value(old: Any, new: Any) -> bool:
        if isinstance(old, float) and isinstance(new, float):
            return math.isclose(old, new, rel_tol=1e-5, abs_tol=1e-6)
        return old == new

    return len(stored_rows) == len(rows) and all(
        is_same_value(value, row.get(key))
        for stored_row, row in zip(stored_rows, rows, strict=True)
        for key, value in stored_row.items()
        if key not in PATH_COLUMNS
    )

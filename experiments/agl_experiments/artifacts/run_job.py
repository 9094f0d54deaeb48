"""The job file of a run: its settings, and digests of everything that its weights depend on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agl_encoders.versions import PREPROCESSING_VERSION, RELEASE_PREPROCESSING_VERSION
from agl_env import store
from agl_experiments.artifacts.output_directory import (
    JOB_FILE,
    TRAINING_FILE,
    Job,
    find_changed_key,
)
from agl_experiments.config import EXECUTION_KEYS, Config, merge_tables

# Stored keys. Jobs of the first release have no VERSION_KEY and no INPUTS_KEY.
COMMAND_KEY, PACKAGE_COMMAND = "command", "package"
IMAGERY_KEY = "imagery"  # the source images of the training scenes
VERSION_KEY = "preprocessing_version"
INPUTS_KEY = "inputs"
TRAIN_KEY, VAL_KEY, MODELS_KEY, SOURCES_KEY = "train", "val", "models", "plugin_sources"

INPUT_DESCRIPTIONS = {
    TRAIN_KEY: "training data",
    VAL_KEY: "validation data",
    MODELS_KEY: "encoder or matcher model",
}


def dump_settings(config: Config) -> dict[str, Any]:
    """Return the JSON values of all settings that identify a run."""
    return config.model_dump(mode="json", exclude=set(EXECUTION_KEYS))


DEFAULT_SETTINGS = dump_settings(Config())


def get_settings(job: Job) -> dict[str, Any]:
    """Return the `dump_settings` of a run's job. Keys that it predates get their defaults."""
    return merge_tables(DEFAULT_SETTINGS, {key: job[key] for key in job if key in DEFAULT_SETTINGS})


def read_job(directory: Path) -> dict[str, Any] | None:
    """Return the job of `directory`, or None if it has none."""
    return store.read_json(directory / JOB_FILE) if (directory / JOB_FILE).is_file() else None


def read_preprocessing_version(directory: Path) -> int:
    """Return the version that the job in `directory` started with; the latest if it is unused."""
    job = read_job(directory) or {}
    if not job and not (directory / TRAINING_FILE).exists():
        return PREPROCESSING_VERSION
    return job.get(VERSION_KEY, RELEASE_PREPROCESSING_VERSION)


def find_changed_command(stored: Job, current: Job) -> str | None:
    """Return `COMMAND_KEY` if two jobs belong to different commands."""
    return COMMAND_KEY if stored.get(COMMAND_KEY) != current[COMMAND_KEY] else None


def find_changed_setting(stored: Job, current: Job) -> str | None:
    """Return the first training setting that differs between two run jobs, if any.

    Datasets are compared by content and not by path, so `data` is not among these settings.
    """
    if find_changed_command(stored, current):
        return COMMAND_KEY
    old, new = (get_settings(job) | {"data": None, "eval": None} for job in (stored, current))
    return find_changed_key(old, new) or find_changed_key(new, old)  # `options` has free keys


def find_changed_source(stored: Job, current: Job) -> str | None:
    """Return the config key of a plugin whose source code differs between two run jobs, if any."""
    sources: Mapping[str, Any] = stored.get(INPUTS_KEY, {}).get(SOURCES_KEY, {})
    return find_changed_key(sources, current[INPUTS_KEY][SOURCES_KEY])


def find_run_conflict(directory: Path, stored: Job, current: Job) -> str | None:
    """Check whether the run in `directory` can continue as `current`.

    Edited plugin code conflicts only with finished training, so that a run that failed in a plugin
    can be repeated after the fix.

    Args:
        directory: The run's directory.
        stored: Its job.
        current: The requested job.

    Returns:
        The name of the first conflicting setting or input, or None.
    """
    if key := find_changed_setting(stored, current):
        return key
    if stored.get(IMAGERY_KEY) != current[IMAGERY_KEY]:
        return "training imagery"
    for key, description in INPUT_DESCRIPTIONS.items():
        if INPUTS_KEY in stored and stored[INPUTS_KEY].get(key) != current[INPUTS_KEY][key]:
            return description
    if (directory / TRAINING_FILE).exists() and (key := find_changed_source(stored, current)):
        return f"{key} source code"
    return None

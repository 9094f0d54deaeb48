"""Copy a trained run into the form that is shipped or uploaded: no results and no local paths."""

import re
from pathlib import Path, PurePath

from agl_env import interfaces, plugins, store
from agl_env.errors import AGLError
from agl_experiments.artifacts import run_job
from agl_experiments.artifacts.agent_loading import load_agent
from agl_experiments.artifacts.loaded_agent import LoadedAgent
from agl_experiments.artifacts.output_directory import (
    AGENT_FILE,
    CALIBRATION_FILE,
    CONFIG_FILE,
    JOB_FILE,
    MATCHER_FILE,
    TRAINING_FILE,
    lock_output_directory,
)
from agl_experiments.config import Config, EvaluationSettings, flatten_tables

COPIED_FILES = (AGENT_FILE, MATCHER_FILE, CALIBRATION_FILE, TRAINING_FILE)
LOCAL_KEYS = ("device", "scene_size", "bands", "tracking")
ABSOLUTE_PATH = re.compile(r"(?:^|[:=]|(?<!:)/)(?:/(?!/)|[A-Za-z]:\\)")


def package_run(run: str | Path, out: str | Path, *, trust_code: bool = False) -> list[Path]:
    """Write the files that `load_agent` needs of a run, so that they load on any machine.

    The training datasets are kept by name. The records of their imagery are copied, so
    `seen_scenes` stays correct.

    Args:
        run: The directory of a run that has finished training.
        out: A new or empty directory, or an earlier package, which is replaced.
        trust_code: As in `load_agent`.

    Returns:
        The paths of the files.

    Raises:
        AGLError: `run` does not load, it requires a local file, or `out` holds other files.
    """
    agent, out = load_agent(run, "cpu", trust_code=trust_code), Path(out)
    if agent.directory is None:
        raise AGLError(f"{run} is not a run; give the --out directory of `agl run`")
    config = _remove_local_paths(agent)
    contents = {
        name: (agent.directory / name).read_bytes()
        for name in COPIED_FILES
        if (agent.directory / name).exists()
    }
    contents[CONFIG_FILE] = config.to_toml().encode()
    job = {
        run_job.COMMAND_KEY: run_job.PACKAGE_COMMAND,
        run_job.VERSION_KEY: agent.preprocessing_version,
    }
    with lock_output_directory(out, job, run_job.find_changed_command):
        for name in (CONFIG_FILE, *COPIED_FILES):
            (out / name).unlink(missing_ok=True)
        store.write_json(out / JOB_FILE, job)
        for name, content in contents.items():  # CONFIG_FILE last, since it marks a run
            with store.write_atomically(out / name) as temporary_path:
                temporary_path.write_bytes(content)
    (out / ".lock").unlink(missing_ok=True)
    return [out / name for name in (JOB_FILE, *contents)]


def _remove_local_paths(agent: LoadedAgent) -> Config:
    config = agent.config
    update = {
        "data": tuple(map(_get_dataset_name, config.data)),
        "eval": EvaluationSettings(),
        **{key: Config.model_fields[key].default for key in LOCAL_KEYS},
    }
    if interfaces.is_self_contained(agent.extractor.matcher):
        name = config.matcher.partition(":")[0]  # the run stores the weights that the rest names
        update["matcher"] = name if name in plugins.list_plugins("matcher") else config.matcher
    config = config.model_copy(update=update)
    for key, value in flatten_tables(config.model_dump()).items():
        if isinstance(value, str) and ABSOLUTE_PATH.search(value):
            raise AGLError(
                f"cannot package a run whose {key} is the local path in {value!r}; "
                "train with a built-in name or a Hub model"
            )
    return config


def _get_dataset_name(spec: str) -> str:
    name = spec.partition("=")[0]
    return PurePath(spec).name if PurePath(name).is_absolute() else name

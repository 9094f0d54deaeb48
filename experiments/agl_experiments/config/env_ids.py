"""Registered environment IDs as `data`: each is replaced by its dataset and its defaults."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import gymnasium as gym

from agl_env.envs.registration import ENTRY_POINT
from agl_env.errors import AGLError, build_name_error
from agl_env.features.extractor import PixelEncoder
from agl_env.plugins import list_plugins
from agl_experiments.config.plugin_specs import DATASET_IMPORT, convert_plugin, convert_plugins

TASK_KEYS = ("grid", "budget", "protocol", "cue", "gap", "perturbation", "stop_action")
MODEL_KEYS = ("encoder", "goal_encoder", "matcher")
IMAGE_KEYS = ("scene_size", "bands")  # they describe the images, and not the agent
DEFAULT_PATCH_SIZE = 64


def find_env_spec(text: str) -> gym.envs.registration.EnvSpec | None:
    """Return the registration of "ID" or "module:ID", or None if `text` is no ID.

    Raises:
        AGLError: The module cannot be imported, or does not register the ID.
    """
    module, _, env_id = text.rpartition(":")
    has_version = env_id.rpartition("-v")[2].isdigit() and "-v" in env_id
    if not (env_id in gym.registry or has_version) or Path(text).exists():
        return None
    # Only what the trust check of a stored config counts as an import.
    is_module = bool(DATASET_IMPORT.fullmatch(text)) and module not in list_plugins("dataset")
    if is_module:
        try:
            import_module(module)
        except (ImportError, TypeError) as error:
            raise AGLError(f"cannot load {text!r}: {error}; put {module} on PYTHONPATH") from error
    if env_id not in gym.registry and (is_module or env_id.startswith("AGL/")):
        ids = [name for name, spec in gym.registry.items() if spec.entry_point == ENTRY_POINT]
        raise build_name_error("environment ID", env_id, ids)
    return gym.registry.get(env_id) if is_module or not module else None


def convert_env_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the arguments of an environment to config values. `encoder=None` selects pixels."""
    values = {key: value for key, value in arguments.items() if key != "patch_size"}
    if values.get("encoder", "") is None:
        values["encoder"] = PixelEncoder(arguments.get("patch_size", DEFAULT_PATCH_SIZE))
    return convert_plugins({key: value for key, value in values.items() if value is not None})


def resolve_env_ids(data: Any) -> tuple[Any, dict[str, Any]]:
    """Replace the IDs among `data`, each with an optional "=ROOT", by their datasets.

    Returns:
        The datasets, and the IDs' other registered arguments.

    Raises:
        AGLError: An ID is not an AGL environment, or two IDs have different arguments.
    """
    specs = list(data) if isinstance(data, list | tuple) else [data]
    common: dict[str, Any] | None = None
    for index, text in enumerate(specs):
        name, _, root = str(text).partition("=")
        if (env_spec := find_env_spec(name)) is None:
            continue
        if env_spec.entry_point != ENTRY_POINT:
            raise AGLError(f"{name} is not an AGL environment; register it with agl_env.register")
        arguments = dict(env_spec.kwargs)
        dataset = convert_plugin("dataset", arguments.pop("dataset", "folder"))
        if root := root or str(arguments.get("root") or ""):
            dataset = root if dataset == "folder" else f"{dataset}={root}"
        specs[index] = dataset
        keys = (*TASK_KEYS, *MODEL_KEYS, *IMAGE_KEYS, "split", "patch_size")
        arguments = {key: arguments[key] for key in keys if key in arguments}
        if not isinstance(protocol := arguments.get("protocol", ""), str):
            arguments["protocol"] = format_protocol(protocol, arguments.get("grid", 5))
        common = arguments if common is None else common
        for key in (key for key in keys if common.get(key) != arguments.get(key)):
            raise AGLError(f"the IDs in data differ in {key}; use them in separate commands")
    return (data, {}) if common is None else (specs, common)


def format_protocol(protocol: Any, grid: int) -> str:
    """Return the `protocol` of an environment as a config value."""
    from agl_env.core.task_weights import is_custom_protocol
    from agl_env.core.tasks import resolve_distances

    if isinstance(protocol, str) or is_custom_protocol(protocol):
        return convert_plugin("protocol", protocol)
    return ",".join(map(str, resolve_distances(protocol, grid)))


def expand_evaluation_ids(
    evaluation: Mapping[str, Any],
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Expand the IDs in the `data` of `EvaluationSettings` values.

    Returns:
        The values, whose empty lists the IDs fill; and the IDs' `MODEL_KEYS` and `IMAGE_KEYS`.
    """
    data, arguments = resolve_env_ids(evaluation.get("data", ()))
    values = {**evaluation, "data": data}
    for key in (*TASK_KEYS, "split"):
        if (value := arguments.pop(key, None)) is not None and values.get(key) in (None, (), []):
            values[key] = value
    return values, convert_env_arguments(arguments)


def expand_env_ids(values: Mapping[str, Any]) -> dict[str, Any]:
    """Expand the IDs in the `data` and `eval.data` of `Config` values, which take precedence.

    Raises:
        AGLError: As `resolve_env_ids`; or an ID has pixel observations and no encoder is given.
    """
    expanded = dict(values)
    if "data" in values:
        expanded["data"], arguments = resolve_env_ids(values["data"])
        if arguments.get("encoder", "") is None and "encoder" not in values:
            raise AGLError("the ID in data has pixel observations, but a run needs an encoder")
        arguments.pop("split", None)  # a run uses every split
        expanded = convert_env_arguments(arguments) | expanded
    if isinstance(values.get("eval"), Mapping):
        expanded["eval"], arguments = expand_evaluation_ids(values["eval"])
        for key in IMAGE_KEYS:
            if key in arguments and arguments[key] != expanded.get(key):
                raise AGLError(f"the ID in eval.data has {key}={arguments[key]}; set it in the run")
    return expanded

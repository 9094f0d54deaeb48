"""The plugins that a config names, and their hyperparameters in `options`."""

import re
import sys
from collections.abc import Collection, Iterable, Mapping
from inspect import isclass, isfunction
from os import PathLike, fspath
from typing import Any

from agl_env import interfaces, plugins
from agl_env.errors import AGLError, build_name_error
from agl_env.utils.object_specs import register_object
from agl_experiments.config.schema import NO_MATCHER, Config

type PluginSpec = tuple[str, str]  # plugin type, spec

DATASET_IMPORT = re.compile(r"[\w.-]+:[\w.][\w./-]*")  # module:attribute, or module:ENV_ID
FEATURE_TYPES = frozenset({"dataset", "encoder", "matcher"})  # these determine the observations
# The plugin type of each config key. Those of `eval` have the same names.
KEY_TYPES = {
    "agent": "agent",
    "data": "dataset",
    "encoder": "encoder",
    "goal_encoder": "encoder",
    "matcher": "matcher",
    "protocol": "protocol",
    "train_protocol": "protocol",
    "history.model": "sequence_model",
    "reward.terms": "reward",
}


def list_model_specs(config: Config) -> list[PluginSpec]:
    """Return the plugins of a run's agent, with the protocol that gives it its prior."""
    encoders = [("encoder", spec) for spec in (config.encoder, config.goal_encoder) if spec]
    matchers = [("matcher", config.matcher)] if config.matcher != NO_MATCHER else []
    models = [("agent", config.agent), ("sequence_model", config.history.model)]
    return [*models, *encoders, *matchers, *list_protocol_specs([config.protocol])]


def list_reward_specs(config: Config) -> list[PluginSpec]:
    """Return the plugins in `reward.terms`, each of which may join several with "+"."""
    return [("reward", spec) for term in config.reward.terms for spec in term.split("+")]


def list_dataset_specs(data: Iterable[str]) -> list[PluginSpec]:
    """Return the plugins among values of `data`, without their "=PATH". A bare path has none."""
    names = (str(spec).partition("=")[0] for spec in data)
    known_names = plugins.list_plugins("dataset")
    return [("dataset", n) for n in names if n in known_names or DATASET_IMPORT.fullmatch(n)]


def list_protocol_specs(protocols: Iterable[str]) -> list[PluginSpec]:
    """Return the `module:attribute` plugins among `protocols`."""
    from agl_env.core.task_weights import is_custom_protocol, is_weight_file

    return [("protocol", p) for p in protocols if is_custom_protocol(p) and not is_weight_file(p)]


def list_run_specs(config: Config) -> list[PluginSpec]:
    """Return all plugins that running `config` resolves."""
    specs = list_model_specs(config) + list_reward_specs(config)
    specs += list_dataset_specs([*config.data, *config.eval.data])
    specs += list_protocol_specs([config.train_protocol, *config.eval.protocol])
    return [*specs, ("encoder", config.eval.goal_encoder)] if config.eval.goal_encoder else specs


def get_option_name(plugin_type: str, spec: str) -> str:
    """Return the NAME of a plugin's `[options.NAME]`: its name, or its attribute in lower case."""
    from agl_env.rewards import get_plugin_name

    name = spec.partition(":")[0]
    return name if name in plugins.list_plugins(plugin_type) else get_plugin_name(spec)


def get_options(config: Config, plugin_type: str, spec: str) -> dict[str, Any]:
    """Return the constructor arguments that `config.options` has for one plugin."""
    if plugin_type == "dataset":
        spec = next((name for _, name in list_dataset_specs([spec])), "")
    return config.options.get(get_option_name(plugin_type, spec), {}) if config.options else {}


def list_option_names(config: Config, plugin_types: Collection[str] | None = None) -> set[str]:
    """Return the names under which the plugins of `config`, or some types of them, take options."""
    return {
        get_option_name(plugin_type, spec)
        for plugin_type, spec in list_run_specs(config)
        if plugin_type != "protocol" and (plugin_types is None or plugin_type in plugin_types)
    }


def select_options(config: Config, plugin_types: Collection[str]) -> list[tuple[str, str, Any]]:
    """Return the sorted (name, argument, value) of the options of these types, for a digest."""
    names = list_option_names(config, plugin_types) & config.options.keys()
    return sorted((name, *item) for name in names for item in config.options[name].items())


def check_option_names(config: Config) -> None:
    """Raise `AGLError` if a table of `config.options` names no plugin of `config`."""
    names = list_option_names(config)
    for name in sorted(config.options.keys() - names):
        raise AGLError(
            f"options.{name} names no plugin in use: {build_name_error('plugin', name, names)}"
        )


def convert_plugin(plugin_type: str, plugin: Any) -> Any:
    """Return the spec of a plugin: "module:attribute" if that imports it, else an object spec."""
    if isinstance(plugin, PathLike):
        return fspath(plugin)
    if plugin is None or isinstance(plugin, str | int):
        return plugin
    if (isclass(plugin) or isfunction(plugin)) and plugin.__module__ != "__main__":
        namespace = getattr(sys.modules.get(plugin.__module__), "__dict__", {})
        module, name = plugin.__module__, plugin.__name__
        if namespace.get("__file__") and namespace.get(name) is plugin:
            return f"{module}:{name}"
    is_trained = plugin_type in ("reward", "sequence_model") or (
        plugin_type == "matcher" and interfaces.is_trainable(plugin)
    )
    return register_object(plugin, is_trained)


def convert_plugins(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Replace each plugin in config `values`, whose keys may be nested or dotted, by its spec."""
    converted = {}
    for key, value in values.items():
        plugin_type = KEY_TYPES.get(f"{prefix}{key}".removeprefix("eval."))
        if isinstance(value, Mapping):
            value = convert_plugins(value, f"{prefix}{key}.")
        elif plugin_type:
            value = _convert_nested(plugin_type, value)
        converted[key] = value
    return converted


def _convert_nested(plugin_type: str, value: Any) -> Any:
    """A list holds several plugins, or a sweep's values, unless it is a protocol's matrix."""
    if not isinstance(value, list | tuple):
        return convert_plugin(plugin_type, value)
    if plugin_type == "protocol" and any(
        isinstance(row, list | tuple) and not all(isinstance(x, str) for x in row) for row in value
    ):
        return convert_plugin(plugin_type, value)
    return [_convert_nested(plugin_type, item) for item in value]

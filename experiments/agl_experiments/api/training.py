"""`train_agent` and `run_sweep`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from agl_agents.agent import Learner
from agl_env.errors import AGLError
from agl_env.training.stage import ScalarLogger
from agl_env.utils.object_specs import get_display_name, is_object_spec
from agl_experiments.api.results import Results, read_results
from agl_experiments.artifacts import trust
from agl_experiments.artifacts.agent_loading import load_agent
from agl_experiments.artifacts.loaded_agent import LoadedAgent
from agl_experiments.config import Config, flatten_tables, merge_tables, plugin_specs, read_toml
from agl_experiments.config.env_ids import expand_env_ids
from agl_experiments.config.plugin_specs import convert_plugins
from agl_experiments.run import complete_run
from agl_experiments.sweep.driver import SweepResult, sweep
from agl_experiments.sweep.spec import SweepSpec, nest_keys


@dataclass
class TrainedAgent(LoadedAgent):
    """The result of `train_agent`: the loaded agent, and its test `results`."""

    results: Results = field(default_factory=Results, repr=False)

    def _repr_html_(self) -> str:
        return self.results._repr_html_()


def train_agent(
    *sources: str | Path | Config,
    out: str | Path | None = None,
    callbacks: ScalarLogger | Sequence[ScalarLogger] = (),
    report: bool = True,
    trust_code: bool = False,
    **settings: Any,
) -> TrainedAgent:
    """Train, evaluate and store an agent, as `agl run` does. The same call resumes.

    Args:
        *sources: Presets, TOML files or configs. Later ones take precedence.
        out: The output directory. Default: one under runs/.
        callbacks: Each is called as `callback(stage, step, scalars)` for every entry of the
            training log. An exception ends the call, and the run stays resumable.
        report: Write the HTML report.
        trust_code: Import any `module:attribute` plugin that the config of a stored run names.
        **settings: Config keys, with dicts for tables. A plugin may be a class, a function or an
            object; an agent that trains must be a class.

    Raises:
        AGLError: The settings or inputs are invalid, or `out` holds a different run.
    """
    callbacks = [callbacks] if callable(callbacks) else list(callbacks)
    for callback in callbacks:
        if not callable(callback):
            raise AGLError(f"callbacks must be callables, got {type(callback).__name__}")
    if isinstance(settings.get("agent"), Learner):
        name = type(settings["agent"]).__name__
        raise AGLError(f"agent must be the class {name} and not an instance, since a run builds it")
    settings = nest_keys(convert_plugins(settings))
    layers = [x.model_dump() if isinstance(x, Config) else read_toml(x) for x in sources]
    values = merge_tables(*layers, settings)
    for source in () if trust_code else sources:
        if not isinstance(source, Config) and trust.is_stored_config(Path(source)):
            specs = plugin_specs.list_run_specs(Config.load(**values))
            trust.check_stored_plugins(Path(source), specs, _list_texts(settings))
    config = Config.load(**expand_env_ids(values))
    directory = complete_run(config, out, report=report, loggers=callbacks)
    agent = load_agent(directory, config.device, trust_code=True)
    arguments = {each.name: getattr(agent, each.name) for each in fields(agent) if each.init}
    return TrainedAgent(**arguments, results=read_results(directory))


def run_sweep(
    source: str | Path | Mapping[str, Any], out: str | Path | None = None, **options: Any
) -> SweepResult:
    """Compare variants of a config over seeds, as `agl sweep` does. The same call resumes.

    Plugins may be classes, functions or objects. If a worker process could not import one, as with
    code in a notebook or in the main script, the trials run one by one in this process.

    Args:
        source: A preset name, the path of a sweep file, or its content as a dict.
        out: The output directory. Default: one under runs/.
        **options: The flags of `agl sweep`, such as `seeds` and `executor`, and config keys that
            override the base config.

    Returns:
        The outcome, whose `rows` are `Results`. A trial that fails does not stop the others.

    Raises:
        AGLError: An argument or a variant is invalid, or `out` holds different trials.
    """
    options = convert_plugins(options)
    if isinstance(source, Mapping):
        source = dict(source)
        for key in ("base", "grid"):
            if isinstance(source.get(key), Mapping):
                source[key] = convert_plugins(source[key])
        if isinstance(search := source.get("search"), Mapping):
            source["search"] = {
                key: convert_plugins(x) if isinstance(x, Mapping) else x
                for key, x in search.items()
            }
        if isinstance(variants := source.get("variants"), Mapping):
            source["variants"] = {
                name: convert_plugins(x) if isinstance(x, Mapping) else x
                for name, x in variants.items()
            }
    content = source if isinstance(source, Mapping) else dict(SweepSpec.load(source))
    if objects := list(filter(is_object_spec, _list_texts([content, options]))):
        if options.get("executor", "local") not in ("local", "inline"):
            raise AGLError(
                f"executor {options['executor']} cannot import {get_display_name(objects[0])}; "
                "define it in a module, and pass the class with its arguments in options"
            )
        options["executor"] = "inline"
    result = sweep(source, out, **options)
    return replace(result, rows=Results(result.rows))


def _list_texts(value: Any) -> list[str]:
    """Return all strings in nested dicts and lists."""
    if isinstance(value, Mapping):
        value = list(flatten_tables(value).values())
    if isinstance(value, list | tuple):
        return [text for item in value for text in _list_texts(item)]
    return [value] if isinstance(value, str) else []

"""`agl run`."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from agl_env import plugins
from agl_experiments.artifacts import results, trust
from agl_experiments.cli.config_flags import expand_stop_action, list_flag_keys, split_option_flags
from agl_experiments.cli.parsing import parse_layered_config, split_positional_arguments
from agl_experiments.config import Config, merge_tables, plugin_specs, read_toml
from agl_experiments.config.env_ids import IMAGE_KEYS, MODEL_KEYS, TASK_KEYS, expand_env_ids


class RunFlags(Config):
    """Embed, pretrain, train, evaluate and report. The same command resumes.

    --options.PLUGIN.ARGUMENT VALUE sets a constructor argument of a plugin.
    """

    out: Path | None = None
    """The output directory. Default: one under runs/, named after the config."""
    trust_code: bool = False
    """Import any module:attribute plugin that the config.toml of a stored run names."""


def main(arguments: Sequence[str]) -> None:
    """Run the command with the arguments that follow its name."""
    options, arguments = split_option_flags(expand_stop_action(arguments, "--eval.stop-action"))
    flags = parse_layered_config(RunFlags, "run", arguments, "agent")
    sources, flag_arguments = split_positional_arguments(arguments)
    # The defaults of an environment ID replace only the values that neither a file nor a flag sets.
    given_keys = list_flag_keys(flag_arguments).union(*map(read_toml, sources))
    default_keys = {*TASK_KEYS, *MODEL_KEYS, *IMAGE_KEYS} - given_keys
    values = flags.model_dump(exclude={"out", "trust_code", *default_keys})
    values = merge_tables(values, {"options": options})
    with ExitStack() as stack:
        for path in () if flags.trust_code else filter(trust.is_stored_config, map(Path, sources)):
            specs = plugin_specs.list_run_specs(flags)
            stack.enter_context(trust.restrict_stored_plugins(path, specs, flag_arguments))
        config = Config.load(**expand_env_ids(values))
        plugins.resolve_plugin("agent", config.agent)  # rejects an unknown name before torch loads

        from agl_experiments.run import run

        results.print_results(run(config, flags.out))

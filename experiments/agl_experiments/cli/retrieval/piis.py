"""`agl piis train|eval|search`."""

from collections.abc import Sequence
from pathlib import Path

from agl_encoders.piis.settings import PiisSettings
from agl_encoders.retrieval.datasets.settings import RetrievalDataSettings
from agl_env.errors import AGLError
from agl_env.settings import SettingsModel
from agl_experiments.artifacts.trust import check_stored_plugins, is_stored_config
from agl_experiments.cli.parsing import (
    parse_flags,
    parse_layered_config,
    select_subcommand,
    split_positional_arguments,
)
from agl_experiments.config import PRESET_DIRECTORY, validate_settings
from agl_experiments.retrieval.settings import (
    PiisEvaluationSettings,
    PiisTrainingFlags,
    QuerySettings,
)
from agl_experiments.retrieval.tables import print_results


def parse_arguments(
    model: type[SettingsModel], usage: str, arguments: Sequence[str]
) -> tuple[list[str], dict]:
    """Return the positional arguments that `usage` lists after the subcommand, and the flags.

    Raises:
        AGLError: A flag is invalid, or the number of positional arguments is wrong.
    """
    positionals, arguments = split_positional_arguments(arguments)
    flags = parse_flags(model, usage, arguments)
    if len(positionals) != len(usage.split()) - 2:
        raise AGLError(f"usage: agl {usage} [FLAGS]; quote an argument that contains spaces")
    return positionals, flags.model_dump()


def check_stored_configs(settings: RetrievalDataSettings, arguments: Sequence[str]) -> None:
    """Raise `AGLError` if `settings` takes an untrusted plugin from a stored config.toml."""
    sources, flags = split_positional_arguments(arguments)
    for path in filter(is_stored_config, map(Path, sources)):
        check_stored_plugins(path, settings.list_plugin_specs(), flags)


def main(arguments: Sequence[str]) -> None:
    """Run the subcommand in `arguments`. torch is imported only after the flags are parsed."""
    subcommand, arguments = select_subcommand("piis", ("train", "eval", "search"), arguments)
    if subcommand == "train":
        presets = PRESET_DIRECTORY / "piis"
        flags = parse_layered_config(PiisTrainingFlags, "piis train", arguments, "variant", presets)
        if not flags.trust_code:
            check_stored_configs(flags, arguments)
        values = flags.model_dump(include=set(PiisSettings.model_fields))
    elif subcommand == "eval":
        positionals, values = parse_arguments(PiisEvaluationSettings, "piis eval DIR", arguments)
    else:
        positionals, values = parse_arguments(QuerySettings, "piis search DIR IMAGE", arguments)

    from agl_experiments.retrieval import piis

    if subcommand == "train":
        piis.train(validate_settings(PiisSettings, values), flags.out, flags.device)
    else:
        job = piis.evaluate if subcommand == "eval" else piis.search
        print_results(job(*positionals, **values))

"""`agl unigeo train|eval|search`."""

from collections.abc import Sequence

from agl_encoders.unigeo.settings import UniGeoSettings
from agl_experiments.cli.parsing import parse_layered_config, select_subcommand
from agl_experiments.cli.retrieval.piis import check_stored_configs, parse_arguments
from agl_experiments.config import PRESET_DIRECTORY, validate_settings
from agl_experiments.retrieval.settings import (
    UniGeoEvaluationSettings,
    UniGeoQuerySettings,
    UniGeoTrainingFlags,
)
from agl_experiments.retrieval.tables import print_results


def main(arguments: Sequence[str]) -> None:
    """Run the subcommand in `arguments`. torch is imported only after the flags are parsed."""
    subcommand, arguments = select_subcommand("unigeo", ("train", "eval", "search"), arguments)
    if subcommand == "train":
        presets = PRESET_DIRECTORY / "unigeo"
        flags = parse_layered_config(UniGeoTrainingFlags, "unigeo train", arguments, None, presets)
        if not flags.trust_code:
            check_stored_configs(flags, arguments)
        values = flags.model_dump(include=set(UniGeoSettings.model_fields))
    elif subcommand == "eval":
        usage = "unigeo eval DIR"
        positionals, values = parse_arguments(UniGeoEvaluationSettings, usage, arguments)
    else:
        usage = "unigeo search DIR TEXT"
        positionals, values = parse_arguments(UniGeoQuerySettings, usage, arguments)

    from agl_experiments.retrieval import unigeo

    if subcommand == "train":
        settings = validate_settings(UniGeoSettings, values)
        unigeo.train(settings, flags.out, flags.device, flags.stage, flags.start)
    else:
        job = unigeo.evaluate if subcommand == "eval" else unigeo.search
        print_results(job(*positionals, **values))

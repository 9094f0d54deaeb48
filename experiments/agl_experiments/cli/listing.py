"""`agl list`: the installed plugins, the presets and the environment IDs."""

from collections.abc import Sequence

from agl_env import ENV_IDS, plugins
from agl_env.errors import build_name_error
from agl_env.settings import SettingsModel
from agl_experiments.cli.parsing import parse_flags, split_positional_arguments
from agl_experiments.config import PRESET_DIRECTORY, list_presets


def main(arguments: Sequence[str]) -> None:
    """Print one line per category; for a single category, one name per line."""
    categories = _collect_names()
    requested, arguments = split_positional_arguments(arguments)
    description = f"List the available names. CATEGORY is one of: {', '.join(categories)}."
    parse_flags(SettingsModel, "list [CATEGORY ...]", arguments, description=description)
    for category in requested:
        if category not in categories:
            raise build_name_error("category", category, categories)
    if len(requested) == 1:
        print(*categories[requested[0]], sep="\n")
        return
    for category in requested or categories:
        print(f"{category}: {', '.join(categories[category])}")


def _collect_names() -> dict[str, list[str]]:
    return {
        **{f"{kind}s": list(plugins.list_plugins(kind)) for kind in plugins.BUILT_IN},
        "presets": list(list_presets()),
        **{
            kind: list(list_presets(PRESET_DIRECTORY / kind))
            for kind in ("sweeps", "piis", "unigeo")
        },
        "environments": list(ENV_IDS),
    }

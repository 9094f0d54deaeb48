"""Restrict the code that a stored run can import, since run directories get shared."""

import re
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from agl_env.plugins import restrict_plugins
from agl_experiments.artifacts.output_directory import CONFIG_FILE, JOB_FILE
from agl_experiments.config.plugin_specs import PluginSpec


def is_stored_config(path: Path) -> bool:
    """Return whether `path` is the config file of an output directory."""
    return path.is_file() and path.name == CONFIG_FILE and path.with_name(JOB_FILE).exists()


def restrict_stored_plugins(
    directory: Path, specs: Iterable[PluginSpec], named_specs: Collection[object] = ()
) -> AbstractContextManager[None]:
    """Return a context in which only trusted plugins resolve; see `restrict_plugins`.

    Args:
        directory: The stored run.
        specs: The plugins that it requires. Entering the context checks them all.
        named_specs: The values that the caller passed. Plugins that they name are trusted.
    """
    values = [value for value in named_specs if isinstance(value, str)]
    trusted_specs = {name for value in values for name in (value, *re.split("[=+]", value))}
    return restrict_plugins(directory, specs, trusted_specs)


def check_stored_plugins(
    directory: Path, specs: Iterable[PluginSpec], named_specs: Collection[object] = ()
) -> None:
    """Raise `AGLError` if one of `specs` is untrusted; see `restrict_stored_plugins`."""
    with restrict_stored_plugins(directory, specs, named_specs):
        pass

"""The config flags that commands share, and those that tyro cannot derive from the schema."""

import tomllib
from collections.abc import Sequence
from datetime import date, time
from typing import Any

from agl_env.errors import AGLError
from agl_env.settings import SettingsModel


class AgentFlags(SettingsModel):
    """The flags of the commands that load a run or build an agent."""

    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    trust_code: bool = False
    """Import any module:attribute plugin that the run's config names."""
    encoder: str | None = None
    """Encoder for an agent given by name. A run has its own, and naming it here trusts it."""
    matcher: str | None = None
    """Matcher for an agent given by name. A run has its own, and naming it here trusts it."""
    scene_size: int | None = None
    """Tile your own images into scenes with this side in pixels."""
    bands: tuple[int, ...] | None = None
    """Band numbers, from 1, to read as RGB, or one for grey."""


def expand_stop_action(arguments: Sequence[str], flag: str) -> list[str]:
    """Give `flag`, a list of booleans, the value True if it has none; accept true and false."""
    expanded: list[str] = []
    is_value = False
    for argument, following in zip(arguments, [*arguments[1:], "--"], strict=False):
        if argument.startswith("--"):
            is_value = argument.replace("_", "-") == flag
            expanded += [argument, *["True"] * (is_value and following.startswith("--"))]
        else:
            expanded.append(argument.capitalize() if is_value else argument)
    return expanded


def split_option_flags(arguments: Sequence[str]) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """Return the table `options` that flags such as `--options.rnd.weight 0.1` set, and the rest.

    A value is TOML, or else text. Several values are a list, and none is true.

    Raises:
        AGLError: A flag lacks the plugin's name or the argument's.
    """
    texts: dict[tuple[str, str], list[str]] = {}
    remaining: list[str] = []
    destination = remaining
    for argument in arguments:
        flag, separator, value = argument.partition("=")
        if flag.partition(".")[0] == "--options":
            _, name, key = (*flag.split(".", 2), "", "")[:3]
            if not (name and key) or "." in key:
                raise AGLError(f"{flag} must have the form --options.PLUGIN.ARGUMENT")
            destination = texts[name, key.replace("-", "_")] = [value] if separator else []
            continue
        if argument.startswith("--") or argument == "-h":
            destination = remaining
        destination.append(argument)
    options: dict[str, dict[str, Any]] = {}
    for (name, key), each in texts.items():
        values = list(map(_parse_value, each)) or [True]
        options.setdefault(name, {})[key] = values[0] if len(values) == 1 else values
    return options, remaining


def list_flag_keys(arguments: Sequence[str]) -> set[str]:
    """Return the dotted config key of each flag: "--ppo.no-anneal" gives "ppo.anneal"."""
    flags = (argument.partition("=")[0] for argument in arguments if argument.startswith("--"))
    keys = (flag.removeprefix("--").replace("-", "_") for flag in flags)
    return {key.replace(".no_", ".").removeprefix("no_") for key in keys}


def _parse_value(text: str) -> Any:
    try:
        value = tomllib.loads(f"value = {text.lower() if text in ('True', 'False') else text}")
    except ValueError, RecursionError:
        return text
    return text if isinstance(value["value"], date | time) else value["value"]

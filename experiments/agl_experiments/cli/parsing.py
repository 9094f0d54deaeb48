"""Parse typed flags with tyro, and raise each parse error as a one-line `AGLError`."""

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from difflib import get_close_matches
from inspect import signature
from itertools import takewhile
from pathlib import Path
from typing import Any

import tyro
from pydantic import BaseModel, ValidationError
from tyro import _errors as tyro_errors

from agl_env.errors import AGLError, build_name_error
from agl_experiments.config import (
    PRESET_DIRECTORY,
    convert_validation_error,
    merge_tables,
    read_toml,
    validate_settings,
)


def split_positional_arguments(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the arguments before the first flag, and the remaining ones."""
    positional = list(takewhile(lambda argument: not argument.startswith("-"), arguments))
    return positional, list(arguments[len(positional) :])


def parse_flags(target: Any, command: str, arguments: Sequence[str], **options: Any) -> Any:
    """Build a pydantic model, or call a typed function, from command-line flags.

    Args:
        target: The model class or function. Its fields or parameters define the flags.
        command: The usage line after "agl", such as "report DIR ...".
        arguments: The flags and their values.
        **options: Passed to `tyro.cli`.

    Raises:
        AGLError: A flag is unknown or missing, or has an invalid value.
        SystemExit: `--help` was given.
    """
    subcommand = " ".join(takewhile(str.islower, command.split()))

    def raise_parse_error(event: tyro_errors.ParseErrorEvent) -> None:
        raise AGLError(f"{_describe_parse_error(event, target)} (see agl {subcommand} --help)")

    with tyro_errors.on_parse_error(raise_parse_error):
        return tyro.cli(target, prog=f"agl {command}", args=arguments, **options)


def parse_layered_config[Model: BaseModel](
    model: type[Model],
    command: str,
    arguments: Sequence[str],
    pivot: str | None,
    presets: Path = PRESET_DIRECTORY,
) -> Model:
    """Build `model` from presets or TOML files, overridden by flags.

    Args:
        model: The settings class.
        command: The subcommand, for the usage line.
        arguments: Preset names or file paths, followed by flags.
        pivot: A field whose value selects the defaults of the other fields, if there is one.
        presets: The directory of the presets.

    Raises:
        AGLError: A file or a flag is invalid.
    """
    sources, arguments = split_positional_arguments(arguments)
    file_values = merge_tables(*(read_toml(source, presets) for source in sources))
    command, default = f"{command} [PRESET|FILE.toml ...]", validate_settings(model, file_values)
    flags = parse_flags(model, command, arguments, default=default)
    if pivot and getattr(flags, pivot) != getattr(default, pivot):
        default = validate_settings(model, file_values | {pivot: getattr(flags, pivot)})
        flags = parse_flags(model, command, arguments, default=default)
    return flags


def select_subcommand(
    command: str, names: Collection[str], arguments: Sequence[str]
) -> tuple[str, list[str]]:
    """Return the first argument, which must be one of `names`, and the remaining arguments.

    Raises:
        AGLError: The first argument is not in `names`.
        SystemExit: There is no argument, or the first is `--help`.
    """
    name, *remaining = arguments or ["--help"]
    if name in ("-h", "--help"):
        print(f"usage: agl {command} {'|'.join(names)} [--help]")
        raise SystemExit(0)
    if name not in names:
        raise build_name_error(f"{command} command", name, names)
    return name, remaining


def call_with_flags(function: Callable[..., Any], command: str, arguments: Sequence[str]) -> Any:
    """Call a typed function with flags that are derived from its signature and docstring."""
    return parse_flags(function, command, arguments)


def _describe_parse_error(event: tyro_errors.ParseErrorEvent, target: Any) -> str:
    match event:
        case tyro_errors.UnrecognizedArgs(tokens=tokens):
            return _describe_unknown_argument(tokens[0], target)
        case tyro_errors.MissingArgs(unrecognized_tokens=[token, *_]):
            return _describe_unknown_argument(token, target)
        case tyro_errors.MissingArgs(missing_arguments=missing):
            return f"missing {', '.join(each.arg.display_name() for each in missing)}"
        case tyro_errors.InvalidChoice(argument=argument, value=value, choices=choices):
            return f"{argument.display_name()} must be one of {', '.join(choices)}, got {value!r}"
        case tyro_errors.BadValue(argument=argument):
            return f"{argument.display_name()} has the wrong number of values"
        case tyro_errors.InstantiationFailure(argument=None, message=message):
            return _describe_validation_error(target) or " ".join(str(message).split())
        case tyro_errors.InstantiationFailure(argument=argument, message=message) if argument:
            return f"invalid value for {argument.display_name()}: {' '.join(message.split())}"
    return f"invalid arguments: {type(event).__name__}"


def _describe_unknown_argument(token: str, target: Any) -> str:
    if not token.startswith("-"):
        return f"unexpected argument {token!r}"
    flag, known_flags = token.partition("=")[0], list(_list_flags(target))
    # A flag that lacks its table, such as --lr, is far from --ppo.lr as a string.
    matches = [known for known in known_flags if known.endswith("." + flag.lstrip("-"))]
    matches += get_close_matches(flag, known_flags, n=1)
    return f"unknown flag {flag!r}" + (f"; did you mean {matches[0]}?" if matches else "")


def _list_flags(target: Any, prefix: str = "--") -> Iterator[str]:
    if not _is_model(target):
        yield from (prefix + name.replace("_", "-") for name in signature(target).parameters)
        return
    for name, field in target.model_fields.items():
        flag = prefix + name.replace("_", "-")
        yield from (
            _list_flags(field.annotation, f"{flag}.") if _is_model(field.annotation) else [flag]
        )


def _is_model(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def _describe_validation_error(target: Any) -> str | None:
    """tyro reports a model's rejection as text, while it handles pydantic's structured error."""
    error, table = sys.exception(), None
    while error and not isinstance(error, ValidationError):
        table = getattr(error, "arg", None)  # the dotted name of the nested model that failed
        error = error.__context__
    if not isinstance(error, ValidationError):
        return None
    message = str(convert_validation_error(target, error))
    if not table:
        return message
    return f"{table}.{message}" if error.errors()[0]["loc"] else f"{table}: {message}"

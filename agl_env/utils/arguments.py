"""Validation of keyword arguments against a callable's signature, types included."""

import sys
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from inspect import Parameter, Signature, signature
from typing import Any

# What a config file or a flag can hold. Other objects come from code, and pass unchecked.
PLAIN_TYPES = (str, int, float, bool, list, tuple, dict, type(None))
KEYWORD_KINDS = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


def get_signature(plugin: Callable[..., Any]) -> Signature:
    """Return `inspect.signature(plugin)`, also if its annotations name `TYPE_CHECKING` imports."""
    try:
        return signature(plugin)
    except NameError:
        from annotationlib import Format

        return signature(plugin, annotation_format=Format.FORWARDREF)


def validate_arguments(
    plugin: Callable[..., Any], positional_count: int, arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """Return keyword `arguments`, converted to their annotated types, such as a list to a tuple.

    Args:
        plugin: A class or a function.
        positional_count: The number of positional arguments that precede them.
        arguments: The keyword arguments.

    Raises:
        TypeError: An argument is unknown, missing or of the wrong type. The message is one line.
    """
    plugin_signature = get_signature(plugin)
    parameters = plugin_signature.parameters
    if all(each.kind is not Parameter.VAR_KEYWORD for each in parameters.values()):
        names = [name for name, each in parameters.items() if each.kind in KEYWORD_KINDS]
        for name in arguments.keys() - set(names):
            hint = "".join(f"did you mean {m!r}? " for m in get_close_matches(name, names, n=1))
            valid = ", ".join(names[positional_count:]) or "no arguments"
            raise TypeError(f"unknown argument {name!r}; {hint}it takes {valid}")
    plugin_signature.bind(*[None] * positional_count, **arguments)
    return {
        name: _convert_value(plugin, parameters[name], value) if name in parameters else value
        for name, value in arguments.items()
    }


def _convert_value(plugin: Callable[..., Any], parameter: Parameter, value: Any) -> Any:
    if type(value) not in PLAIN_TYPES or value is parameter.default:
        return value
    import pydantic

    annotation, error_prefix = parameter.annotation, f"argument {parameter.name}={value!r:.60}"
    if getattr(annotation, "__value__", annotation) in (Parameter.empty, Any):
        if type(parameter.default) in (bool, int, float) and isinstance(value, str):
            raise TypeError(f"{error_prefix}: expected a value like {parameter.default!r}")
        return value
    try:  # inside a tuple, since pydantic takes no config for a dataclass or a model
        adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(
            tuple[annotation],  # type: ignore[valid-type]
            config=pydantic.ConfigDict(arbitrary_types_allowed=True),
        )
        if not adapter.pydantic_complete:  # a quoted annotation
            adapter.rebuild(_types_namespace=vars(sys.modules[plugin.__module__]))
        (converted,) = adapter.validate_python((value,))
    except pydantic.ValidationError as error:
        reason = error.errors()[0]["msg"]
        raise TypeError(f"{error_prefix}: {reason[0].lower()}{reason[1:]}") from None
    except Exception:  # pydantic has no schema for the annotation, or cannot resolve it
        return value
    if isinstance(value, bool) and not isinstance(converted, bool):
        raise TypeError(f"{error_prefix}: expected {type(converted).__name__}, not a boolean")
    return converted

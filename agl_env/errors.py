"""The exception type for user-facing errors."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from numbers import Integral
from types import ModuleType


class AGLError(ValueError):
    """Invalid input or state. The message is one line that names the cause and the remedy."""


def build_name_error(parameter: str, name: object, valid_names: Iterable[str]) -> AGLError:
    """Build the error for an unknown name, with the closest valid name as a suggestion.

    Args:
        parameter: What the name selects, such as "encoder".
        name: The rejected value.
        valid_names: The accepted values.
    """
    names = sorted(valid_names)
    matches = get_close_matches(str(name), names, n=1)
    hint = f"did you mean {matches[0]!r}? " if matches else ""
    return AGLError(f"unknown {parameter} {name!r}; {hint}choose from: {', '.join(names)}")


def check_integer(parameter: str, value: object, minimum: int, maximum: int) -> int:
    """Return `value`, a Python or NumPy integer, as an `int`.

    Raises:
        AGLError: `value` is not an integer in [`minimum`, `maximum`].
    """
    if not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        raise AGLError(f"{parameter} must be an integer from {minimum} to {maximum}, got {value!r}")
    return int(value)


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency.

    Args:
        module: The module to import.
        extra: The package extra that installs it.

    Raises:
        AGLError: The module is not installed.
    """
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise AGLError(
            f"{error.name} is not installed; run pip install '.[{extra}]' in the AGL Suite checkout"
        ) from error

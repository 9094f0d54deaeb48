"""Specs for plugins that cannot be imported: instances, closures, and code in a script or notebook.

Such a spec, "object-DIGEST:Name", resolves only in the process that registered it. DIGEST covers
the object's data, so `Bonus(0.1)` and `Bonus(0.2)` are different settings. Its code has a separate
digest, which plays the part of a module's source digest.
"""

import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dis import get_instructions
from functools import partial
from inspect import isclass, isfunction, ismethod
from numbers import Number
from os import PathLike
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from agl_env.errors import AGLError
from agl_env.store import compute_array_digest, compute_digest

OBJECT_SPEC_PATTERN = re.compile(r"object-[0-9a-f]{8}:(\w+)")  # stored in configs
MAX_DEPTH = 12
SCALAR_TYPES = (Number, str, bytes, PathLike, type(None))

_objects: dict[str, tuple[Any, bool]] = {}  # the object, and whether each use gets a copy


def is_object_spec(spec: object) -> bool:
    """Return whether `spec` is a result of `register_object`, in this process or another."""
    return isinstance(spec, str) and OBJECT_SPEC_PATTERN.fullmatch(spec) is not None


def get_display_name(spec: str) -> str:
    """Return the class or function name of an object spec, and any other spec unchanged."""
    return match[1] if (match := OBJECT_SPEC_PATTERN.fullmatch(spec)) else spec


def register_object(plugin: Any, is_trained: bool = False, identity: str | None = None) -> str:
    """Return a spec that resolves to `plugin` in this process.

    Args:
        plugin: A class, a function or an instance.
        is_trained: Training changes it, so each use gets a copy of its current state.
        identity: Replaces its data in the digest.
    """
    definition = plugin.func if isinstance(plugin, partial) else plugin
    name = getattr(definition, "__name__", type(definition).__name__)
    data = _describe_data(plugin, MAX_DEPTH, set()) if identity is None else identity
    # Lambdas have no name to tell them apart.
    digest = compute_digest(data, name == "<lambda>" and _describe_code(definition.__code__))
    spec = f"object-{digest[:8]}:{re.sub(r'\W', '', name)}"
    _objects[spec] = deepcopy(plugin) if is_trained else plugin, is_trained
    return spec


def resolve_object(plugin_type: str, spec: str) -> Any:
    """Return the object that `spec` was registered for.

    Raises:
        AGLError: This process has not registered it.
    """
    if spec not in _objects:
        raise AGLError(
            f"the {plugin_type} {get_display_name(spec)} was given as a Python object, which a run "
            "does not store; pass it again from Python, or train with it as module:attribute"
        )
    plugin, is_trained = _objects[spec]
    return deepcopy(plugin) if is_trained else plugin


def compute_code_digest(plugin: Any) -> str:
    """Digest the bytecode of `plugin`, and of what it names in its own module."""
    codes: dict[FunctionType, Any] = {}
    pending = list(_list_functions(plugin))
    while pending:
        if (function := pending.pop()) not in codes:
            codes[function] = _describe_code(function.__code__), _describe_defaults(function)
            for value in _get_globals(function).values():
                if getattr(value, "__module__", None) == function.__module__:
                    pending += _list_functions(value)
    return compute_digest(list(codes.values()))


def _list_functions(plugin: Any) -> Iterator[FunctionType]:
    if isinstance(plugin, partial):
        yield from _list_functions(plugin.func)
    elif ismethod(plugin):
        yield from _list_functions(plugin.__self__)
    elif isfunction(plugin):
        yield plugin
    else:
        for value in _get_class_attributes(plugin if isclass(plugin) else type(plugin)).values():
            function = getattr(value, "__func__", None) or getattr(value, "fget", value)
            yield from [function] if isfunction(function) else ()


def _get_class_attributes(cls: type) -> dict[str, Any]:
    """Those of its bases in the same module too, but not those of a library."""
    bases = [base for base in reversed(cls.__mro__) if base.__module__ == cls.__module__]
    return {name: value for base in bases for name, value in vars(base).items()}


def _get_globals(function: FunctionType) -> dict[str, Any]:
    codes, names = [function.__code__], list[str]()
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        names += [each.argval for each in get_instructions(code) if each.opname == "LOAD_GLOBAL"]
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def _describe_code(value: Any) -> Any:
    """Without file names and line numbers, which change whenever a notebook cell runs."""
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, list(map(_describe_code, value.co_consts))
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


def _describe_defaults(function: FunctionType) -> Any:
    return _describe_data([function.__defaults__, function.__kwdefaults__], MAX_DEPTH, set())


def _describe_data(value: Any, depth: int, seen: set[int]) -> Any:
    """Return a value whose `repr` is equal for equal data, in any process."""
    if isinstance(value, SCALAR_TYPES):
        return repr(value)
    if hasattr(type(value), "detach"):  # a tensor; NumPy has no bfloat16
        value = value.detach().cpu().double().numpy()
    if isinstance(value, np.ndarray) and value.dtype != object:
        return compute_array_digest(value)
    if not depth or id(value) in seen:
        return None
    describe = partial(_describe_data, depth=depth - 1, seen=seen | {id(value)})
    match value:
        case Mapping():
            return [(describe(key), describe(item)) for key, item in value.items()]
        case list() | tuple():
            return list(map(describe, value))
        case set() | frozenset():
            return sorted(repr(describe(item)) for item in value)
        case partial():
            return describe([value.func, value.args, value.keywords])
        case FunctionType():
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            closure = [cell.cell_contents for name, cell in cells if not name.startswith("__")]
            data_types = (*SCALAR_TYPES, tuple, np.ndarray)  # a list or a dict may be a log
            named = {k: v for k, v in _get_globals(value).items() if isinstance(v, data_types)}
            return describe([value.__name__, closure, named])
    if ismethod(value):
        return describe([value.__self__, value.__func__])
    cls = value if isclass(value) else type(value)
    attributes = {} if isclass(value) else dict(getattr(value, "__dict__", {}))
    if depth == MAX_DEPTH:  # the plugin itself, and not a library's class inside it
        attributes |= {
            f"class.{name}": item
            for name, item in _get_class_attributes(cls).items()
            if isfunction(item) or not name.startswith("_")
        }
    slots = [getattr(value, name, None) for name in getattr(cls, "__slots__", ())]
    return cls.__name__, describe(attributes), describe(slots)

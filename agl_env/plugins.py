"""Resolve a plugin that is given as an object, as "module:attribute" or by name.

Built-in names map to import strings, so no package imports a higher layer and torch loads lazily.
Entry points in the groups `agl.datasets`, `agl.encoders`, `agl.matchers`, `agl.rewards` and
`agl.agents` add names.
"""

import sys
from collections.abc import Collection, Generator, Iterable
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache, partial, update_wrapper
from importlib.metadata import entry_points
from inspect import getattr_static, isclass, isfunction, isroutine
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from agl_env.errors import AGLError, build_name_error
from agl_env.utils import object_specs
from agl_env.utils.arguments import get_signature, validate_arguments
from agl_env.utils.source_digest import compute_module_digest

BUILT_IN: dict[str, dict[str, str]] = {
    "dataset": {
        "synthetic": "agl_env.data.synthetic:Synthetic",
        "synthetic-disaster": "agl_env.data.synthetic:SyntheticDisaster",
        "folder": "agl_env.data.datasets.image_directory:ImageDirectoryDataset",
        "features": "agl_env.data.datasets.precomputed:PrecomputedDataset",
        "masa": "agl_env.data.datasets.masa:Masa",
        "mmgag": "agl_env.data.datasets.mmgag:MMGag",
        "xbd-pre": "agl_env.data.datasets.xbd:XbdPre",
        "xbd-disaster": "agl_env.data.datasets.xbd:XbdDisaster",
        "swissview100": "agl_env.data.datasets.swissview:SwissView100",
        "swissview-monuments": "agl_env.data.datasets.swissview:SwissViewMonuments",
    },
    "encoder": {
        "texture": "agl_encoders.texture:Texture",
        "clip": "agl_encoders.pretrained.clip:Clip",
        "open_clip": "agl_encoders.pretrained.clip:OpenClip",
        "timm": "agl_encoders.pretrained.timm_encoder:Timm",
        "sat2cap": "agl_encoders.pretrained.sat2cap:Sat2Cap",
        "piis": "agl_encoders.piis.encoder:Piis",
        "unigeo": "agl_encoders.unigeo.encoder:UniGeoEncoder",
    },
    "matcher": {
        "cosine": "agl_encoders.matchers.cosine:CosineMatcher",
        "texture": "agl_encoders.matchers.texture:TextureMatcher",
        "learned": "agl_encoders.matchers.learned:LearnedMatcher",
        "dense": "agl_encoders.dense.matcher:DenseMatcher",
        "pretrained": "agl_encoders.dense.pretrained:PretrainedMatcher",
        "sift": "agl_encoders.matchers.sift:SiftMatcher",
        "piis": "agl_encoders.piis.encoder:PiisMatcher",
        "unigeo": "agl_encoders.unigeo.encoder:UniGeoMatcher",
        "unigeo-score": "agl_encoders.unigeo.encoder:VerifierScore",
    },
    "reward": {
        "sparse": "agl_env.rewards:Sparse",
        "progress": "agl_env.rewards:Progress",
        "pbrs": "agl_env.rewards:PBRS",
        "curiosity": "agl_env.rewards:Curiosity",
        "rnd": "agl_agents.intrinsic:RND",
        "icm": "agl_agents.intrinsic:ICM",
        "count": "agl_agents.intrinsic:Count",
    },
    "protocol": {},  # custom task distributions; the built-in ones are not plugins
    "sequence_model": {
        "transformer": "agl_agents.history.transformer:Transformer",
        "gru": "agl_agents.history.gru:GRU",
    },
    "agent": {
        "random": "agl_agents.baselines.fixed:Random",
        "blind": "agl_agents.baselines.fixed:Blind",
        "oracle": "agl_agents.baselines.fixed:Oracle",
        "ppo": "agl_agents.baselines.memoryless:Memoryless",
        "dit": "agl_agents.baselines.dit:DiT",
        "airloc": "agl_agents.baselines.airloc:AiRLoc",
        "gomaa": "agl_agents.dyncur:DynCur",
        "geoexplorer": "agl_agents.dyncur:DynCur",
        "dyncur": "agl_agents.dyncur:DynCur",
        "dyncur-match": "agl_agents.dyncur:DynCur",
        "belief": "agl_agents.belief.agent:Belief",
        "belief-ppo": "agl_agents.belief_ppo:BeliefPPO",
    },
}

# The methods that identify a plugin of each type. Callables are identified by their signature.
REQUIRED_METHODS = {
    "dataset": ("scenes",),
    "encoder": ("space", "encode"),
    "matcher": ("describe", "compare"),
    "agent": ("reset", "act"),
    "sequence_model": ("encode_prefix", "append_tokens"),
}

CALLABLE_PARAMETERS = {"reward": "transition", "protocol": "grid"}

_resolved_specs: set[tuple[str, str]] = set()  # (plugin type, "module:attribute")
_restriction: ContextVar[tuple[str, frozenset[str]] | None] = ContextVar("trust", default=None)


@cache
def list_plugins(plugin_type: str) -> dict[str, str]:
    """Return name -> "module:attribute" for the built-in and entry-point plugins of one type."""
    installed = {point.name: point.value for point in entry_points(group=f"agl.{plugin_type}s")}
    return installed | BUILT_IN[plugin_type]


def resolve_plugin(plugin_type: str, spec: str) -> tuple[Any, tuple[str, ...]]:
    """Import the plugin that `spec` names.

    Args:
        plugin_type: A key of `BUILT_IN`.
        spec: "name", "name:argument", "module:attribute", or a result of `register_object`.

    Returns:
        The class or object, and the constructor arguments that `spec` contains.

    Raises:
        AGLError: The name is unknown, the import fails, or `restrict_plugins` forbids it.
    """
    if object_specs.is_object_spec(spec):
        return object_specs.resolve_object(plugin_type, spec), ()
    name, colon, argument = spec.partition(":")
    registry = list_plugins(plugin_type)
    if name in registry:
        return resolve_name(registry[name]), (argument,) if colon else ()
    if not colon:
        raise build_name_error(plugin_type, spec, registry)
    _check_restriction([(plugin_type, spec)])
    try:
        plugin = resolve_name(spec)
    except (ImportError, AttributeError, ValueError) as error:
        names = f"one of {', '.join(sorted(registry))}, or " if registry else ""
        raise AGLError(
            f"cannot load {plugin_type} {spec!r}: {error}; give {names}module:attribute with the "
            "module installed or on PYTHONPATH"
        ) from error
    _resolved_specs.add((plugin_type, spec))
    return plugin, ()


def build_plugin(plugin_type: str, spec: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Build a plugin. A class is instantiated; any other object is returned as it is.

    Args:
        plugin_type: As in `resolve_plugin`.
        spec: A string for `resolve_plugin`, a class or an object.
        *args: Constructor arguments, after the one in `spec`.
        **kwargs: Constructor keyword arguments, which are validated against their annotations. A
            function gets them bound to the parameters after its first.

    Raises:
        AGLError: `spec` cannot be resolved, an argument does not fit the signature, or the
            constructor raises `ValueError`.
    """
    plugin, spec_args = resolve_plugin(plugin_type, spec) if isinstance(spec, str) else (spec, ())
    if not isclass(plugin) and not kwargs:
        return plugin
    name = spec if isinstance(spec, str) else getattr(spec, "__name__", type(spec).__name__)
    prefix, args = f"cannot build {plugin_type} {name!r}", (*spec_args, *args)
    if not (isclass(plugin) or isfunction(plugin)):
        raise AGLError(
            f"{prefix}: it is an object, so it takes no arguments, got {', '.join(kwargs)}"
        )
    try:
        kwargs = validate_arguments(plugin, len(args) if isclass(plugin) else 1, kwargs)
    except TypeError as error:
        hint = "" if kwargs else "; check the argument after its name, and its options"
        raise AGLError(f"{prefix}: {error}{hint}") from error
    if not isclass(plugin):
        return update_wrapper(partial(plugin, **kwargs), plugin)
    try:
        return plugin(*args, **kwargs)
    except AGLError:
        raise
    except ValueError as error:
        raise AGLError(f"{prefix}: {' '.join(str(error).split())}") from error


def make_spec_absolute(spec: str | None) -> str | None:
    """Return an encoder or matcher `spec`, such as "learned:RUN", with its path made absolute."""
    name, _, argument = (spec or "").partition(":")
    if not argument or not any(name in list_plugins(each) for each in ("encoder", "matcher")):
        return spec
    if (path := Path(argument).expanduser()).exists():
        return f"{name}:{path.absolute()}"
    architecture, _, remainder = argument.partition("/")  # "open_clip:ARCHITECTURE/FILE"
    file = Path(remainder).expanduser()
    return f"{name}:{architecture}/{file.absolute()}" if file.is_file() else spec


def compute_plugin_digest(plugin_type: str, spec: Any) -> str | None:
    """Digest the source code of a user plugin, including the local modules that it imports.

    Args:
        plugin_type: As in `resolve_plugin`.
        spec: A string for `resolve_plugin`, a class, a function or an object.

    Returns:
        The digest; None for a built-in plugin, which is not imported, or one with no source file.
    """
    if not isinstance(spec, str):
        definition: Any = spec if isclass(spec) or isfunction(spec) else type(spec)
        return _compute_loaded_digest(definition)
    if object_specs.is_object_spec(spec):
        return object_specs.compute_code_digest(resolve_plugin(plugin_type, spec)[0])
    name = spec.partition(":")[0]
    if name in BUILT_IN[plugin_type]:
        return None
    resolve_plugin(plugin_type, spec)
    return compute_module_digest(list_plugins(plugin_type).get(name, spec).partition(":")[0])


@lru_cache(maxsize=128)
def _compute_loaded_digest(definition: Any) -> str | None:
    """Computed once, since loaded code does not follow later edits. A reload makes a new object."""
    return compute_module_digest(definition.__module__)


def find_untrusted_specs(
    specs: Iterable[tuple[str, str]], trusted_specs: Collection[str] = ()
) -> list[str]:
    """List the specs that stored settings may not resolve. Nothing is imported or called.

    Trusted are built-in and entry-point plugins, `trusted_specs`, specs that this process has
    resolved before, and attributes of imported modules that implement their plugin type's protocol.
    An imported module alone is not enough: that would admit "os:system".

    Args:
        specs: (plugin type, spec) pairs. A dataset spec is given without its "=PATH".
        trusted_specs: The specs that the caller named.
    """
    return list(
        dict.fromkeys(
            spec
            for plugin_type, spec in specs
            if ":" in spec
            and not object_specs.is_object_spec(spec)
            and spec.partition(":")[0] not in list_plugins(plugin_type)
            and spec not in list_plugins(plugin_type).values()
            and spec not in trusted_specs
            and (plugin_type, spec) not in _resolved_specs
            and not _is_imported_plugin(plugin_type, spec)
        )
    )


@contextmanager
def restrict_plugins(
    origin: str | Path, specs: Iterable[tuple[str, str]] = (), trusted_specs: Iterable[str] = ()
) -> Generator[None]:
    """Refuse to resolve untrusted plugins, as `find_untrusted_specs` defines them, in this block.

    Args:
        origin: The stored file or directory that names the plugins, for the error message.
        specs: (plugin type, spec) pairs to check on entry, so that one error lists all of them.
        trusted_specs: The specs that the caller named.

    Raises:
        AGLError: One of `specs`, or a spec that is resolved in the block, is untrusted.
    """
    token = _restriction.set((str(origin), frozenset(trusted_specs)))
    try:
        _check_restriction(specs)
        yield
    finally:
        _restriction.reset(token)


def _check_restriction(specs: Iterable[tuple[str, str]]) -> None:
    if restriction := _restriction.get():
        origin, trusted_specs = restriction
        if untrusted := find_untrusted_specs(specs, trusted_specs):
            raise AGLError(
                f"{origin} would import and run {', '.join(map(repr, untrusted))}; if you trust "
                "that code, pass --trust-code (trust_code=True in Python)"
            )


def _is_imported_plugin(plugin_type: str, spec: str) -> bool:
    """Static look-ups only, since a module's `__getattr__` or a property could run code."""
    module_name, _, attribute_path = spec.partition(":")
    plugin: Any = sys.modules.get(module_name)
    for attribute in attribute_path.split("."):
        plugin = getattr_static(plugin, attribute, None)
    if plugin_type in REQUIRED_METHODS:
        methods = (getattr_static(plugin, name, None) for name in REQUIRED_METHODS[plugin_type])
        return all(map(isroutine, methods))
    # Any callable fits these plugin types, so one must name its sole parameter as documented.
    expected = [CALLABLE_PARAMETERS[plugin_type]]
    if isfunction(plugin):
        return list(get_signature(plugin).parameters) == expected
    call = getattr_static(plugin, "__call__", None)
    return isfunction(call) and list(get_signature(call).parameters)[1:] == expected

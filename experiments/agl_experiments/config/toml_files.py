"""Read, merge, validate and write settings as TOML tables."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import BaseModel, ValidationError

from agl_env import store
from agl_env.errors import AGLError, build_name_error

PRESET_DIRECTORY = Path(__file__).parents[1] / "presets"
MAX_TOML_BYTES = 1 << 20
MAX_TOML_DEPTH = 16
# What a run of the first release had in effect for the keys that its config.toml lacks. Without
# these, a later default of its agent would apply, and the stored weights would not fit.
FIRST_RELEASE_VALUES: dict[str, Any] = {
    "train_budgets": [],
    "train_grids": [],
    "view_perturbations": [],
    "view_cues": [],
    "pretrain": {"goal_weight": 0.0, "trajectories": "random"},
    "reward": {"curiosity_weight": 1.0},
}


def format_toml(settings: BaseModel) -> str:
    """Return the format version and all fields of `settings` that are not None, as TOML."""
    return tomli_w.dumps({store.FORMAT_KEY: store.FORMAT, **settings.model_dump(exclude_none=True)})


def merge_tables(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge nested mappings recursively. Later layers take precedence."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            both_tables = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
            merged[key] = merge_tables(merged[key], value) if both_tables else value
    return merged


def flatten_tables(tables: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Convert nested mappings to dotted keys: {"ppo": {"lr": 1}} gives {"ppo.lr": 1}."""
    flat: dict[str, Any] = {}
    for key, value in tables.items():
        if isinstance(value, Mapping):
            flat |= flatten_tables(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def list_presets(directory: Path = PRESET_DIRECTORY) -> dict[str, Path]:
    """Return the path of each preset in `directory`, by name."""
    return {path.stem: path for path in sorted(directory.glob("*.toml"))}


def read_toml(source: str | Path, directory: Path = PRESET_DIRECTORY) -> dict[str, Any]:
    """Read a preset or a TOML file.

    Args:
        source: The name of a preset, or a path.
        directory: The directory of the presets.

    Returns:
        The content, without its format version.

    Raises:
        AGLError: The file is missing, empty, invalid, too large or deep, or of a newer format.
    """
    path = list_presets(directory).get(str(source), Path(source))
    if not path.is_file():
        if path.suffix or len(path.parts) > 1:
            raise AGLError(f"there is no file {source}; give a TOML file or a preset")
        raise build_name_error("preset", source, list_presets(directory))
    if (size := path.stat().st_size) > MAX_TOML_BYTES:
        raise AGLError(f"{path} has {size:,} bytes; a TOML config has at most {MAX_TOML_BYTES:,}")
    try:
        text = path.read_text("utf-8-sig")
        content = tomllib.loads(text)
        _check_depth(content, MAX_TOML_DEPTH)
    except UnicodeDecodeError as error:
        raise AGLError(f"{path} is not UTF-8, as TOML must be; save it as UTF-8") from error
    except ValueError as error:  # TOMLDecodeError, or an integer with too many digits
        hint = "; write a path with / or in 'single quotes'" if "\\" in text else ""
        raise AGLError(f"{path} is not valid TOML: {error}{hint}") from error
    except RecursionError:
        raise AGLError(
            f"{path} nests tables or arrays more than {MAX_TOML_DEPTH} levels deep; "
            "write keys as in `agl run --help`"
        ) from None
    if not text.strip():  # a failed export would otherwise run the defaults
        raise AGLError(f"{path} is empty; write settings in it, or omit it")
    is_stored_run = {store.FORMAT_KEY, "agent", "train_protocol"} <= content.keys()
    store.check_format(path, content.pop(store.FORMAT_KEY, store.FORMAT))
    return merge_tables(FIRST_RELEASE_VALUES, content) if is_stored_run else content


def _check_depth(value: object, remaining_depth: int) -> None:
    """Raise RecursionError past `remaining_depth` levels. Dots in a quoted key count as levels."""
    if remaining_depth < 0:
        raise RecursionError
    if isinstance(value, dict):
        for key, item in value.items():
            _check_depth(item, remaining_depth - 1 - key.count("."))
    elif isinstance(value, list):
        for item in value:
            _check_depth(item, remaining_depth - 1)


def validate_settings[Model: BaseModel](model: type[Model], content: Mapping[str, Any]) -> Model:
    """Build `model` from `content`.

    Raises:
        AGLError: A key is unknown or a value is invalid.
    """
    try:
        return model.model_validate(content)
    except ValidationError as error:
        raise convert_validation_error(model, error) from None


def convert_validation_error(model: Any, error: ValidationError) -> AGLError:
    """Convert the first failure that pydantic reports for `model` to a one-line error."""
    first = error.errors()[0]
    key = ".".join(name for name in first["loc"] if isinstance(name, str))
    if first["type"] == "extra_forbidden":
        *tables, _ = first["loc"]
        for table in tables:
            model = model.model_fields[table].annotation
        prefix = "".join(f"{table}." for table in tables)
        valid_keys = [prefix + name for name in getattr(model, "model_fields", ())]
        return build_name_error("key", key, valid_keys)
    if first["type"] == "value_error":
        return AGLError(f"{key or 'config'}: {first['msg'].removeprefix('Value error, ')}")
    return AGLError(f"{key} cannot be {first['input']!r}: {first['msg']}")

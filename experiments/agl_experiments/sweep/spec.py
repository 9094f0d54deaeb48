"""The sweep file, and its expansion into variants of the config."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, Self

from pydantic import Field, PositiveInt

from agl_env.errors import AGLError, build_name_error
from agl_env.settings import SettingsModel
from agl_env.utils.object_specs import get_display_name
from agl_experiments.config import (
    PRESET_DIRECTORY,
    Config,
    flatten_tables,
    merge_tables,
    plugin_specs,
    read_toml,
    validate_settings,
)
from agl_experiments.config.env_ids import expand_env_ids
from agl_experiments.sweep.search_settings import SearchSettings

SWEEP_PRESET_DIRECTORY = PRESET_DIRECTORY / "sweeps"
MAX_TRIAL_COUNT = 10_000

type DottedValues = dict[str, Any]  # by dotted config key


@dataclass(frozen=True)
class Variant:
    """One config of a sweep.

    Attributes:
        label: Its name in results and reports.
        config: Its settings, at the first seed.
        params: Its value of each key that the sweep varies.
        values: The keys that the sweep file and the flags set, from which `config` is built.
        suffix: Follows the label in the names of its trials.
    """

    label: str
    config: Config
    params: DottedValues
    values: DottedValues = field(default_factory=dict, compare=False)
    suffix: str = ""

    def apply_values(self, values: DottedValues) -> Self:
        """Return a copy with `values` set in its config, and added to its `params`.

        The options of plugins that the copy does not use are omitted.

        Raises:
            AGLError: The resulting config is invalid.
        """
        merged = self.values | values
        names = {None, *_list_plugin_names(merged)}
        used = {key: value for key, value in merged.items() if _get_option_name(key) in names}
        config = _build_config(used)
        params = self.params | _select_params(config, values)
        return replace(self, config=config, params=params, values=used)


class SweepSpec(SettingsModel):
    """A sweep file: each named variant, at each point of the grid, over the base config."""

    seeds: PositiveInt = 3
    baseline: str | None = None
    base: dict[str, Any] = Field(default_factory=dict)
    grid: dict[str, Any] = Field(default_factory=dict)
    variants: dict[str, dict[str, Any]] = Field(default_factory=dict)
    search: SearchSettings | None = None

    @classmethod
    def load(cls, source: str | Path | Mapping[str, Any]) -> Self:
        """Build a spec from a preset name, a path, or the content of a sweep file.

        Raises:
            AGLError: The source cannot be read, or its structure is invalid.
        """
        content = (
            source if isinstance(source, Mapping) else read_toml(source, SWEEP_PRESET_DIRECTORY)
        )
        if not content:
            raise AGLError(
                "the sweep file is empty; give it a [grid], [variants], [search] or seeds"
            )
        for key, value in content.items():
            if key in Config.model_fields and not (key == "grid" and isinstance(value, dict)):
                raise AGLError(f"{key} is a setting of a run; in a sweep file it goes under [base]")
        spec = validate_settings(cls, content)
        labels = [label for _, label, _ in spec._iterate_points()]
        if spec.baseline is not None and spec.baseline not in labels:
            raise build_name_error("baseline", spec.baseline, labels)
        return spec

    def apply_overrides(self, overrides: Mapping[str, Any]) -> Self:
        """Return a copy with these config keys set in the base, and neither swept nor searched.

        Raises:
            AGLError: A named variant sets one of the keys.
        """
        fixed, base = flatten_tables(overrides), flatten_tables(self.base)
        if "data" in fixed:  # the user's datasets replace the file's, in evaluation too
            base.pop("eval.data", None)
        for name, tables in self.variants.items():
            for key in fixed.keys() & flatten_tables(tables).keys():
                raise AGLError(f"variant {name!r} sets {key} itself; omit that override")
        grid = {key: each for key, each in flatten_tables(self.grid).items() if key not in fixed}
        search = None
        if self.search and (
            space := {k: v for k, v in self.search.space.items() if k not in fixed}
        ):
            search = self.search.model_copy(update={"space": space})
        return self.model_copy(update={"base": base | fixed, "grid": grid, "search": search})

    def expand_variants(self, selected: Sequence[str] = ()) -> list[Variant]:
        """Return the variants with the `selected` names or labels; by default all.

        Raises:
            AGLError: A selected name is unknown, a config is invalid, or labels collide.
        """
        points = list(self._iterate_points())
        swept_keys = list(dict.fromkeys(key for _, _, values in points for key in values))
        valid_names = {text for name, label, _ in points for text in (name, label) if text}
        for name in set(selected) - valid_names:
            raise build_name_error("variant", name, valid_names)
        base = flatten_tables(self.base)
        variants: dict[str, Variant] = {}
        for name, label, values in points:
            if selected and name not in selected and label not in selected:
                continue
            try:
                used = self._drop_unused_options(base | values)
                config = _build_config(used)
            except AGLError as error:
                raise prefix_variant_label(label, error) from None
            params = _select_params(config, swept_keys)
            variant = Variant(label or get_display_name(config.agent), config, params, used)
            if variants.setdefault(variant.label, variant) != variant:
                raise AGLError(f"two different variants are both labelled {label!r}; rename one")
        return list(variants.values())

    def _iterate_points(self) -> Iterator[tuple[str, str, DottedValues]]:
        """Yield each variant's name in the file, its label, and the values that it sets."""
        base, grid = flatten_tables(self.base), flatten_tables(self.grid)
        for key, values in grid.items():
            if not isinstance(values, list | tuple) or not values:
                raise AGLError(f"the grid needs a list of values for {key}, as in {key} = [1, 2]")
        searched_keys = self.search.space if self.search else {}
        per_variant = self.seeds + (self.search.proposals * self.search.seeds if self.search else 0)
        trial_count = per_variant * max(1, len(self.variants)) * prod(map(len, grid.values()))
        if trial_count > MAX_TRIAL_COUNT:
            raise AGLError(
                f"this sweep has {trial_count:,} trials; the maximum is {MAX_TRIAL_COUNT:,}"
            )
        for name, tables in (self.variants or {"": {}}).items():
            variant_values = flatten_tables(tables)
            for key in variant_values.keys() & grid.keys():
                raise AGLError(f"{key} is in the grid and in variant {name!r}; keep one of them")
            for key in (variant_values.keys() | grid.keys()) & searched_keys.keys():
                owner = "the grid" if key in grid else f"variant {name!r}"
                raise AGLError(f"{key} is in search.space and in {owner}; keep one of them")
            if "seed" in variant_values | grid:
                raise AGLError("seed cannot be swept; set seeds to their number")
            for values in product(*grid.values()):
                point = dict(zip(grid, values, strict=True))
                used = self._drop_unused_options(base | variant_values | point)
                point = {key: value for key, value in point.items() if key in used}
                terms = [f"{k}={_format_value(v)}".removeprefix("agent=") for k, v in point.items()]
                yield name, ", ".join(filter(None, [name, *terms])), variant_values | point

    def _drop_unused_options(self, values: DottedValues) -> DottedValues:
        """Remove the options of plugins that other variants use, and that `values` does not."""
        if not any(map(_get_option_name, values)):
            return values
        grid, base = flatten_tables(self.grid), flatten_tables(self.base)
        plugin_grid = {key: each for key, each in grid.items() if key in plugin_specs.KEY_TYPES}
        other_names = {
            name
            for tables in (self.variants or {"": {}}).values()
            for point in product(*plugin_grid.values())
            for name in _list_plugin_names(
                base | flatten_tables(tables) | dict(zip(plugin_grid, point, strict=True))
            )
        } - _list_plugin_names(values)
        return {k: v for k, v in values.items() if _get_option_name(k) not in other_names}


def _get_option_name(key: str) -> str | None:
    """Return NAME if `key` is options.NAME.ARGUMENT."""
    table, name, argument = (*key.split(".", 2), "", "")[:3]
    return name if table == "options" and argument else None


def _list_plugin_names(values: DottedValues) -> set[str]:
    keys = (key for key in values if key.removeprefix("eval.") in plugin_specs.KEY_TYPES)
    return plugin_specs.list_option_names(_build_config({key: values[key] for key in keys}))


def _build_config(values: DottedValues) -> Config:
    return validate_settings(Config, expand_env_ids(nest_keys(values)))


def _select_params(config: Config, keys: Collection[str]) -> DottedValues:
    settings = flatten_tables(config.model_dump(mode="json"))
    for key in keys:
        if key not in settings and not _get_option_name(key):
            raise AGLError(f"{key} is a table; name each of its keys that you sweep")
    return {key: settings.get(key) for key in keys}


def nest_keys(values: DottedValues) -> dict[str, Any]:
    """Convert dotted keys to nested dicts; the inverse of `flatten_tables`."""
    layers = []
    for key, value in values.items():
        for table in reversed(key.split(".")):
            value = {table: value}
        layers.append(value)
    return merge_tables(*layers)


def prefix_variant_label(label: str, error: AGLError) -> AGLError:
    """Return `error` with the variant's `label`, unless that is empty, before its message."""
    return AGLError(f"variant {label!r}: {error}") if label else error


def _format_value(value: Any) -> str:
    if isinstance(value, list | tuple):
        return "+".join(map(_format_value, value))
    return str(value).lower() if isinstance(value, bool) else str(value)

"""The `[search]` table of a sweep file."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    JsonValue,
    PositiveInt,
    StrictFloat,
    StrictInt,
    field_validator,
    model_validator,
)
from pydantic_core import to_jsonable_python

from agl_env.errors import AGLError
from agl_env.settings import SettingsModel
from agl_experiments.config import EXECUTION_KEYS, validate_settings

# A search over these would select the easiest task, or the luckiest seed.
TASK_KEYS = frozenset(
    {"data", "scene_size", "bands", "grid", "budget", "protocol", "cue", "gap", "perturbation"}
    | {"stop_action", "eval", "seed"}
)


class Range(SettingsModel):
    """The numbers from `low` to `high`, inclusive: integers if both bounds are."""

    low: StrictInt | StrictFloat
    high: StrictInt | StrictFloat
    log: bool = False

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.low >= self.high:
            raise ValueError(f"low must be less than high, got {self.low} and {self.high}")
        if self.log and self.low <= 0:
            raise ValueError(f"low must be positive with log = true, got {self.low}")
        return self

    @property
    def is_integer(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)


type Domain = Range | list[JsonValue]


class SearchSettings(SettingsModel):
    """A hyperparameter search, which runs for each variant.

    Attributes:
        space: The range, or the list of choices, of each dotted config key.
        proposals: The number of settings to try per variant.
        round_size: The number of proposals per variant that are drawn, and run, together.
        seeds: The number of seeds whose mean scores a proposal.
        metric: The score on the val scenes: sr is maximised, and sg minimised.
        sampler: Optuna's tree-structured Parzen estimator, or independent random draws.
        seed: The sampler's seed.
    """

    space: dict[str, Domain]
    proposals: PositiveInt = 24
    round_size: PositiveInt = 8
    seeds: PositiveInt = 1
    metric: Literal["sr", "sg"] = "sr"
    sampler: Literal["tpe", "random"] = "tpe"
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    @field_validator("space", mode="before")
    @classmethod
    def _flatten_space(cls, tables: Any) -> dict[str, Domain]:
        if not isinstance(tables, Mapping) or not (space := dict(_iterate_domains(tables))):
            raise ValueError("must be a table with a range or a list of choices for each key")
        for key in space:
            if key.partition(".")[0] in TASK_KEYS | EXECUTION_KEYS:
                raise ValueError(f"{key} is not a hyperparameter; set it in [base] or [grid]")
        return space

    def dump_identity(self) -> dict[str, Any]:
        """Return the JSON values that the proposals depend on: all but their number."""
        values = self.model_dump(mode="json", exclude={"proposals"})
        return values | {"space": dict(sorted(values["space"].items()))}


def _iterate_domains(tables: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Domain]]:
    for name, value in tables.items():
        key = f"{prefix}{name}"
        if isinstance(value, Range):
            yield key, value
        elif isinstance(value, list | tuple) and value:
            yield key, to_jsonable_python(value)
        elif not isinstance(value, Mapping) or not value:
            raise ValueError(
                f"{key} must be a list of choices, or a range such as {{low = 0.1, high = 1.0}}; "
                f"got {value!r}"
            )
        elif any(isinstance(value.get(bound), int | float | str) for bound in ("low", "high")):
            for bound in {"low", "high"} - value.keys():
                raise ValueError(f"the range of {key} needs {bound}")
            try:
                yield key, validate_settings(Range, value)
            except AGLError as error:
                raise ValueError(f"{key}: {str(error).removeprefix('config: ')}") from None
        else:
            yield from _iterate_domains(value, f"{key}.")

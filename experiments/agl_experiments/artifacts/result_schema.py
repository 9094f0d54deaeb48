"""The columns of a search result row, their validation, and the upgrade of older rows."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from agl_env.errors import AGLError

type ResultRow = dict[str, Any]

MACRO_AVERAGE = "macro-average"
# Conditions that older rows lack, each with the value that those rows were evaluated under.
CONDITION_DEFAULTS: dict[str, Any] = {"perturbation": "none", "stop_action": False}
# Rows that agree on these columns were evaluated on the same task distribution.
CONDITION_COLUMNS = (
    *("data", "split", "cue", "grid", "budget", "protocol", "control", "gap"),
    *CONDITION_DEFAULTS,
)
# Rows that also agree on these were evaluated on the same tasks: they share a setting.
SETTING_COLUMNS = (*CONDITION_COLUMNS, "scenes", "episodes", "sampled")
# The columns that identify a row. All others are measurements.
IDENTITY_COLUMNS = ("agent", *CONDITION_COLUMNS, "seed")
COUNT_COLUMNS = ("scenes", "seen_scenes", "episodes")
RESIDUALS_COLUMN = "sr_residuals"
FAILURE_KINDS = ("near_miss", "loop", "lost_progress", "non_convergent", "partial_progress")

type _Interval = Annotated[list[float], Field(min_length=2, max_length=2)]
type _Rate = Annotated[float, Field(ge=-1e-9, le=1 + 1e-9)]
type _Distance = Annotated[str, Field(pattern=r"^[0-9]{1,4}$")]


class _Scores(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)

    sr: _Rate
    sg: float
    blind_sr: _Rate
    blind_sg: float | None = None
    lift: float | None = None
    sr_ci: _Interval | None = None
    sg_ci: _Interval | None = None
    lift_ci: _Interval | None = None


class _SearchRow(_Scores):
    agent: str
    data: str
    split: str
    cue: str
    grid: PositiveInt
    budget: PositiveInt
    protocol: str
    control: str
    gap: float
    seed: int
    scenes: PositiveInt
    seen_scenes: NonNegativeInt | None  # None: the training scenes are unknown
    episodes: PositiveInt
    sampled: bool
    sr_ci: _Interval
    lift: float
    blind_exact: bool
    random_sr: float
    by_distance: Annotated[dict[_Distance, _Scores], Field(min_length=1)]
    failures: dict[str, float]
    revisit_rate: float
    revisit_rate_ci: _Interval | None = None
    excess_steps: float | None
    excess_steps_ci: _Interval | None = None
    sr_residuals: Annotated[list[float], Field(min_length=1)] | None = None
    # Added by a sweep.
    variant: str = ""
    params: dict[str, Any] = {}
    trial: str = ""


def is_search_row(row: Mapping[str, Any]) -> bool:
    """Return whether `row` is a search result. Retrieval and benchmarks share the file name."""
    return not row.keys().isdisjoint(("blind_sr", "sr_ci", "by_distance", "seen_scenes"))


def validate_row(row: Mapping[str, Any], location: str) -> None:
    """Check the keys and types of a search result row.

    Raises:
        AGLError: A key is missing or has an invalid value. The message starts with `location`.
    """
    try:
        _SearchRow.model_validate(row)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        cause = f"has no key {key!r}"
        if first["type"] != "missing":
            cause = f"has {key!r} = {first['input']!r:.40} ({first['msg']})"
        raise AGLError(f"{location} {cause}; restore the file, or evaluate again") from None


def group_rows_by_condition(rows: Iterable[ResultRow]) -> dict[tuple, list[ResultRow]]:
    """Group the rows that one macro-average covers: they differ only in `data` and `split`."""
    groups: dict[tuple, list[ResultRow]] = {}
    for row in rows:
        groups.setdefault(_get_group_key(row), []).append(row)
    return groups


def upgrade_rows(rows: Sequence[ResultRow]) -> list[ResultRow]:
    """Return validated copies of the rows of one results file, with every current column.

    The first release stored only a bootstrap interval of SR, which covers too little with few
    scenes. It is converted to the current interval, and lift gets the unpaired one.

    Raises:
        AGLError: A row is invalid.
    """
    for index, row in enumerate(rows):
        validate_row(row, f"result row {index}")
    upgraded = [row | {k: v for k, v in CONDITION_DEFAULTS.items() if k not in row} for row in rows]
    outdated = [row for row in upgraded if row.get("lift_ci") is None]
    for row in outdated:
        row["sr_ci"] = _convert_bootstrap_interval(row)
    groups = group_rows_by_condition(row for row in outdated if row["data"] != MACRO_AVERAGE)
    for row in outdated:
        if row["data"] == MACRO_AVERAGE and (group := groups.get(_get_group_key(row))):
            row["sr_ci"] = np.mean([each["sr_ci"] for each in group], axis=0).tolist()
        row["lift_ci"] = [bound - row["blind_sr"] for bound in row["sr_ci"]]
    return upgraded


def _get_group_key(row: ResultRow) -> tuple:
    columns = [column for column in IDENTITY_COLUMNS if column not in ("data", "split")]
    return tuple(row.get(key, CONDITION_DEFAULTS.get(key)) for key in (*columns, "trial"))


def _convert_bootstrap_interval(row: ResultRow) -> list[float]:
    from agl_experiments import intervals  # imports SciPy, which `--help` does not need

    (low, high), sr, scene_count = row["sr_ci"], row["sr"], row["scenes"]
    # The bootstrap cannot leave the range of the scene means, which J scenes keep at least
    # sqrt(J - 1) standard errors from its centre.
    quantile = min(max(scene_count - 1, 1) ** 0.5, intervals.NORMAL_QUANTILE)
    episode_count = intervals.limit_episode_count(row["episodes"], scene_count)
    variance = max(((high - low) / 2 / quantile) ** 2, sr * (1 - sr) / episode_count)
    estimate = intervals.Estimate(sr, variance, scene_count, episode_count)
    return list(intervals.compute_bounded_interval(estimate))

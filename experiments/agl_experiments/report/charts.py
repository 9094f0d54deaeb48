"""Select the data of a report's charts: by distance, by budget or grid, and learning curves."""

from collections.abc import Iterator, Sequence
from itertools import islice
from math import nan
from pathlib import Path

import pandas as pd

from agl_experiments.artifacts.output_directory import TRAINING_FILE
from agl_experiments.artifacts.result_schema import CONDITION_COLUMNS, ResultRow
from agl_experiments.intervals import compute_t_quantile
from agl_experiments.report import tables
from agl_experiments.report.curves import read_validation_curves
from agl_experiments.report.loading import DIRECTORY_COLUMN
from agl_experiments.report.plots import Chart

MAX_CHARTS = 6  # of each kind
MAX_LINES = 10  # of one chart
TREND_AXES = {"budget": "budget B", "grid": "grid K"}


def build_distance_chart(rows: Sequence[ResultRow], metric: str, setting_index: int) -> Chart:
    """Plot `metric` ("sr" or "sg") against the initial distance, for rows of one setting."""
    points = [
        _build_point(row, distance, f"by_distance.{distance}.", metric)
        for row in rows
        for distance in tables.list_distances(rows[0])
    ]
    # The routes that maximise SR do not minimise SG.
    blind_label = _get_blind_label(rows[0]["blind_exact"]) if metric == "sr" else "blind routes"
    name, title = f"{metric}-by-distance-{setting_index + 1}", f"{metric.upper()} by distance"
    return Chart(name, title, "distance C", metric.upper(), pd.DataFrame(points), blind_label)


def build_trend_charts(summary: pd.DataFrame, ranking: Sequence[str]) -> Iterator[Chart]:
    """Plot SR against the budget and the grid, for the variants that come first in `ranking`."""
    # If each grid was evaluated with one budget, the budget varies with the grid.
    is_budget_tied = summary.groupby("grid")["budget"].nunique().max() == 1
    for axis, x_label in TREND_AXES.items():
        varying = {axis, "budget"} if is_budget_tied else {axis}
        fixed = [key for key in CONDITION_COLUMNS if key not in varying]
        groups = (
            each for _, each in summary.groupby(fixed, sort=False) if each[axis].nunique() > 1
        )
        for index, group in enumerate(islice(groups, MAX_CHARTS), 1):
            rows = _select_variants(group, ranking).to_dict("records")
            title = f"SR by {axis}{_describe_group(rows[0], summary, fixed)}"
            points = pd.DataFrame([_build_point(row, row[axis], "", "sr") for row in rows])
            blind_label = _get_blind_label(group["blind_exact"].all())
            yield Chart(f"sr-by-{axis}-{index}", title, x_label, "SR", points, blind_label)


def build_learning_curves(frame: pd.DataFrame, ranking: Sequence[str]) -> Iterator[Chart]:
    """Plot val SR against the step, per training stage. Runs with equal val tasks share a chart."""
    runs = frame.drop_duplicates(["variant", DIRECTORY_COLUMN])
    runs = runs[[Path(path, TRAINING_FILE).is_file() for path in runs[DIRECTORY_COLUMN]]]
    keys = list(CONDITION_COLUMNS)
    runs = runs[["variant", "seed", DIRECTORY_COLUMN]].assign(
        **{key: runs.get(f"config.{key}", "") for key in keys}
    )
    chart_count = 0
    for _, group in islice(runs.groupby(keys, sort=False), MAX_CHARTS):
        suffix = _describe_group(group.iloc[0].to_dict(), runs, keys)
        selected = _select_variants(group.drop_duplicates(["variant", "seed"]), ranking)
        rounds, val = _read_validation_rounds(selected)
        for stage, stage_rounds in rounds.groupby("stage"):
            seeds = stage_rounds.groupby(["variant", "x"], sort=False)["y"]
            mean, margin = seeds.mean(), compute_t_quantile(seeds.count()) * seeds.sem()
            bounds = {"low": (mean - margin).clip(0, 1), "high": (mean + margin).clip(0, 1)}
            points = pd.DataFrame({"y": mean, **bounds, "blind": val["blind_sr"]}).reset_index()
            chart_count += 1
            name, title = f"learning-curve-{chart_count}", f"Val SR during {stage}{suffix}"
            yield Chart(name, title, "step", "SR", points, _get_blind_label(val["blind_exact"]))


def _build_point(row: ResultRow, x: float, prefix: str, metric: str) -> ResultRow:
    column = prefix + metric
    sources = {"low": f"{column}.low", "high": f"{column}.high", "blind": f"{prefix}blind_{metric}"}
    point = {"variant": row["variant"], "x": x, "y": row[column]}
    return point | {name: row.get(source, nan) for name, source in sources.items()}


def _get_blind_label(is_exact: bool) -> str:
    return tables.BLIND_LABEL if is_exact else f"{tables.BLIND_LABEL} (at least)"


def _select_variants(rows: pd.DataFrame, ranking: Sequence[str]) -> pd.DataFrame:
    present = set(rows["variant"])
    selected = [variant for variant in ranking if variant in present][:MAX_LINES]
    return rows[rows["variant"].isin(selected)]


def _describe_group(row: ResultRow, rows: pd.DataFrame, keys: Sequence[str]) -> str:
    """Return a title suffix with those `keys` that distinguish `row` among `rows`."""
    return "".join(f", {key} {row[key]}" for key in keys if rows[key].nunique() > 1)


def _read_validation_rounds(runs: pd.DataFrame) -> tuple[pd.DataFrame, ResultRow]:
    """Return the val SR of every round of `runs`, and the blind optimum of the val tasks."""
    rounds, val = [], {"blind_sr": nan, "blind_exact": True}
    for variant, directory in zip(runs["variant"], runs[DIRECTORY_COLUMN], strict=True):
        curves, optimum = read_validation_curves(directory)
        val = optimum or val
        rounds += [(stage, variant, *point) for stage, curve in curves.items() for point in curve]
    return pd.DataFrame(rounds, columns=["stage", "variant", "x", "y"]), val

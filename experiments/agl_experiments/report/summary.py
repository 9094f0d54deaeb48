"""Summarise a results table over seeds: means, intervals and paired differences."""

from collections.abc import Sequence
from math import nan
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table

from agl_env.errors import build_name_error
from agl_experiments import intervals
from agl_experiments.artifacts.result_schema import (
    CONDITION_COLUMNS,
    RESIDUALS_COLUMN,
    SETTING_COLUMNS,
    ResultRow,
    upgrade_rows,
)
from agl_experiments.artifacts.results import sanitize_text
from agl_experiments.report import paired, tables
from agl_experiments.report.curves import AUC_COLUMN
from agl_experiments.report.loading import DIRECTORY_COLUMN, add_directories, build_table

METRICS = "sr|sg|lift|revisit_rate|excess_steps"
# Columns that have an interval; and all columns that are averaged.
METRIC_PATTERN = rf"^(?:by_distance\.\d+\.)?(?:{METRICS})$"
SCORE_PATTERN = rf"{METRIC_PATTERN}|^(?:by_distance\.\d+\.)?(?:blind_s[rg]|random_sr)$|^failures\."
SCORE_PATTERN += f"|^{AUC_COLUMN}$"
BOUND_PATTERN = r"_ci\.(?:low|high)$"
GROUP_COLUMNS = ["variant", *SETTING_COLUMNS]


def summarise(frame: pd.DataFrame, baseline: str | None = None) -> pd.DataFrame:
    """Average the table of `load` over seeds.

    Args:
        frame: The result of `load`, or a selection of its rows.
        baseline: The variant that the others are compared with.

    Returns:
        One row per setting and variant. `X.low` and `X.high` bound the 95% interval of the metric
        X over seeds, scenes and sampled tasks. With a baseline, `difference` is SR minus the
        baseline's, over the `pairs` seeds that both have. `difference.significant` applies Holm's
        correction over the variants of a setting, and `difference.detectable` is the smallest
        effect with 80% power. `val_auc_difference` has the same columns.

    Raises:
        AGLError: No variant is named `baseline`.
    """
    baseline = None if baseline is None else resolve_variant(frame, baseline, "baseline")
    frame = prepare_table(frame)
    groups = frame.groupby(GROUP_COLUMNS, sort=False)
    means = _average_groups(groups, list(frame.filter(regex=SCORE_PATTERN)))
    means["excess_steps"] = groups["excess_steps"].mean()  # over the seeds that had a success
    parts = [groups.size().rename("seeds"), _aggregate_flags(groups), means]
    parts += _compute_bounds(frame, groups, means)
    if AUC_COLUMN in frame:
        parts.append(_compute_auc_bounds(groups[AUC_COLUMN], means[AUC_COLUMN]))
    if baseline is not None:
        parts.append(_compare_with_baseline(frame, baseline).reindex(means.index))
    summary = pd.concat(parts, axis=1).copy().reset_index()
    summary["baseline"] = summary["variant"] == baseline
    return _sort_summary(summary)


def prepare_table(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the table of `load` with numeric scores, a column of residuals, and cue averages."""
    numeric_columns = [*frame.filter(regex=f"{SCORE_PATTERN}|{BOUND_PATTERN}"), "seen_scenes"]
    frame = frame.astype({name: float for name in numeric_columns if frame[name].dtype == object})
    if RESIDUALS_COLUMN not in frame:
        frame = frame.assign(**{RESIDUALS_COLUMN: None})
    return add_cue_averages(frame)


def list_compared_metrics(frame: pd.DataFrame) -> list[str]:
    """Return the columns of `frame` in which variants are compared."""
    return [metric for metric in tables.DIFFERENCE_COLUMNS if metric in frame]


def group_seed_rows(frame: pd.DataFrame) -> dict[tuple, dict[str, dict[int, ResultRow]]]:
    """Return the rows of `prepare_table` by setting, then by variant, then by seed."""
    columns = [*GROUP_COLUMNS, "seed", "sr_ci.low", "sr_ci.high", RESIDUALS_COLUMN]
    settings: dict[tuple, dict[str, dict[int, ResultRow]]] = {}
    for row in frame[[*columns, *list_compared_metrics(frame)]].to_dict("records"):
        variants = settings.setdefault(tuple(row[key] for key in SETTING_COLUMNS), {})
        variants.setdefault(row["variant"], {})[row["seed"]] = row
    return settings


def resolve_variant(frame: pd.DataFrame, name: str, parameter: str = "variant") -> str:
    """Return the variant called `name`, or the one that a sweep labelled so.

    Raises:
        AGLError: There is no such variant. The message names `parameter`.
    """
    variants = frame["variant"]
    if (variants == name).any():
        return name
    labelled = variants[frame["label"] == name].unique()
    if len(labelled) != 1:
        raise build_name_error(parameter, name, variants.unique()[:30])
    return labelled[0]


def add_cue_averages(frame: pd.DataFrame) -> pd.DataFrame:
    """Append the unweighted mean over cue types of each seed that was evaluated with several."""
    keys = ["variant", "seed", *(key for key in CONDITION_COLUMNS if key != "cue"), "sampled"]
    cues = frame.groupby(keys)["cue"]
    cue_counts = cues.transform("nunique")
    has_several_cues = (cue_counts > 1) & (cue_counts == cues.transform("size"))
    if not has_several_cues.any():
        return frame
    groups = frame[has_several_cues].groupby(keys, sort=False)
    # Mean interval bounds hold however the cue types are correlated.
    means = _average_groups(groups, list(frame.filter(regex=f"{SCORE_PATTERN}|{BOUND_PATTERN}")))
    others = groups.agg({"agent": "first", "scenes": "max", "episodes": "sum"})
    others["cue"] = groups["cue"].agg(lambda kinds: "mean of " + ", ".join(sorted(kinds)))
    others[RESIDUALS_COLUMN] = [
        paired.average_stored_residuals(each) for _, each in groups[RESIDUALS_COLUMN]
    ]
    others[DIRECTORY_COLUMN] = ""
    averages = pd.concat([means, _aggregate_flags(groups), others], axis=1).copy().reset_index()
    return pd.concat([frame, averages], ignore_index=True)


def print_summary(
    rows: Sequence[ResultRow], baseline: str | None = None, output_directory: Path | None = None
) -> None:
    """Print result rows as means over seeds, for each setting.

    Args:
        rows: The result rows.
        baseline: The variant that the others are compared with.
        output_directory: The directory of `rows`, whose learning curves give the val AUC.
    """
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 1000  # do not wrap the lines of a file or pipe
    rows = upgrade_rows(rows)
    rows = rows if output_directory is None else add_directories(rows, output_directory)
    summary = summarise(build_table(rows), baseline)
    # Two intervals fit 80 columns: those of SR, and of the difference or else the lift.
    hidden_bounds = {"sg.low": nan} | ({} if baseline is None else {"lift.low": nan})
    for group in tables.group_by_setting(summary):
        scores = tables.build_score_table([row | hidden_bounds for row in group])
        auc_names = [name for name in scores.header if name in tables.AUC_HEADINGS]
        console.print(sanitize_text(tables.format_setting(group[0]), "bold"), soft_wrap=True)
        console.print(_build_rich_table(scores, [n for n in scores.header if n not in auc_names]))
        if tables.AUC_HEADINGS[0] in auc_names:
            console.print()
            console.print(_build_rich_table(scores, ["variant", *auc_names]))
        if sensitivity := tables.format_detectable_effects(group):
            console.print(sanitize_text(sensitivity))
        console.print()
    console.print(sanitize_text(tables.format_legend(summary)))


def _build_rich_table(content: tables.TextTable, names: Sequence[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for name in names:
        is_text = name in tables.TEXT_COLUMNS
        table.add_column(name, justify="left" if is_text else "right", overflow="fold")
    for cells in content.body:
        table.add_row(*(sanitize_text(cells[content.header.index(name)]) for name in names))
    return table


def _average_groups(groups: Any, columns: list[str]) -> pd.DataFrame:
    """A column that any row of a group lacks is NaN for that group."""
    return groups[columns].mean(skipna=False).copy()


def _aggregate_flags(groups: Any) -> pd.DataFrame:
    flags = groups.agg({"blind_exact": "min", "seen_scenes": "max", "synthetic": "max"})
    is_unknown = (groups["seen_scenes"].count() < groups.size()) & ~(flags["seen_scenes"] > 0)
    if is_unknown.any():
        flags["seen_scenes"] = flags["seen_scenes"].mask(is_unknown)
    return flags


def _compute_bounds(frame: pd.DataFrame, groups: Any, means: pd.DataFrame) -> list[pd.DataFrame]:
    """Return the columns `X.low` and `X.high`. They are NaN where a row has no interval of X."""
    metrics = [name for name in means.filter(regex=METRIC_PATTERN) if f"{name}_ci.low" in frame]
    centres, deviations = means[metrics].to_numpy(), groups[metrics].std().to_numpy()
    seed_counts = groups[metrics].count().to_numpy()
    minima, maxima = np.stack([_get_metric_range(name, means) for name in metrics], axis=-1)
    bounds = []
    for end, sign in (("low", -1), ("high", 1)):
        row_bounds = groups[[f"{name}_ci.{end}" for name in metrics]]
        is_complete = row_bounds.count().to_numpy() == seed_counts
        scene_margins = np.where(is_complete, row_bounds.mean().to_numpy() - centres, nan)
        margins = intervals.combine_margins(scene_margins, deviations, seed_counts)
        values = np.clip(centres + sign * margins, minima, maxima)
        bounds.append(pd.DataFrame(values, means.index, [f"{name}.{end}" for name in metrics]))
    return bounds


def _get_metric_range(name: str, means: pd.DataFrame) -> np.ndarray:
    """Return [2, rows]: the minimum and the maximum of the metric in column `name`."""
    metric, zeros = name.rpartition(".")[2], np.zeros(len(means))
    if metric == "lift":
        blind_sr = means[name.removesuffix("lift") + "blind_sr"].to_numpy()
        return np.stack([-blind_sr, 1 - blind_sr])
    maxima = {
        "sg": 2 * (means.index.get_level_values("grid") - 1),
        "excess_steps": means.index.get_level_values("budget"),
    }
    return np.stack([zeros, zeros + np.asarray(maxima.get(metric, 1))])


def _compute_auc_bounds(seeds: Any, means: pd.Series) -> pd.DataFrame:
    """The t interval over seeds alone, since a run stores no val SR by scene."""
    margins = intervals.compute_t_quantile(seeds.count()) * seeds.sem()
    bounds = {f"{AUC_COLUMN}.low": means - margins, f"{AUC_COLUMN}.high": means + margins}
    return pd.DataFrame(bounds).clip(0, 1)


def _compare_with_baseline(frame: pd.DataFrame, baseline: str) -> pd.DataFrame:
    records: dict[tuple, dict[str, Any]] = {}
    for setting, variants in group_seed_rows(frame).items():
        for metric in list_compared_metrics(frame):
            column = tables.DIFFERENCE_COLUMNS[metric]
            differences = [
                paired.estimate_difference(
                    [rows], [{} if variant == baseline else variants.get(baseline, {})], metric
                )
                for variant, rows in variants.items()
            ]
            tests = paired.compute_test_results(differences)
            for variant, each, test in zip(variants, differences, tests, strict=True):
                record = records.setdefault((variant, *setting), {"pairs": each.pair_count})
                record[column] = each.mean
                record |= {f"{column}.{name}": value for name, value in test.items()}
    index = pd.MultiIndex.from_tuples(list(records), names=GROUP_COLUMNS)
    return pd.DataFrame(list(records.values()), index)


def _sort_summary(summary: pd.DataFrame) -> pd.DataFrame:
    """Sort by setting, then variant: numbers ascending, names in order of first appearance."""

    def get_sort_key(column: pd.Series) -> Any:
        return column if pd.api.types.is_numeric_dtype(column) else column.factorize()[0]

    return summary.sort_values([*SETTING_COLUMNS, "variant"], key=get_sort_key, ignore_index=True)

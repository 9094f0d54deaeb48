"""Read, write, macro-average and print result rows."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from agl_env import store
from agl_env.errors import AGLError
from agl_experiments.artifacts.output_directory import RESULTS_FILE
from agl_experiments.artifacts.result_schema import (
    CONDITION_DEFAULTS,
    COUNT_COLUMNS,
    IDENTITY_COLUMNS,
    MACRO_AVERAGE,
    RESIDUALS_COLUMN,
    ResultRow,
    group_rows_by_condition,
    is_search_row,
    upgrade_rows,
    validate_row,
)

CSV_FILE = "results.csv"
ROWS_KEY = "rows"  # stored in RESULTS_FILE
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")  # a spreadsheet evaluates such a cell


def write_results(output_directory: Path, rows: Sequence[ResultRow]) -> None:
    """Write `rows` to results.csv and results.json in `output_directory`."""
    table = ({k: v for k, v in row.items() if k != RESIDUALS_COLUMN} for row in rows)
    store.write_text(output_directory / CSV_FILE, format_csv(table))
    store.write_json(output_directory / RESULTS_FILE, {ROWS_KEY: list(rows)})


def read_results(output_directory: str | Path) -> list[ResultRow]:
    """Read the result rows of a finished job, as they were stored.

    Args:
        output_directory: The `--out` directory of a run, evaluation, sweep or retrieval job.

    Returns:
        One dict per row of its results.json.

    Raises:
        AGLError: The file is damaged, or a search result lacks a key or has an invalid value.
        FileNotFoundError: The job has not finished.
    """
    path = Path(output_directory, RESULTS_FILE)
    rows = store.read_json(path).get(ROWS_KEY)
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise AGLError(f"{path} must hold a list of objects as {ROWS_KEY!r}; restore the file")
    if any(map(is_search_row, rows)):
        for index, row in enumerate(rows):
            validate_row(row, f"{path}: row {index}")
    return rows


def compute_macro_averages(rows: Sequence[ResultRow]) -> list[ResultRow]:
    """Return the unweighted mean of each condition that was evaluated on several datasets."""
    groups = group_rows_by_condition(rows).values()
    return [_average_rows(group) for group in groups if len(group) > 1]


def flatten_row(row: Mapping[str, Any], prefix: str = "") -> ResultRow:
    """Flatten nested fields to columns such as `by_distance.4.sr` and `sr_ci.low`."""
    columns: ResultRow = {}
    for key, value in row.items():
        if key.endswith("_ci"):
            value = dict(zip(("low", "high"), value or (None, None), strict=True))
        if isinstance(value, Mapping):
            columns |= flatten_row(value, f"{prefix}{key}.")
        else:
            columns[prefix + key] = value
    return columns


def format_csv(rows: Iterable[Mapping[str, Any]]) -> str:
    """Format flattened rows as CSV, with a `'` before text that would start a formula."""

    def escape_cell(value: Any) -> Any:
        is_formula = isinstance(value, str) and value.startswith(FORMULA_PREFIXES)
        return f"'{value}" if is_formula else value

    table = [{escape_cell(k): escape_cell(v) for k, v in flatten_row(row).items()} for row in rows]
    text = io.StringIO()
    writer = csv.DictWriter(text, list({key: None for row in table for key in row}))
    writer.writeheader()
    writer.writerows(table)
    return text.getvalue()


def sanitize_text(text: str, style: str = "") -> Text:
    """Return `text` for rich, without markup and without terminal control characters."""
    return Text(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text), style)


def describe_conditions(row: Mapping[str, Any], omit_defaults: bool = True) -> dict[str, str]:
    """Return a phrase for each condition of `row`, by column; `data` includes the split."""
    phrases = {
        "data": f"{row['data']} ({row['split']})",
        "cue": f"{row['cue']} {'cues' if ',' in row['cue'] else 'cue'}",
        "grid": f"{row['grid']}x{row['grid']}",
        "budget": f"B={row['budget']}",
        "protocol": row["protocol"],
    }
    if row["gap"] or not omit_defaults:
        phrases["gap"] = f"gap {row['gap']}"
    if row["control"] != "none" or not omit_defaults:
        phrases["control"] = f"{'no' if row['control'] == 'none' else row['control']} control"
    for column, default in CONDITION_DEFAULTS.items():
        value, name = row.get(column, default), column.replace("_", " ")
        if value != default or not omit_defaults:
            flag = name if value else f"no {name}"
            phrases[column] = flag if isinstance(default, bool) else f"{name} {value}"
    return phrases


def print_results(rows: Sequence[ResultRow]) -> None:
    """Print SR and SG by distance for each row, beside the blind optimum and the lift.

    Raises:
        AGLError: A row is invalid.
    """
    console = Console(highlight=False)
    for row in upgrade_rows(rows):
        title = f"{row['agent']} on {', '.join(describe_conditions(row).values())}"
        console.print(sanitize_text(title, "bold"), soft_wrap=True)
        console.print(_build_distance_table(row))
        (sr_low, sr_high), (lift_low, lift_high) = row["sr_ci"], row["lift_ci"]
        console.print(
            f"{row['episodes']:,} {'sampled ' * row['sampled']}episodes on {row['scenes']} scenes\n"
            f"95% interval of SR {sr_low:.3f} to {sr_high:.3f}, "
            f"of lift {lift_low:+z.3f} to {lift_high:+z.3f}"
        )
        if row["seen_scenes"] is None:
            console.print("The training scenes are unknown, so these may not be held out")
        elif row["seen_scenes"]:
            warning = f"NOT HELD OUT: {row['seen_scenes']} of these scenes were trained on"
            console.print(warning, style="red")
        console.print()


def _build_distance_table(row: ResultRow) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for name in ("distance", "SR", "SG", "blind SR", "lift"):
        table.add_column(name, justify="right")
    for label, scores in [*row["by_distance"].items(), ("mean", row)]:
        is_bound = scores is row and not row["blind_exact"]
        lift = scores.get("lift", scores["sr"] - scores["blind_sr"])
        table.add_row(
            label,
            f"{scores['sr']:.3f}",
            f"{scores['sg']:.2f}",
            f"{'at least ' * is_bound}{scores['blind_sr']:.3f}",
            f"{'at most ' * is_bound}{lift:+z.3f}",
            style="bold" if scores is row else None,
        )
    return table


def _average_rows(rows: Sequence[ResultRow]) -> ResultRow:
    from agl_experiments.intervals import average_residuals  # imports SciPy

    average = {}
    for key, first in rows[0].items():
        values = [row[key] for row in rows]
        if key in IDENTITY_COLUMNS:
            average[key] = first
        elif key in COUNT_COLUMNS:
            average[key] = _sum_counts(values)
        elif key == RESIDUALS_COLUMN:
            average[key] = average_residuals(values).tolist()
        else:
            average[key] = _average_values(values)
    return average | {
        "data": MACRO_AVERAGE,
        "split": "+".join(sorted({row["split"] for row in rows})),
        "blind_exact": all(row["blind_exact"] for row in rows),
        "sampled": any(row["sampled"] for row in rows),
    }


def _sum_counts(counts: Sequence[int | None]) -> int | None:
    """An unknown count makes a total of 0 unknown, but does not hide a positive one."""
    total = sum(count or 0 for count in counts)
    return None if not total and None in counts else total


def _average_values(values: Sequence[Any]) -> Any:
    first = values[0]
    if any(value is None for value in values):
        return None
    if isinstance(first, Mapping):
        shared_keys = (key for key in first if all(key in value for value in values))
        return {key: _average_values([value[key] for value in values]) for key in shared_keys}
    if isinstance(first, list):  # mean interval bounds hold however the datasets are correlated
        return [fmean(bounds) for bounds in zip(*values, strict=True)]
    return fmean(values)

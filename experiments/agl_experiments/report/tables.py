"""Format the rows of a summary as tables of text, independent of the output format."""

import re
from collections.abc import Sequence
from itertools import groupby
from math import isnan, nan
from statistics import median
from typing import NamedTuple

import pandas as pd

from agl_experiments.artifacts.result_schema import (
    CONDITION_COLUMNS,
    FAILURE_KINDS,
    SETTING_COLUMNS,
    ResultRow,
)
from agl_experiments.artifacts.results import describe_conditions
from agl_experiments.report.curves import AUC_COLUMN
from agl_experiments.report.paired import POWER, SIGNIFICANCE_LEVEL, ZERO_TOLERANCE

BLIND_LABEL = "blind optimum"
# Left-aligned columns.
TEXT_COLUMNS = {"variant", "notes", *CONDITION_COLUMNS} - {"grid", "budget", "gap"}
DIFFERENCE_COLUMNS = {"sr": "difference", AUC_COLUMN: f"{AUC_COLUMN}_difference"}  # by metric
METRIC_HEADINGS = {"sr": "SR", AUC_COLUMN: "val AUC"}
AUC_HEADINGS = ("val AUC", "AUC difference")


class TextTable(NamedTuple):
    """Column names, and rows of formatted cells."""

    header: list[str]
    body: list[list[str]]


def group_by_setting(summary: pd.DataFrame) -> list[list[ResultRow]]:
    """Return the rows of a summary, which is sorted by setting, as one list per setting."""
    rows = summary.to_dict("records")
    groups = groupby(rows, lambda row: [row[key] for key in SETTING_COLUMNS])
    return [list(group) for _, group in groups]


def describe_setting(row: ResultRow, omit_defaults: bool = True) -> dict[str, str]:
    """Return the phrases of `describe_conditions`, and one for the size of the evaluation."""
    episodes = f"{row['episodes']:,} {'sampled ' * row['sampled']}episodes"
    size = f"{episodes} on {row['scenes']:,} scenes"
    return describe_conditions(row, omit_defaults) | {"episodes": size}


def format_setting(*rows: ResultRow) -> str:
    """Describe the part of the setting that all `rows` share."""
    first, *others = map(describe_setting, rows)
    shared = (text for key, text in first.items() if all(o.get(key) == text for o in others))
    return ", ".join(shared)


def format_legend(summary: pd.DataFrame) -> str:
    """Explain the intervals, the lift and, if there is a baseline, the difference."""
    text = (
        "Brackets hold 95% intervals over seeds, scenes and sampled tasks; with one seed, over "
        "scenes and tasks only. Lift is SR minus that of the blind optimum, the best policy "
        "without imagery, on the same tasks."
    )
    if AUC_COLUMN in summary:
        text += (
            " Val AUC is sample efficiency: the mean val SR over the final training stage, with "
            "an interval over seeds only."
        )
    for baseline in summary["variant"][summary["baseline"]].unique():
        text += (
            f" The difference is SR minus that of {baseline}, paired by seed and scene. An "
            f"asterisk marks significance at {SIGNIFICANCE_LEVEL:.0%} after Holm's correction over "
            "the variants of a setting; intervals are not corrected. A detectable effect is the "
            f"smallest that this test finds with {POWER:.0%} power."
        )
    return text


def format_detectable_effects(rows: Sequence[ResultRow]) -> str:
    """State the minimum detectable effects in one setting; empty if nothing was tested."""
    phrases = []
    for metric, column in DIFFERENCE_COLUMNS.items():
        if effects := [row[f"{column}.detectable"] for row in rows if _is_tested(row, column)]:
            spread = f" (median; {min(effects):.3f} to {max(effects):.3f})" * (len(effects) > 1)
            phrases.append(f"{METRIC_HEADINGS[metric]} {median(effects):.3f}{spread}")
    return f"Smallest detectable effect: {', '.join(phrases)}" if phrases else ""


def format_number(value: float, format_spec: str = ".3f") -> str:
    """Format `value` without a negative zero. NaN gives an empty string."""
    return "" if isnan(value) else format(value, format_spec.replace(".", "z."))


def format_interval(row: ResultRow, column: str, format_spec: str = ".3f") -> str:
    """Format the interval of `column` as "[low, high]", or as "" if it has none."""
    low, high = (format_number(row.get(f"{column}.{e}", nan), format_spec) for e in ("low", "high"))
    return f"[{low}, {high}]" if low else ""


def format_estimate(row: ResultRow, column: str, format_spec: str = ".3f") -> str:
    """Format the mean of `column`, followed by its interval."""
    mean = format_number(row[column], format_spec)
    return f"{mean} {format_interval(row, column, format_spec)}".rstrip()


def format_blind_sr(row: ResultRow) -> str:
    """Format the blind SR, marked if it is only a lower bound."""
    return "at least " * (not row["blind_exact"]) + format_number(row["blind_sr"])


def list_notes(row: ResultRow) -> list[str]:
    """Return the qualifications that accompany the scores of `row`."""
    notes = []
    if isnan(row["seen_scenes"]):
        notes.append("training scenes unknown")
    elif row["seen_scenes"]:
        notes.append(f"NOT HELD OUT: {row['seen_scenes']:.0f} scenes trained on")
    return notes + [flag for flag in ("synthetic", "sampled") if row[flag]]


def classify_interval(row: ResultRow, heading: str) -> str:
    """Return "above" or "below" for a significant difference or lift, else ""."""
    if heading in ("difference", AUC_HEADINGS[1]):
        column = DIFFERENCE_COLUMNS["sr" if heading == "difference" else AUC_COLUMN]
        if not row[f"{column}.significant"]:
            return ""
        return "above" if row[column] > 0 else "below"
    if heading != "lift":
        return ""
    if row["lift.low"] > ZERO_TOLERANCE and row["blind_exact"]:
        return "above"
    return "below" if row["lift.high"] < -ZERO_TOLERANCE else ""


def list_distances(row: ResultRow) -> list[int]:
    """Return the initial distances C that `row` has scores for."""
    matches = (re.fullmatch(r"by_distance\.(\d+)\.sr", key) for key in row)
    return sorted(int(match[1]) for match in matches if match and not isnan(row[match[0]]))


def build_score_table(rows: Sequence[ResultRow], with_setting: bool = True) -> TextTable:
    """Build the main table. `with_setting` adds the setting columns in which the rows differ."""
    conditions, settings = (
        {tuple(row[key] for key in keys) for row in rows}
        for keys in (CONDITION_COLUMNS, SETTING_COLUMNS)
    )
    keys = [*CONDITION_COLUMNS, *["episodes"] * (len(settings) > len(conditions))]
    varying = [key for key in keys if with_setting and len({row[key] for row in rows}) > 1]
    records = [
        {
            **{key: str(row[key]) for key in (*varying, "variant", "seeds")},
            "SR": format_estimate(row, "sr"),
            AUC_HEADINGS[0]: format_estimate(row, AUC_COLUMN) if AUC_COLUMN in row else "",
            "SG": format_estimate(row, "sg", ".2f"),
            "blind SR": format_blind_sr(row),
            "lift": "at most " * (not row["blind_exact"]) + format_estimate(row, "lift", "+.3f"),
            "difference": _format_difference(row) if "pairs" in row else "",
            AUC_HEADINGS[1]: _format_tested_estimate(row, DIFFERENCE_COLUMNS[AUC_COLUMN]),
            "notes": "; ".join(list_notes(row)),
        }
        for row in rows
    ]
    header = [name for name in records[0] if any(record[name] for record in records)]
    return TextTable(header, [[record[name] for name in header] for record in records])


def build_test_table(rows: Sequence[ResultRow]) -> TextTable:
    """Build the table of tests against the baseline in one setting. Its body may be empty."""
    body = [
        [
            row["variant"],
            METRIC_HEADINGS[metric],
            _format_tested_estimate(row, column),
            *(f"{row[f'{column}.{name}']:.2g}" for name in ("p", "p_holm")),
            format_number(row[f"{column}.detectable"]),
        ]
        for metric, column in DIFFERENCE_COLUMNS.items()
        for row in rows
        if _is_tested(row, column)
    ]
    return TextTable(["variant", "metric", "difference", "p", "Holm p", "detectable effect"], body)


def build_distance_table(rows: Sequence[ResultRow], metric: str) -> TextTable:
    """Build the table of `metric` ("sr" or "sg") by distance, for rows of one setting."""
    distances, format_spec = list_distances(rows[0]), ".3f" if metric == "sr" else ".2f"
    keys = [f"by_distance.{distance}.{metric}" for distance in distances] + [metric]
    header = ["variant", *(f"C={distance}" for distance in distances), "mean"]
    body = [[row["variant"], *(format_number(row[k], format_spec) for k in keys)] for row in rows]
    if metric == "sg":
        return _append_sr_columns(TextTable(header, body), rows)
    blind = [format_number(rows[0][f"by_distance.{distance}.blind_sr"]) for distance in distances]
    return TextTable(header, [*body, [BLIND_LABEL, *blind, format_blind_sr(rows[0])]])


def build_failure_table(rows: Sequence[ResultRow]) -> TextTable:
    """Build the table of failure kinds, revisit rate and excess steps, for rows of one setting."""
    formats = {f"failures.{kind}": ".3f" for kind in FAILURE_KINDS}
    formats |= {"revisit_rate": ".3f", "excess_steps": ".2f"}
    header = ["variant", *(key.rpartition(".")[2].replace("_", " ") for key in formats)]
    body = [
        [row["variant"], *(format_number(row.get(key, nan), spec) for key, spec in formats.items())]
        for row in rows
    ]
    return _append_sr_columns(TextTable(header, body), rows)


def _format_difference(row: ResultRow) -> str:
    if row["baseline"] or not row["pairs"]:
        return "baseline" if row["baseline"] else "no pair"
    pair_count = f" ({row['pairs']} paired)" if row["pairs"] < row["seeds"] else ""
    return _format_tested_estimate(row, "difference") + pair_count


def _format_tested_estimate(row: ResultRow, column: str) -> str:
    if column not in row:
        return ""
    mean = format_number(row[column], "+.3f") + "*" * row[f"{column}.significant"]
    return f"{mean} {format_interval(row, column, '+.3f')}".rstrip()


def _is_tested(row: ResultRow, column: str) -> bool:
    return not isnan(row.get(f"{column}.p", nan))


def _append_sr_columns(table: TextTable, rows: Sequence[ResultRow]) -> TextTable:
    body = [
        [*cells, format_number(row["sr"]), format_blind_sr(row)]
        for cells, row in zip(table.body, rows, strict=True)
    ]
    return TextTable([*table.header, "SR", "blind SR"], body)

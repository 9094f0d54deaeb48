"""The table for a paper: SR of each variant (rows) in each setting (columns), as LaTeX."""

import re
from collections.abc import Mapping, Sequence
from itertools import batched, groupby, product
from math import isnan

import pandas as pd

from agl_env.errors import AGLError
from agl_experiments.artifacts.result_schema import ResultRow
from agl_experiments.report import markup, tables
from agl_experiments.report.markup import escape_latex, format_latex_row

DEFAULT_LABEL = "tab:success-rate"
MAX_ROWS, MAX_COLUMNS = 18, 8  # of one float; a larger table is continued
SEEN_MARK, UNKNOWN_MARK = r"$^\dagger$", r"$^\ddagger$"

type Column = Mapping[str, ResultRow]  # the summary rows of one setting, by variant


def check_label(label: str) -> None:
    """Raise `AGLError` unless `label` can be written inside `\\label{}` as it is."""
    if not re.fullmatch(r"[A-Za-z0-9:._-]+", label):
        raise AGLError(f"label must consist of letters, digits and : . _ -, got {label!r}")


def format_comparison_table(summary: pd.DataFrame, label: str) -> str:
    """Format the table, with intervals, the blind optimum, and each column's best SR in bold.

    Args:
        summary: The result of `summarise`.
        label: The LaTeX label. Continuations get the suffixes -2, -3, and so on.
    """
    groups = tables.group_by_setting(summary)
    columns = [{row["variant"]: row for row in group} for group in groups]
    headings = _build_headings([group[0] for group in groups])
    caption = _format_caption(summary, [group[0] for group in groups])
    floats: list[str] = []
    for indices, variants in product(
        batched(range(len(columns)), MAX_COLUMNS), batched(summary["variant"].unique(), MAX_ROWS)
    ):
        header = _format_header([headings[index] for index in indices])
        body = _format_body(variants, [columns[index] for index in indices])
        part_caption = "Success rate (continued)." if floats else caption
        part_label = f"{label}-{len(floats) + 1}" if floats else label
        alignments = "l" + "c" * len(indices)
        floats.append(markup.format_latex_float(part_caption, alignments, header, body, part_label))
    return markup.join_latex_floats(floats)


def _build_headings(settings: Sequence[ResultRow]) -> list[tuple[str, str]]:
    """Return each column's upper and lower heading, from the conditions that vary."""
    phrases = [tables.describe_setting(row, omit_defaults=False) for row in settings]
    keys = [key for key in phrases[0] if len({each[key] for each in phrases}) > 1]
    conditions = [key for key in keys if key != "episodes"]
    if len({tuple(each[key] for key in conditions) for each in phrases}) == len(phrases):
        keys = conditions
    if len(keys) < 2:
        return [("", each[keys[0]] if keys else "SR") for each in phrases]
    return [(each[keys[0]], ", ".join(each[key] for key in keys[1:])) for each in phrases]


def _format_header(headings: Sequence[tuple[str, str]]) -> list[str]:
    lower = format_latex_row(["Method", *(escape_latex(text) for _, text in headings)])
    if not headings[0][0]:
        return [lower]
    cells, rules, first = [""], "", 2
    for text, group in groupby(upper for upper, _ in headings):
        span = len(list(group))
        cells.append(rf"\multicolumn{{{span}}}{{c}}{{{escape_latex(text)}}}")
        rules += rf"\cmidrule(lr){{{first}-{first + span - 1}}}"
        first += span
    return [format_latex_row(cells), rules, lower]


def _format_body(variants: Sequence[str], columns: Sequence[Column]) -> list[str]:
    blind_cells = []
    for column in columns:
        row = next(iter(column.values()))
        blind_cells.append(r"$\geq$" * (not row["blind_exact"]) + f"{row['blind_sr']:.3f}")
    lines = [format_latex_row([rf"\emph{{{tables.BLIND_LABEL}}}", *blind_cells]), r"\midrule"]
    best_scores = list(map(_find_best_score, columns))
    for variant in variants:
        rows = [column.get(variant) for column in columns]
        means = (_format_mean(row, best) for row, best in zip(rows, best_scores, strict=True))
        bounds = (escape_latex(tables.format_interval(row, "sr")) if row else "" for row in rows)
        lines.append(format_latex_row([escape_latex(variant), *means]) + "[-2pt]")
        lines.append(format_latex_row(["", *(rf"{{\scriptsize {text}}}" for text in bounds)]))
    return lines


def _find_best_score(column: Column) -> str:
    """Compared as printed, so that equal numbers are both bold. Seen scenes disqualify a score."""
    scores = [row["sr"] for row in column.values() if not row["seen_scenes"] > 0]
    return f"{max(scores):.3f}" if scores else ""


def _format_mean(row: ResultRow | None, best_score: str) -> str:
    if row is None:
        return "--"
    text = f"{row['sr']:.3f}"
    if row["seen_scenes"] > 0:
        return text + SEEN_MARK
    text = rf"\textbf{{{text}}}" if text == best_score else text
    return text + UNKNOWN_MARK * isnan(row["seen_scenes"])


def _format_caption(summary: pd.DataFrame, settings: Sequence[ResultRow]) -> str:
    fewest, most = summary["seeds"].min(), summary["seeds"].max()
    seed_count = f"{fewest} to {most}" if fewest < most else str(most)
    shared = tables.format_setting(*settings)
    sentences = [
        f"Success rate ({shared})." if shared else "Success rate.",
        f"Means of {seed_count} seeds, with 95% intervals over seeds, scenes and tasks."
        if most > 1
        else "One seed, with 95% intervals over scenes and tasks.",
        "Bold marks the highest mean of a column, whether or not the difference is significant.",
        "The blind optimum is the best policy without imagery.",
    ]
    if synthetic := ", ".join(summary["data"][summary["synthetic"]].unique()):
        sentences.append(f"Includes synthetic scenes: {synthetic}.")
    caption = escape_latex(" ".join(sentences))
    if (summary["seen_scenes"] > 0).any():
        caption += f" {SEEN_MARK}Not held out: trained on some of these scenes."
    if summary["seen_scenes"].isna().any():
        caption += f" {UNKNOWN_MARK}The training scenes are unknown."
    return caption

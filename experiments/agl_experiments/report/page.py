"""Render the HTML page. Its size is bounded, and report.csv holds whatever it omits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from agl_experiments.artifacts.result_schema import CONDITION_COLUMNS, ResultRow
from agl_experiments.report import charts, examples, plots, tables
from agl_experiments.report.loading import DIRECTORY_COLUMN

MAX_SCORE_ROWS = 200  # of the main table
MAX_VARIANTS = 30  # of one setting, in any table
MAX_SETTINGS = 24  # with tables of their own
MAX_GALLERIES = 4


@dataclass(frozen=True)
class RenderedPage:
    """The page, its charts, and its GIF, which is empty if no directory has example episodes."""

    html: str
    charts: list[plots.RenderedChart]
    animation: bytes


def render_page(
    frame: pd.DataFrame, summary: pd.DataFrame, signature: str, figure_directory: str
) -> RenderedPage:
    """Render the page.

    Args:
        frame: The result of `load`.
        summary: The result of `summarise`.
        signature: Embedded in every rendered file, to mark it as replaceable.
        figure_directory: Where the captions say that the charts are stored.
    """
    groups, ranking = tables.group_by_setting(summary), _rank_variants(summary)
    styles, rendered_charts = plots.assign_line_styles(ranking), []

    def render_chart(chart: plots.Chart) -> plots.RenderedChart:
        rendered_charts.append(plots.render_chart(chart, styles, signature))
        return rendered_charts[-1]

    rows_per_setting = min(max(MAX_SCORE_ROWS // len(groups), charts.MAX_LINES), MAX_VARIANTS)
    score_rows = [row for group in groups for row in _select_best(group, rows_per_setting)]
    charted_setting_count = min(charts.MAX_CHARTS, 1 + len(ranking) // 2)
    settings = []
    for index, group in enumerate(groups[:MAX_SETTINGS]):
        plotted = _select_best(group, charts.MAX_LINES)
        metrics = ("sr", "sg") if index < charted_setting_count else ()
        distance_charts = (charts.build_distance_chart(plotted, m, index) for m in metrics)
        settings.append(
            {
                "rows": _select_best(group, MAX_VARIANTS),
                "variant_count": len(group),
                "charts": list(map(render_chart, distance_charts)),
            }
        )
    galleries = list(islice(_read_galleries(frame, ranking), MAX_GALLERIES))
    animation = galleries[0]["episodes"][0].render_animation(signature) if galleries else b""

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["data_url"] = examples.encode_data_url
    html = environment.get_template("page.html.j2").render(
        tables=tables,
        signature=signature,
        figure_directory=figure_directory,
        shared_setting=tables.format_setting(*(group[0] for group in groups)),
        variants=ranking,
        legend=tables.format_legend(summary),
        synthetic=summary["synthetic"],
        has_seen_scenes=(summary["seen_scenes"] > 0).any(),
        score_rows=score_rows[:MAX_SCORE_ROWS],
        row_count=len(summary),
        settings=settings,
        setting_count=len(groups),
        trends=list(map(render_chart, charts.build_trend_charts(summary, ranking))),
        curves=list(map(render_chart, charts.build_learning_curves(frame, ranking))),
        galleries=galleries,
        animation=animation,
        max_chart_lines=charts.MAX_LINES,
    )
    return RenderedPage(html, rendered_charts, animation)


def _select_best(rows: Sequence[ResultRow], max_count: int) -> list[ResultRow]:
    """Return all rows in order; or, if there are too many, the baseline and the highest SRs."""
    if len(rows) <= max_count:
        return list(rows)
    return sorted(rows, key=lambda row: (not row["baseline"], -row["sr"]))[:max_count]


def _rank_variants(summary: pd.DataFrame) -> list[str]:
    """Return the baseline, then the other variants by descending mean lift."""
    means = summary.groupby("variant", sort=False)[["baseline", "lift"]].mean()
    return list(means.sort_values(["baseline", "lift"], ascending=False, kind="stable").index)


def _read_galleries(frame: pd.DataFrame, ranking: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yield the example episodes of each variant's lowest seed, in the order of `ranking`."""
    runs = frame.sort_values("seed", kind="stable").drop_duplicates(["variant", *CONDITION_COLUMNS])
    runs = runs.drop_duplicates(DIRECTORY_COLUMN)
    ranks = {variant: index for index, variant in enumerate(ranking)}
    pairs = zip(runs["variant"], runs[DIRECTORY_COLUMN], strict=True)
    for variant, directory in sorted(pairs, key=lambda pair: ranks[pair[0]]):
        for row, episodes in examples.read_recorded_episodes(Path(directory)):
            yield {"variant": variant, "row": row, "episodes": episodes}

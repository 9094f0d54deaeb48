"""Render line charts as SVG and PDF, with one colour per variant."""

import io
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any, NamedTuple
from zlib import crc32

import pandas as pd
from markupsafe import Markup
from matplotlib import style
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from agl_env.plugins import BUILT_IN
from agl_experiments.report.markup import collapse_whitespace

COLOURS = (
    *("#868e96", "#c99700", "#7a9a01", "#8c564b", "#1ba3c6", "#7c5cd6"),
    *("#c2418c", "#0f9d76", "#2563eb", "#d62839", "#e8590c", "#14213d"),
)
MARKERS = "os^Dv"  # advances when the colours run out
FIGURE_WIDTH, AXES_HEIGHT, LEGEND_LINE_HEIGHT = 5.8, 2.7, 0.19  # inches
LEGEND_WIDTH = 78  # characters
RC_PARAMS = {
    "svg.fonttype": "none",
    "svg.hashsalt": "agl",
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
    "text.parse_math": False,  # users' names stay text
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#adb5bd",
    "xtick.color": "#59636e",
    "ytick.color": "#59636e",
    "axes.labelcolor": "#1f2328",
    "grid.color": "#e9ecef",
}


class LineStyle(NamedTuple):
    """The appearance of one variant on every chart."""

    colour: str
    marker: str


@dataclass(frozen=True)
class Chart:
    """The data of one line chart.

    Attributes:
        name: The stem of its file names.
        title: Its caption on the page.
        x_label: The label of the horizontal axis.
        metric: "SR" or "SG".
        points: The columns variant, x, y, low, high and blind; the last three may hold NaN.
        blind_label: The legend entry of the dashed reference line.
    """

    name: str
    title: str
    x_label: str
    metric: str
    points: pd.DataFrame
    blind_label: str


@dataclass(frozen=True)
class RenderedChart:
    """A chart and its file contents, by suffix."""

    chart: Chart
    files: dict[str, bytes]

    def get_inline_svg(self) -> Markup:
        """Return the SVG without its XML prologue, for embedding in HTML."""
        svg = self.files["svg"].decode()
        return Markup(svg[svg.index("<svg") :])


def assign_line_styles(variants: Sequence[str]) -> dict[str, LineStyle]:
    """Give each variant a style, with distinct colours for as long as there are unused ones.

    The preferred colour depends only on the name, so that it also agrees between reports. Each
    built-in agent has its own; another name takes the next free colour after a collision.
    """
    agent_indices = {name: index for index, name in enumerate(BUILT_IN["agent"])}
    styles: dict[str, LineStyle] = {}
    free_indices: set[int] = set()
    for variant in sorted(variants, key=lambda name: name not in agent_indices):
        free_indices = free_indices or set(range(len(COLOURS)))
        preferred = agent_indices.get(variant, crc32(variant.encode(errors="replace")))
        index = min(free_indices, key=lambda index: (index - preferred) % len(COLOURS))
        free_indices.remove(index)
        marker = MARKERS[len(styles) // len(COLOURS) % len(MARKERS)]
        styles[variant] = LineStyle(COLOURS[index], marker)
    return styles


def render_chart(chart: Chart, styles: Mapping[str, LineStyle], creator: str) -> RenderedChart:
    """Render `chart` reproducibly, whatever the user's matplotlib settings are.

    Args:
        chart: The data.
        styles: The result of `assign_line_styles`.
        creator: Stored in the metadata of each file.
    """
    metadata: dict[str, dict[str, Any]] = {
        "svg": {"Creator": creator, "Date": None, "Format": None, "Type": None},
        "pdf": {"Creator": creator, "CreationDate": None},
    }
    files = {}
    with style.context(["default", RC_PARAMS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a viewer draws the SVG's text
        figure = _draw_figure(chart, styles)
        for suffix, fields in metadata.items():
            file = io.BytesIO()
            figure.savefig(file, format=suffix, metadata=fields)
            files[suffix] = file.getvalue()
    return RenderedChart(chart, files)


def _draw_figure(chart: Chart, styles: Mapping[str, LineStyle]) -> Figure:
    variants = list(chart.points["variant"].unique())
    blind = chart.points.groupby("x")["blind"].max().dropna()
    names = [*variants, *[chart.blind_label] * (not blind.empty)]
    labels = [textwrap.fill(collapse_whitespace(name), LEGEND_WIDTH, max_lines=3) for name in names]
    column_count = min(4, max(1, LEGEND_WIDTH // (max(map(len, labels)) + 6)))
    line_count = ceil(sum(label.count("\n") + 1 for label in labels) / column_count)
    # A fixed layout, since constrained layout would draw each figure twice.
    bottom = 0.6 + LEGEND_LINE_HEIGHT * line_count
    height = bottom + AXES_HEIGHT + 0.1
    figure = Figure(figsize=(FIGURE_WIDTH, height))
    axes = figure.add_axes((0.1, bottom / height, 0.88, AXES_HEIGHT / height))
    axes.set(xlabel=chart.x_label, ylabel=chart.metric, axisbelow=True)
    handles = []
    for variant in variants:
        line = chart.points[chart.points["variant"] == variant].sort_values("x")
        x, y, low, high = line[["x", "y", "low", "high"]].to_numpy(float).T
        colour, marker = styles[variant]
        handles += axes.plot(x, y, color=colour, marker=marker, markersize=3.5, clip_on=False)
        if len(x) > 1:
            axes.fill_between(x, low, high, color=colour, alpha=0.13, linewidth=0)
        else:
            axes.vlines(x, low, high, color=colour, alpha=0.3, linewidth=4)
    if not blind.empty:
        pattern = "_" if len(blind) == 1 else "--"
        handles += axes.plot(blind.index, blind, pattern, color="#1f2328", lw=1.3, markersize=20)
    axes.set_ylim(0, 1.02 if chart.metric == "SR" else None)
    axes.grid(axis="y")
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.legend(
        handles, labels, loc="lower center", ncols=column_count, frameon=False, fontsize=9
    )
    return figure

"""The image of a search: the route and the footprint on the orthophoto, the cue and the belief."""

import textwrap
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Polygon
from matplotlib.patheffects import withStroke
from PIL import Image

from agl_env import store
from agl_experiments.locate.estimation import Estimate
from agl_experiments.locate.orthophoto import Orthophoto
from agl_experiments.locate.result import compute_cell_centres

BACKGROUND, TEXT, MUTED = "#14181f", "#f2f4f8", "#9aa4b2"
ROUTE, FOUND, GUESS = "#4cc9f0", "#ffd23f", "#ff7b72"
UNVISITED_OPACITY = 0.5
MAX_LABELLED_SIZE = 7  # of a grid whose cells have room for a number
MAX_LINED_SIZE = 25
DPI = 110
# In inches: the map's longer side, a side panel's side, the margins, and the header's height.
MAP_SIDE, PANEL_SIDE, MARGIN, HEADER = 8.0, 3.6, 0.3, 1.25


def draw_search(
    path: Path, orthophoto: Orthophoto, cue: np.ndarray | str, estimate: Estimate, result: dict
) -> None:
    """Write a PNG of a finished search. `result` is the content of result.json."""
    extent = orthophoto.image_size / orthophoto.cell_size
    map_width = max(MAP_SIDE * extent[0] / extent.max(), PANEL_SIDE)
    map_height = MAP_SIDE * extent[1] / extent.max()
    is_wide = map_height < 0.8 * MAP_SIDE  # then the panels go below the map
    width, height = map_width + PANEL_SIDE + 3 * MARGIN, HEADER + MAP_SIDE + MARGIN
    corners = [(width - MARGIN - PANEL_SIDE, y) for y in (HEADER, HEADER + MAP_SIDE - PANEL_SIDE)]
    if is_wide:
        shapes = [orthophoto.shape, (1, 1) if isinstance(cue, str) else cue.shape[:2]]
        panel_height = PANEL_SIDE * min(max(rows / columns for rows, columns in shapes), 1)
        top = HEADER + map_height + 2 * MARGIN
        width, height = MAP_SIDE + 2 * MARGIN, top + panel_height + MARGIN
        corners = [(MARGIN, top), (width - MARGIN - PANEL_SIDE, top)]
    figure = Figure((width, height), DPI, facecolor=BACKGROUND)

    def add_panel(title: str, left: float, top: float, size: tuple[float, float]) -> Axes:
        box = left / width, 1 - (top + size[1]) / height, size[0] / width, size[1] / height
        axes = figure.add_axes(box, anchor="NW")
        axes.set_axis_off()
        axes.set_title(title, loc="left", color=MUTED, fontsize=11)
        return axes

    colour = FOUND if estimate.found else GUESS
    headline, summary = _format_header(result)
    figure.text(MARGIN / width, 1 - 0.45 / height, headline, color=colour, size=19, weight="bold")
    figure.text(MARGIN / width, 1 - 0.76 / height, summary, color=TEXT, size=11)
    map_title = "Every cell searched" if result["exhaustive"] else "Route (unvisited cells dimmed)"
    axes = add_panel(map_title, MARGIN, HEADER, (map_width, map_height))
    _draw_map(axes, orthophoto, None if result["exhaustive"] else result["route"])
    _draw_answer(axes, estimate, colour)
    axes.set(xlim=(0, extent[0]), ylim=(extent[1], 0))
    _draw_cue(add_panel("Cue", *corners[0], (PANEL_SIDE, PANEL_SIDE)), cue)
    title = "Belief, %" if estimate.found else "Belief if the cue is in the image, %"
    _draw_belief(add_panel(title, *corners[1], (PANEL_SIDE, PANEL_SIDE)), estimate.posterior)
    with store.write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, pil_kwargs={"compress_level": 3})


def _format_header(result: dict[str, Any]) -> tuple[str, str]:
    count = len(result["route"])
    effort = f"{count} cells" if result["exhaustive"] else f"{count - 1} move{'s' * (count != 2)}"
    if not result["found"]:
        return f"Not found in {effort}", f"best guess: confidence {result['confidence']:.2f}"
    parts = [f"confidence {result['confidence']:.2f}", f"x {result['x']:.0f}, y {result['y']:.0f}"]
    if result["lat"] is not None:
        parts.append(f"{result['lat']:.5f}, {result['lon']:.5f}")
    if result["heading"] is not None:
        parts.append(f"heading {result['heading']:.0f}°")
    if result["width_metres"] is not None:
        parts.append(f"{result['width_metres']:.0f} m wide")
    return f"Found in {effort}", "  ·  ".join(parts)


def _draw_map(axes: Axes, orthophoto: Orthophoto, route: list[int] | None) -> None:
    rows, columns = orthophoto.shape
    overview = orthophoto.read_overview()
    if route:
        gain = np.full(orthophoto.shape, 1 - UNVISITED_OPACITY, np.float32)
        gain.flat[route] = 1
        cells = overview.reshape(rows, len(overview) // rows, columns, -1, 3)
        overview = (cells * gain[:, None, :, None, None]).astype(np.uint8).reshape(overview.shape)
    axes.imshow(overview, extent=(0, columns, rows, 0))
    if max(rows, columns) <= MAX_LINED_SIZE:
        axes.hlines(range(1, rows), 0, columns, TEXT, linewidth=0.6, alpha=0.35)
        axes.vlines(range(1, columns), 0, rows, TEXT, linewidth=0.6, alpha=0.35)
    if not route:
        return
    x, y = compute_cell_centres(route, orthophoto.shape).T
    outline = [withStroke(linewidth=6, foreground=BACKGROUND)]
    axes.plot(x, y, color=ROUTE, linewidth=3, solid_joinstyle="round", path_effects=outline)
    axes.plot(x[0], y[0], "o", markersize=20, color=TEXT, markeredgecolor=BACKGROUND, zorder=4)
    labels = {route[0]: "S"}
    if max(rows, columns) <= 2 * MAX_LABELLED_SIZE:
        axes.plot(x, y, "o", markersize=17, color=ROUTE, markeredgecolor=BACKGROUND, zorder=3)
        labels = {cell: str(step) for step, cell in enumerate(route)} | labels
    style: dict[str, Any] = {
        "ha": "center",
        "va": "center_baseline",
        "size": 9,
        "weight": "bold",
        "zorder": 5,
    }
    for cell, label in labels.items():
        axes.text(cell % columns + 0.5, cell // columns + 0.5, label, color=BACKGROUND, **style)


def _draw_answer(axes: Axes, estimate: Estimate, colour: str) -> None:
    """Outline the cue's footprint with its top edge in bold, or else its cell."""
    square = estimate.centre + np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) / 2
    corners = estimate.pose.corners if estimate.pose else square
    style: dict[str, Any] = {"path_effects": [withStroke(linewidth=4, foreground=BACKGROUND)]}
    line: dict[str, Any] = {
        "linewidth": 2,
        "linestyle": "-" if estimate.found else "--",
        "color": colour,
    }
    axes.add_patch(Polygon(corners, fill=False, **line, **style))
    if estimate.found:
        if estimate.pose:
            axes.plot(*corners[:2].T, color=colour, linewidth=5, solid_capstyle="round")
        axes.plot(*estimate.centre, "+", color=colour, markersize=14, mew=2, zorder=6, **style)


def _draw_cue(axes: Axes, cue: np.ndarray | str) -> None:
    if isinstance(cue, str):
        text = textwrap.fill(cue, 34, max_lines=12)
        axes.text(0, 0.97, text, color=TEXT, size=12, va="top", parse_math=False)
        return
    image = Image.fromarray(cue)
    image.thumbnail((round(PANEL_SIDE * DPI),) * 2)
    axes.imshow(image, interpolation="bicubic")


def _draw_belief(axes: Axes, posterior: np.ndarray) -> None:
    # The square root keeps small probabilities visible beside the mode.
    levels = np.sqrt(posterior / max(posterior.max(), 0.25))
    axes.imshow(0.1 + 0.9 * levels, cmap="magma", vmin=0, vmax=1, interpolation="nearest")
    if max(posterior.shape) > MAX_LABELLED_SIZE:
        return
    axes.hlines(np.arange(1, len(posterior)) - 0.5, *axes.get_xlim(), BACKGROUND, linewidth=1.5)
    axes.vlines(np.arange(1, posterior.shape[1]) - 0.5, *axes.get_ylim(), BACKGROUND, linewidth=1.5)
    for row, column in np.argwhere(posterior >= 0.005):
        colour = BACKGROUND if levels[row, column] > 0.65 else TEXT
        label = f"{100 * posterior[row, column]:.0f}"
        axes.text(column, row, label, color=colour, ha="center", va="center_baseline", size=11)

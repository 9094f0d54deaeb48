"""RGB frames and text diagrams of a route."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from PIL import Image, ImageDraw

from agl_env.data.layers import get_layer
from agl_env.data.perturbation import compute_lattice_window
from agl_env.data.scene import Scene, view_as_patches
from agl_env.utils.lru_cache import get_cached_array

FRAME_SIDE = 400  # pixels; rounded to a multiple of the grid size
ROUTE_COLOUR, START_COLOUR, GOAL_COLOUR = (255, 221, 0), (0, 170, 255), (255, 60, 60)


def render_window(scene: Scene, corner: int, size: int) -> np.ndarray:
    """Render the searched window of a scene.

    Args:
        scene: The scene. Imported features render as uniform grey.
        corner: The lattice cell at the window's top left.
        size: The grid size K.

    Returns:
        uint8 [K * side, K * side, 3]. The array is cached, so callers must not modify it.
    """
    side = size * max(FRAME_SIDE // size, 12)
    if not scene.has_pixels:
        return np.full((side, side, 3), 128, np.uint8)
    top, left = divmod(int(corner), scene.shape[1])

    def build_mosaic() -> np.ndarray:
        image = scene.search.read()
        if scene.perturbation:  # it shrinks the lattice
            image = image[compute_lattice_window(image.shape, scene.shape, scene.perturbation)]
        cells = view_as_patches(image, scene.shape)
        cells = cells[top : top + size, left : left + size]
        mosaic = cells.swapaxes(1, 2).reshape(size * cells.shape[2], -1, 3)
        return np.asarray(Image.fromarray(mosaic).resize((side, side)))

    key = ("render_window", scene.search.digest(), scene.shape, scene.perturbation, corner, size)
    return get_cached_array(key, build_mosaic, streaming=True)


def render_cue(scene: Scene, kind: str, index: int) -> Image.Image | str | None:
    """Return the scene's cue number `index` as the encoder gets it; None for imported features."""
    item = get_layer(scene, scene.cue_kind or kind).read_item(index)
    return Image.fromarray(item) if isinstance(item, np.ndarray) else item


def draw_route(
    background: np.ndarray, size: int, route: Sequence[int], goal: int | None, dim: bool = True
) -> np.ndarray:
    """Draw a route, with a blue start marker and a red frame around the goal.

    Args:
        background: The result of `render_window`.
        size: The grid size K.
        route: The visited cells, in order.
        goal: The goal cell; None hides it.
        dim: Whether to darken unvisited cells.

    Returns:
        A new uint8 image of the shape of `background`.
    """
    side = len(background) // size
    shaded = background - background // 3 if dim else background.copy()

    def get_box(cell: int, inset: float = 0) -> tuple[int, int, int, int]:
        top, left, margin = cell // size * side, cell % size * side, round(inset * side)
        return left + margin, top + margin, left + side - margin, top + side - margin

    def get_centre(cell: int) -> tuple[int, int]:
        return cell % size * side + side // 2, cell // size * side + side // 2

    for cell in route if goal is None else {*route, goal}:
        left, top, right, bottom = get_box(cell)
        shaded[top:bottom, left:right] = background[top:bottom, left:right]
    image = Image.fromarray(shaded)
    draw, line_width = ImageDraw.Draw(image), max(2, side // 20)
    if goal is not None:
        draw.rectangle(get_box(goal), outline=GOAL_COLOUR, width=line_width)
    for cell, next_cell in pairwise(route):
        draw.line([get_centre(cell), get_centre(next_cell)], fill=ROUTE_COLOUR, width=line_width)
    draw.ellipse(get_box(route[0], 0.38), fill=START_COLOUR)
    draw.ellipse(get_box(route[-1], 0.41), fill=ROUTE_COLOUR, outline="black")
    return np.array(image)


def format_diagram(size: int, route: Sequence[int], goal: int | None) -> str:
    """Return the grid as text: A is the agent, G the goal, S the start and o a visited cell."""
    symbols = dict.fromkeys(route, "o") | {route[0]: "S", goal: "G"} | {route[-1]: "A"}
    rows = (range(row * size, (row + 1) * size) for row in range(size))
    return "".join(" ".join(symbols.get(cell, ".") for cell in row) + "\n" for row in rows)

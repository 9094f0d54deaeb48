"""The contact sheet of `agl data check`: a sample of scenes, cut into their patches."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from agl_env.data.scene import ImageSource, Scene, extract_patches

MAX_PANEL_COUNT, MAX_COLUMN_COUNT = 24, 6
PANEL_SIZE, CAPTION_HEIGHT, MARGIN = 256, 18, 4  # px


def draw_contact_sheet(split_scenes: Sequence[tuple[str, Scene]]) -> Image.Image:
    """Draw evenly spaced scenes, each with its `before` image and its first ground photo.

    Args:
        split_scenes: At least one (split, scene) pair. Every scene must have pixels.
    """
    count = min(len(split_scenes), MAX_PANEL_COUNT // len(_list_images(split_scenes[0][1])))
    panels = []
    for index in np.linspace(0, len(split_scenes) - 1, count).round().astype(int):
        split, scene = split_scenes[index]
        for prefix, source in _list_images(scene).items():
            image = source.read()
            if source in (scene.search, scene.before):
                image = _tile_with_gaps(extract_patches(image, scene.shape), scene.shape)
            panels.append(_draw_panel(image, f"{prefix}{split} {scene.id.rpartition('/')[2]}"))

    column_count = min(MAX_COLUMN_COUNT, len(panels))
    row_count = math.ceil(len(panels) / column_count)
    width, height = (side + 2 * MARGIN for side in panels[0].size)
    sheet = Image.new("RGB", (column_count * width, row_count * height), "white")
    for index, panel in enumerate(panels):
        row, column = divmod(index, column_count)
        sheet.paste(panel, (column * width + MARGIN, row * height + MARGIN))
    return sheet


def _list_images(scene: Scene) -> dict[str, ImageSource]:
    """Return the images to draw, by caption prefix."""
    images = {"": scene.search} | ({"before: ": scene.before} if scene.before else {})
    for cue in scene.cues.get("ground", ())[:1]:
        if not isinstance(cue.content, str):
            images[f"photo of cell {cue.cell}: "] = cue.content
    return images


def _draw_panel(image: np.ndarray, caption: str) -> Image.Image:
    panel = Image.new("RGB", (PANEL_SIZE, PANEL_SIZE + CAPTION_HEIGHT), "white")
    thumbnail = ImageOps.contain(Image.fromarray(image), (PANEL_SIZE, PANEL_SIZE))
    panel.paste(thumbnail, (0, CAPTION_HEIGHT))
    ImageDraw.Draw(panel).text((0, 3), caption.replace("\n", " "), fill="black")
    return panel


def _tile_with_gaps(patches: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Join patches [H * W, h, w, 3] into one image, separated by white lines."""
    gap = max(1, max(patches.shape[1:3]) * max(shape) // PANEL_SIZE)
    padded = np.pad(patches, ((0, 0), (0, gap), (0, gap), (0, 0)), constant_values=255)
    return np.vstack([np.hstack(list(row)) for row in np.split(padded, shape[0])])

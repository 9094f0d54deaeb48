"""Contact sheets: rows of captioned images."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from agl_encoders.retrieval import ranking
from agl_env import store
from agl_env.data.scene import ImageSource

MATCHES_FILE = "matches.png"
TILE_SIZE, MARGIN, CAPTION_HEIGHT = 160, 6, 18  # px
CAPTION_LENGTH = 27  # characters per line
EXAMPLE_COUNT, RESULTS_PER_EXAMPLE, TILES_PER_ROW = 6, 5, 6
MATCH_COLOR, MISMATCH_COLOR = "#1a9850", "#d73027"


class SheetTile(NamedTuple):
    """One cell of a contact sheet. Without an image, the caption fills it."""

    image: np.ndarray | None
    caption: str
    border_color: str | None = None


type Sheet = Sequence[Sequence[SheetTile]]


def build_example_row(
    query: SheetTile, gallery: Sequence[ImageSource], scores: np.ndarray, matches: np.ndarray
) -> list[SheetTile]:
    """Return `query`, its best-ranked true match, and the top results under `scores` [G]."""
    rank = ranking.compute_ranks(scores, matches)[0] + 1
    best_match = matches[scores[matches].argmax()]
    row = [query, SheetTile(gallery[best_match].read(), f"truth: rank {rank}")]
    for index in ranking.select_top_k(scores, RESULTS_PER_EXAMPLE):
        color = MATCH_COLOR if index in matches else MISMATCH_COLOR
        row.append(SheetTile(gallery[index].read(), f"{scores[index]:.2f}", color))
    return row


def wrap_tiles(tiles: Sequence[SheetTile]) -> Sheet:
    """Arrange `tiles` in rows of `TILES_PER_ROW`."""
    return [tiles[start : start + TILES_PER_ROW] for start in range(0, len(tiles), TILES_PER_ROW)]


def write_contact_sheet(path: Path, rows: Sheet) -> None:
    """Draw `rows`, and write the image to `path` atomically."""
    column_width, row_height = TILE_SIZE + MARGIN, TILE_SIZE + CAPTION_HEIGHT + MARGIN
    size = max(map(len, rows)) * column_width + MARGIN, len(rows) * row_height + MARGIN
    sheet, font = Image.new("RGB", size, "white"), ImageFont.load_default(11)
    draw = ImageDraw.Draw(sheet)
    for row_index, row in enumerate(rows):
        for column_index, (image, caption, border_color) in enumerate(row):
            x, y = MARGIN + column_index * column_width, MARGIN + row_index * row_height
            if image is None:
                text = textwrap.fill(caption, CAPTION_LENGTH, max_lines=11)
                draw.text((x, y), text, "black", font)
                continue
            sheet.paste(Image.fromarray(image).resize((TILE_SIZE, TILE_SIZE)), (x, y))
            if border_color:
                box = x, y, x + TILE_SIZE - 1, y + TILE_SIZE - 1
                draw.rectangle(box, outline=border_color, width=4)
            text = " ".join(caption.split())[-CAPTION_LENGTH:]
            draw.text((x, y + TILE_SIZE + 2), text, "black", font)
    with store.write_atomically(path) as temporary_path:
        sheet.save(temporary_path)

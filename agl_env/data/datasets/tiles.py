"""Cutting a user's image into scenes."""

from pathlib import Path

import numpy as np

from agl_env.data.io.header import read_header
from agl_env.data.raster import MAX_SCENE_SIDE, Raster
from agl_env.errors import AGLError

DEFAULT_SCENE_SIZE = 500  # px, as in MASA: cells of 100 px on a 5 x 5 grid
MAX_TILE_COUNT = 100_000


def tile_image(
    path: Path, scene_size: int | None, bands: tuple[int, ...] | None = None
) -> list[Raster]:
    """Return the square tiles of an image in row-major order, without partial tiles.

    Args:
        path: The image file.
        scene_size: Tile side in px. If None, an image of up to `MAX_SCENE_SIDE` px is one scene,
            and a larger one has tiles of `DEFAULT_SCENE_SIZE` px.
        bands: The bands to read, as for `Raster`.

    Raises:
        AGLError: If there would be more than `MAX_TILE_COUNT` tiles.
    """
    header = read_header(path)
    if scene_size is None and max(header.height, header.width) <= MAX_SCENE_SIDE:
        return [Raster(path, bands=bands)]
    side = scene_size or DEFAULT_SCENE_SIZE
    height, width = min(side, header.height), min(side, header.width)
    row_count, column_count = header.height // height, header.width // width
    if row_count * column_count > MAX_TILE_COUNT:
        raise AGLError(
            f"{path} would give {row_count * column_count:,} scenes at scene_size={side}, over the "
            f"limit of {MAX_TILE_COUNT:,} per image; use a larger scene_size"
        )
    if (height, width) == (header.height, header.width):
        return [Raster(path, bands=bands)]
    return [
        Raster(path, (row * height, column * width, height, width), bands=bands)
        for row, column in np.ndindex(row_count, column_count)
    ]

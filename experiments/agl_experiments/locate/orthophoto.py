"""The user's image as a grid of cells that are square on the ground, read a row at a time."""

import math
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image

from agl_env.data import georeferencing
from agl_env.data.io.header import read_header
from agl_env.data.raster import Raster
from agl_env.errors import AGLError
from agl_experiments.locate.cues import MIN_IMAGE_SIDE

OVERVIEW_SIDE = 1280
MAX_PATCH_SIDE = 256  # unless the overview needs more
MAX_READ_PIXELS = 40_000_000  # of the file at once, which bounds GDAL's block cache
CACHED_ROW_COUNT = 8
MIN_ROW_SHARE = 0.02  # of a cell; a thinner remainder of the image gets no cells
EQUATORIAL_RADIUS, ECCENTRICITY_SQUARED = 6_378_137.0, 6.69437999e-3  # WGS 84, in metres


def compute_ground_offsets(lon_lat: np.ndarray) -> np.ndarray:
    """Return the metres east + i north [N] of nearby points [2, N] from the first."""
    latitude = math.radians(lon_lat[1, 0])
    squared = 1 - ECCENTRICITY_SQUARED * math.sin(latitude) ** 2
    east, north = np.radians((lon_lat - lon_lat[:, :1] + 180) % 360 - 180)
    offsets = east * math.cos(latitude) + 1j * north * (1 - ECCENTRICITY_SQUARED) / squared
    return offsets * EQUATORIAL_RADIUS / math.sqrt(squared)


def measure_pixel_size(path: Path) -> np.ndarray | None:
    """Return the width and height in metres of a file's central pixel, if it is georeferenced."""
    header = read_header(path)
    points = np.array([[header.width], [header.height]]) / 2 + [[0, 1, 0], [0, 0, 1]]
    lon_lat = georeferencing.project_to_lon_lat(path, points)
    return None if lon_lat is None else np.abs(compute_ground_offsets(lon_lat)[1:])


class Orthophoto:
    """A grid with `size` cells along the image's longer side. Cells past its edge are part black.

    Args:
        path: The image file.
        size: The grid size K.
        pixel_size: A pixel's width and height in metres, if known.
        bands: As in `Raster`.

    Attributes:
        image_size: [2], the image's width and height in pixels.
        cell_size: [2], a cell's width and height in the image's pixels.
        cell_metres: A cell's side on the ground, if known.
        shape: Rows and columns.

    Raises:
        AGLError: The file is unreadable, or its cells would be too small.
    """

    def __init__(
        self,
        path: Path,
        size: int,
        pixel_size: np.ndarray | None = None,
        bands: tuple[int, ...] | None = None,
    ) -> None:
        header = read_header(path)
        self.path, self.bands = path, bands
        self.image_size = np.array([header.width, header.height])
        ground = np.ones(2) if pixel_size is None else pixel_size
        if abs(ground[0] / ground[1] - 1) < 0.01:  # a map projection's scale, not oblong pixels
            ground = np.full(2, ground.mean())
        cell_side = float((self.image_size * ground).max() / size)
        self.cell_size = (cell_side / ground).round(6)
        self.cell_metres = None if pixel_size is None else cell_side
        if self.cell_size.min() < MIN_IMAGE_SIDE:
            raise AGLError(
                f"{path} is {header.width}x{header.height} px, so --grid {size} gives cells under "
                f"{MIN_IMAGE_SIDE} px; use a smaller grid or a larger image"
            )
        columns, rows = np.ceil(self.image_size / self.cell_size - MIN_ROW_SHARE).clip(min=1)
        self.shape = int(rows), int(columns)
        self._overview_side = math.ceil(OVERVIEW_SIDE / size)  # of a cell
        self._patch_side = min(
            round(self.cell_size.max()), max(MAX_PATCH_SIDE, self._overview_side)
        )
        self._overview_rows: dict[int, np.ndarray] = {}
        self._get_row = lru_cache(CACHED_ROW_COUNT)(self._read_row)

    def read_patch(self, cell: int) -> np.ndarray:
        """Return the cell row * columns + column as a square of uint8 [side, side, 3]."""
        row, column = divmod(cell, self.shape[1])
        side = self._patch_side
        return np.ascontiguousarray(self._get_row(row)[:, column * side : (column + 1) * side])

    def read_overview(self) -> np.ndarray:
        """Return all cells as one small image. Rows that were searched are not decoded again."""
        for row in set(range(self.shape[0])) - self._overview_rows.keys():
            self._read_row(row)
        return np.concatenate([self._overview_rows[row] for row in range(self.shape[0])])

    def find_cell(self, latitude: float, longitude: float) -> int:
        """Return the cell that holds a position in WGS 84 degrees.

        Raises:
            AGLError: The image is not georeferenced, or does not contain the position.
        """
        corners = self.convert_to_lon_lat(np.array([[0, 0], self.image_size / self.cell_size]))
        if corners is None:
            raise AGLError(f"{self.path} is not georeferenced; give --start-cell, not --start")
        position = np.array([[longitude], [latitude]])
        ((_, pixels),) = georeferencing.project_to_pixels([self.path], position)
        point = pixels[::-1, 0]
        if not ((point >= 0) & (point <= self.image_size)).all():
            (west, east), (north, south) = corners
            raise AGLError(
                f"--start {latitude} {longitude} is outside the image {self.path}, which spans "
                f"latitudes {south:.5f} to {north:.5f} and longitudes {west:.5f} to {east:.5f}"
            )
        column, row = (point // self.cell_size).astype(int)
        return int(np.ravel_multi_index((row, column), self.shape, mode="clip"))

    def convert_to_lon_lat(self, points: np.ndarray) -> np.ndarray | None:
        """Map points [N, 2], as (x, y) in cells, to [2, N]; None without georeferencing."""
        return georeferencing.project_to_lon_lat(self.path, (points * self.cell_size).T)

    def _read_row(self, row: int) -> np.ndarray:
        """Decode a whole row of cells, since a striped file cannot decode less than its width."""
        side, width = self._patch_side, self.shape[1] * self._patch_side
        canvas = Image.new("RGB", (width, side))
        part_count = min(math.ceil(self.image_size[0] * self.cell_size[1] / MAX_READ_PIXELS), side)
        for lines in np.array_split(np.arange(side), part_count):
            if part := self._read_lines(row * side + int(lines[0]), len(lines)):
                canvas.paste(part, (0, int(lines[0])))
        size = self.shape[1] * self._overview_side, self._overview_side
        self._overview_rows[row] = np.asarray(canvas.resize(size))
        return np.asarray(canvas)

    def _read_lines(self, first: int, count: int) -> Image.Image | None:
        """Return full-width lines of the image, resampled to `_patch_side` pixels per cell."""
        (width, height), zoom = self.image_size.tolist(), self._patch_side / self.cell_size
        count = min(count, round(height * zoom[1]) - first)
        if count <= 0:
            return None
        top, bottom = first / zoom[1], min((first + count) / zoom[1], height)
        window = math.floor(top), 0, math.ceil(bottom) - math.floor(top), width
        # Twice the final resolution, so that the resampling below sets the sharpness.
        max_side = math.ceil(2 * zoom.max() * max(window[2:]))
        image = Image.fromarray(Raster(self.path, window, max_side, self.bands).read())
        top, bottom = ((y - window[0]) / window[2] * image.height for y in (top, bottom))
        size = max(round(width * zoom[0]), 1), count
        return image.resize(size, box=(0, top, image.width, min(bottom, image.height)))

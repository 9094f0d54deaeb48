"""The eight axis-aligned mappings between a file's stored pixels and the upright image."""

from typing import NamedTuple, Self

import numpy as np

type Window = tuple[int, int, int, int]  # top, left, height, width


class Orientation(NamedTuple):
    """The operations, in field order, that make a stored image upright."""

    transpose: bool = False
    flip_rows: bool = False
    flip_columns: bool = False

    @classmethod
    def from_affine(cls, affine: np.ndarray) -> Self:
        """Return the orientation nearest to north-up for a [3, 3] pixel-to-CRS matrix."""
        axes = affine[:2, :2] / np.linalg.norm(affine[:2, :2], axis=0)
        transpose = bool(np.abs(axes[:, ::-1]).trace() > np.abs(axes).trace() + 1e-9)
        east_per_column, north_per_row = (axes[:, ::-1] if transpose else axes).diagonal()
        return cls(transpose, bool(north_per_row > 0), bool(east_per_column < 0))

    def orient_shape(self, shape: tuple[int, int]) -> tuple[int, int]:
        """Convert a (height, width) between stored and upright, in either direction."""
        return shape[::-1] if self.transpose else shape

    def orient_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Return an upright view of stored pixels [height, width, ...]."""
        pixels = pixels.swapaxes(0, 1) if self.transpose else pixels
        return pixels[:: -1 if self.flip_rows else 1, :: -1 if self.flip_columns else 1]

    def map_window(self, window: Window, upright_shape: tuple[int, int]) -> Window:
        """Return the stored window that holds the upright `window`."""
        top, left, height, width = window
        top = upright_shape[0] - top - height if self.flip_rows else top
        left = upright_shape[1] - left - width if self.flip_columns else left
        return (left, top, width, height) if self.transpose else (top, left, height, width)

    def build_matrix(self, upright_shape: tuple[int, int]) -> np.ndarray:
        """Return the [3, 3] matrix from upright (x, y, 1) to stored (x, y, 1)."""
        x_row = (-1, 0, upright_shape[1]) if self.flip_columns else (1, 0, 0)
        y_row = (0, -1, upright_shape[0]) if self.flip_rows else (0, 1, 0)
        return np.array([*((y_row, x_row) if self.transpose else (x_row, y_row)), (0, 0, 1)])


EXIF_ORIENTATIONS: dict[object, Orientation] = {
    2: Orientation(flip_columns=True),
    3: Orientation(flip_rows=True, flip_columns=True),
    4: Orientation(flip_rows=True),
    5: Orientation(transpose=True),
    6: Orientation(transpose=True, flip_columns=True),
    7: Orientation(transpose=True, flip_rows=True, flip_columns=True),
    8: Orientation(transpose=True, flip_rows=True),
}

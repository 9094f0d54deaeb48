"""The render target: unlit colour, height and land cover per pixel."""

from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike


class LandCover(IntEnum):
    """Land cover classes. The renderer compares their values, so the order matters."""

    PASTURE = 0
    CROPS = 1
    WHEAT = 2
    PLOUGHED = 3
    FOREST = 4
    GARDENS = 5
    YARD = 6
    TREE = 7  # outside a forest
    HOUSE = 8
    WAREHOUSE = 9
    LAKE = 10
    RIVER = 11
    ROAD = 12
    HIGHWAY = 13


class Canvas:
    """A square render target.

    Attributes:
        colour: float32 [3, side, side].
        cover: uint8 [side, side], of `LandCover` values.
        height: float32 [side, side], in px above the ground.
    """

    def __init__(self, colour: np.ndarray, cover: np.ndarray) -> None:
        self.colour = colour
        self.cover = cover
        self.height = np.zeros(cover.shape, np.float32)

    def blend_layer(
        self, opacity: np.ndarray, colour: ArrayLike, cover: LandCover | None = None
    ) -> None:
        """Alpha-blend `colour`, [3] or [3, side, side]; set `cover` where `opacity` > 0.5."""
        for plane, source in zip(self.colour, np.asarray(colour, np.float32), strict=True):
            plane += (source - plane) * opacity
        if cover is not None:
            np.putmask(self.cover, opacity > 0.5, cover.value)

    def blend_pixels(self, indices: np.ndarray, opacity: np.ndarray, colour: ArrayLike) -> None:
        """Alpha-blend `colour`, [3] or [3, N], into the pixels with the flat `indices` [N]."""
        for plane, source in zip(self.colour, np.asarray(colour, np.float32), strict=True):
            background = plane.take(indices)
            plane.ravel()[indices] = background + (source - background) * opacity

    def fill_shape(
        self,
        depth: np.ndarray,
        colour: ArrayLike,
        cover: LandCover | None = None,
        opacity: float = 1,
    ) -> None:
        """Fill a sparse shape, given its signed distance `depth` in px (positive inside)."""
        indices = np.flatnonzero(depth > -0.5)
        pixel_depth = depth.take(indices)
        self.blend_pixels(indices, np.minimum(pixel_depth + 0.5, 1) * opacity, colour)
        if cover is not None:
            self.cover.ravel()[indices[pixel_depth > 0]] = cover


def scale_colour(colour: ArrayLike, brightness: np.ndarray) -> np.ndarray:
    """Return `colour` [3] multiplied by a per-pixel `brightness` [...], as [3, ...]."""
    return np.multiply.outer(np.asarray(colour, np.float32), brightness)

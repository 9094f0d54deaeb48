"""No-data borders, and cropping them away.

A border, such as the black corners that reprojection leaves, shows where in its scene a patch
lies. An agent can then find the goal without matching any imagery.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from agl_env.data.io.orientation import Window
from agl_env.data.raster import Raster

FILL_TOLERANCE = 3  # grey levels of JPEG noise in a flat fill
RINGING_TOLERANCE = 10  # grey levels of JPEG noise in a fill next to imagery
# A fill region is a border if it covers this much of the perimeter, as a fraction of the shorter
# side. Other colours need more than black, because roofs and clouds saturate to white.
MIN_BLACK_CONTACT, MIN_OTHER_CONTACT = 0.1, 0.3
MAX_MARGIN = 8  # px cropped beyond a border, where resampling and JPEG blocks mix it with imagery
SEARCH_RESOLUTION = 128  # blocks per side in the search for the largest rectangle


@dataclass(frozen=True)
class CroppedRaster(Raster):
    """The part of `uncropped` that lies inside its no-data border."""

    uncropped: Raster = field(kw_only=True)


def get_uncropped(raster: Raster) -> Raster:
    """Return `raster` with its no-data border, if one was cropped."""
    return raster.uncropped if isinstance(raster, CroppedRaster) else raster


def crop_raster(raster: Raster, window: Window) -> Raster:
    """Restrict `raster` to `window`, which is given in the pixels of `raster.read()`."""
    size = raster.get_size()
    if window == (0, 0, *size):
        return raster
    top, left, height, width = raster.get_bounds()
    scale = np.tile([height / size[0], width / size[1]], 2)
    file_window = (np.array(window) * scale).astype(int) + np.array([top, left, 0, 0])
    return replace(
        CroppedRaster(**vars(raster), uncropped=raster), window=tuple(file_window.tolist())
    )


def compute_blank_fraction(image: np.ndarray) -> float:
    """Return the fraction of `image` [height, width, 3] that is black or white."""
    sample = image[::4, ::4]
    is_black = _match_colour(sample, (0, 0, 0), FILL_TOLERANCE)
    return float((is_black | _match_colour(sample, (255, 255, 255), FILL_TOLERANCE)).mean())


def find_border_mask(image: np.ndarray) -> np.ndarray | None:
    """Find the connected regions of fill colour that run along the edge of an image.

    Args:
        image: uint8 [height, width, 3].

    Returns:
        bool [height, width], true in the border; None if there is no border.
    """
    perimeter, mask = _get_perimeter(image), np.zeros(image.shape[:2], bool)
    for colour in _list_fill_colours(image):
        contact_fraction = MIN_OTHER_CONTACT if any(colour) else MIN_BLACK_CONTACT
        min_contact = max(8, contact_fraction * min(image.shape[:2]))
        is_fill = _match_colour(perimeter, colour, FILL_TOLERANCE)
        if is_fill.sum() < min_contact:
            continue
        from scipy import ndimage

        labels, count = ndimage.label(_match_colour(image, colour, RINGING_TOLERANCE))
        contact = np.bincount(_get_perimeter(labels)[is_fill], minlength=count + 1)
        mask |= (contact >= min_contact)[labels]
    return mask if mask.any() else None


def find_valid_window(border_mask: np.ndarray) -> Window:
    """Return the largest rectangle that keeps a margin from `border_mask` [height, width].

    Its height and width are 0 if there is none.
    """
    from scipy import ndimage

    height, width = border_mask.shape
    margin = min(max(min(height, width) // 50, 1), MAX_MARGIN)
    is_blocked = ndimage.maximum_filter(border_mask, 2 * margin + 1)
    row_edges, column_edges = (
        np.append(np.arange(0, length, math.ceil(length / SEARCH_RESOLUTION)), length)
        for length in (height, width)
    )
    is_blocked = np.logical_or.reduceat(is_blocked, row_edges[:-1], 0)
    is_blocked = np.logical_or.reduceat(is_blocked, column_edges[:-1], 1)

    # For each block, the rectangle that spans the free column above it, as wide as possible.
    columns = np.arange(is_blocked.shape[1])
    top, left, right = 0 * columns, 0 * columns, np.full_like(columns, len(columns))
    best = (0, 0, 0, 0)
    for row, blocked in enumerate(is_blocked):
        run_start = np.maximum.accumulate(np.where(blocked, columns + 1, 0))
        run_end = np.minimum.accumulate(np.where(blocked, columns, len(columns))[::-1])[::-1]
        top = np.where(blocked, row + 1, top)
        left = np.where(blocked, 0, np.maximum(left, run_start))
        right = np.where(blocked, len(columns), np.minimum(right, run_end))
        tops, lefts = row_edges[top], column_edges[left]
        heights, widths = row_edges[row + 1] - tops, column_edges[right] - lefts
        index = (heights * widths).argmax()
        if heights[index] * widths[index] > best[2] * best[3]:
            best = int(tops[index]), int(lefts[index]), int(heights[index]), int(widths[index])
    return best


def _list_fill_colours(image: np.ndarray) -> set[tuple[int, ...]]:
    """Black, white, a fully saturated corner colour, and a colour that all four corners share."""
    corners = {tuple(pixel) for pixel in image[[0, 0, -1, -1], [0, -1, 0, -1]].tolist()}
    fills = {colour for colour in corners if len(corners) == 1 or set(colour) <= {0, 255}}
    return fills | {(0, 0, 0), (255, 255, 255)}


def _get_perimeter(array: np.ndarray) -> np.ndarray:
    return np.concatenate([array[0], array[-1], array[1:-1, 0], array[1:-1, -1]])


def _match_colour(pixels: np.ndarray, colour: tuple[int, ...], tolerance: int) -> np.ndarray:
    red, green, blue = (
        (channel >= max(value - tolerance, 0)) & (channel <= min(value + tolerance, 255))
        for channel, value in zip(np.moveaxis(pixels, -1, 0), colour, strict=True)
    )
    return red & green & blue

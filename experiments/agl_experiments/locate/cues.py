"""Validate a cue and the images of a flight, and fit a cue to what an agent was trained on."""

from numbers import Real
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, ImageStat

from agl_env.data.raster import open_photo
from agl_env.errors import AGLError

type ImageInput = np.ndarray | Image.Image | Path | str

MIN_CELLS, MAX_CELLS = 0.7, 4.0  # that a cue may cover
MAX_LONG_CELLS = 5.4  # bounds the cost of a step; a 4:3 photo still spans the whole range
WIDTH_TOLERANCE = 1.25  # factor by which a stated width may be wrong
MIN_IMAGE_SIDE = 16
MIN_CONTRAST = 1.0  # standard deviation, in levels of 255
AGENT_CUE_SIDE = 256
DRONE_VIEW_CELLS = 1.4  # mean width of a simulated drone view


def read_image(image: ImageInput, parameter: str) -> np.ndarray:
    """Return a file, a Pillow image, or a grey, RGB or RGBA array as uint8 [h, w, 3].

    Raises:
        AGLError: `image` is unreadable, too small, or an array of another type or shape.
    """
    if isinstance(image, str | Path):
        parameter, image = f"{parameter} {image}", open_photo(Path(image)).read()
    elif isinstance(image, Image.Image):
        image = ImageOps.exif_transpose(image).convert("RGB")
    pixels = np.atleast_3d(image)
    if pixels.dtype != np.uint8 or pixels.shape[2:] not in [(1,), (3,), (4,)]:
        raise AGLError(
            f"{parameter} must be uint8 [height, width, 3], got {pixels.dtype} {list(pixels.shape)}"
        )
    if min(pixels.shape[:2]) < MIN_IMAGE_SIDE:
        raise AGLError(
            f"{parameter} is {pixels.shape[1]}x{pixels.shape[0]} px; each side must be at least "
            f"{MIN_IMAGE_SIDE} px"
        )
    return np.ascontiguousarray(np.broadcast_to(pixels[..., :3], (*pixels.shape[:2], 3)))


def is_blank(pixels: np.ndarray) -> bool:
    """Return whether uint8 [h, w, 3] is one flat colour."""
    return max(ImageStat.Stat(Image.fromarray(pixels)).stddev) < MIN_CONTRAST


def read_cue(cue: ImageInput, kind: str) -> np.ndarray | str:
    """Return the text of a cue of the kind "text", or the pixels of any other.

    Raises:
        AGLError: The cue is unreadable or blank.
    """
    if kind == "text":
        if not isinstance(cue, str) or not cue.strip():
            raise AGLError(f"a text cue must be a string that is not blank, got {cue!r:.40}")
        return cue
    pixels = read_image(cue, "cue")
    if is_blank(pixels):
        name = f"cue {cue}" if isinstance(cue, str | Path) else "the cue"
        raise AGLError(f"{name} is blank (one flat colour); give a photo that shows the ground")
    return pixels


def compute_width_limits(cue: np.ndarray) -> tuple[float, float]:
    """Return the widths at which its longer side covers MIN_CELLS, and its shorter MAX_CELLS."""
    aspect_ratio = cue.shape[1] / cue.shape[0]
    return MIN_CELLS * min(aspect_ratio, 1), MAX_CELLS * max(aspect_ratio, 1)


def resolve_widths(cue: np.ndarray, width: float | None) -> tuple[float, float]:
    """Return the least and the greatest width to search for, in cells, given a stated `width`.

    Raises:
        AGLError: `width` is outside `compute_width_limits`, beyond its tolerance.
    """
    low, high = compute_width_limits(cue)
    if width is None:
        return low, min(high, MAX_LONG_CELLS * min(cue.shape[1] / cue.shape[0], 1))
    if not isinstance(width, Real) or not low / WIDTH_TOLERANCE <= width <= high * WIDTH_TOLERANCE:
        raise AGLError(f"cue_width must be from {low:.2g} to {high:.2g} cells, got {width!r}")
    return width / WIDTH_TOLERANCE, width * WIDTH_TOLERANCE


def convert_for_agent(cue: np.ndarray | str, kind: str, width: float | None) -> np.ndarray | str:
    """Crop a view from above to its central square, of the size that agents are trained on.

    Args:
        cue: The result of `read_cue`. A text or a ground photo is returned unchanged.
        kind: The cue's kind.
        width: The cue's width in cells, if it is known.
    """
    if isinstance(cue, str) or kind == "ground":
        return cue
    width = width and width / (DRONE_VIEW_CELLS if kind == "drone" else 1)
    side = min(*cue.shape[:2], cue.shape[1] / (width or 1))
    top, left = (np.array(cue.shape[:2]) - side) / 2
    size = (int(np.clip(round(side), MIN_IMAGE_SIDE, AGENT_CUE_SIDE)),) * 2
    return np.asarray(Image.fromarray(cue).resize(size, box=(left, top, left + side, top + side)))

"""An image file, or a window of one, as an image source."""

from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from agl_env.data.io.bands import resolve_bands
from agl_env.data.io.decoders import open_gdal, open_jpeg
from agl_env.data.io.exif import read_exif_orientation
from agl_env.data.io.files import (
    FileSignature,
    compute_file_digest,
    detect_image_format,
    get_file_signature,
    is_8_bit_png,
)
from agl_env.data.io.header import ImageHeader, read_header
from agl_env.data.io.orientation import Orientation, Window
from agl_env.data.io.pixels import read_channels
from agl_env.data.io.scaling import ValueProfile, convert_to_rgb, read_value_profile
from agl_env.store import compute_digest
from agl_env.utils.lru_cache import get_cached_array

DECODER_VERSION = 1  # part of every digest, including the `trained_on` of stored runs
MAX_SCENE_SIDE = 4096
MAX_PHOTO_SIDE = 1024


@dataclass(frozen=True)
class Raster:
    """A lazily decoded image file. It holds no file handle, so it is picklable and thread-safe.

    Attributes:
        path: A local TIFF, PNG, JPEG, JPEG 2000, WebP or BMP file.
        window: (top, left, height, width) in the upright image; None selects all of it.
        max_side: A window with a longer side is averaged down to this many pixels.
        bands: Three band numbers (red, green, blue) or one (grey), starting at 1. None selects
            them from the file's metadata.
    """

    path: Path
    window: Window | None = None
    max_side: int = MAX_SCENE_SIDE
    bands: tuple[int, ...] | None = None

    def digest(self) -> str:
        """Return a hash that identifies the decoded pixels, whatever the file's name."""
        corrections = _list_corrections(get_file_signature(self.path), self.bands)
        source_digest = self.compute_source_digest()
        return compute_digest(source_digest, corrections) if corrections else source_digest

    def compute_source_digest(self) -> str:
        """Return a hash of the content and window that ignores bands, orientation and scaling."""
        file_digest = compute_file_digest(self.path)
        return compute_digest(DECODER_VERSION, file_digest, self.window, self.max_side)

    def get_bounds(self) -> Window:
        """Return `window`, or the extent of the upright image if it is None."""
        header = read_header(self.path)
        return self.window or (0, 0, header.height, header.width)

    def get_size(self) -> tuple[int, int]:
        """Return the height and width of the array that `read` returns."""
        height, width = self.get_bounds()[2:]
        scale = min(1, self.max_side / max(height, width))
        return max(1, round(height * scale)), max(1, round(width * scale))

    def get_bands(self) -> tuple[int, ...]:
        """Return the numbers of the bands that are read."""
        return resolve_bands(self.path, read_header(self.path).band_layout, self.bands)

    def read(self) -> np.ndarray:
        """Decode the window.

        Returns:
            uint8 [height, width, 3], RGB, upright. Pixels without data are black.

        Raises:
            AGLError: If the file is unreadable, exceeds a size limit, or lacks one of `bands`.
        """
        header, window, size = read_header(self.path), self.get_bounds(), self.get_size()
        bands = self.get_bands()
        is_whole_image = window == (0, 0, header.height, header.width)
        if is_whole_image or (size != window[2:] and not header.is_jpeg):
            pixels = _decode_window(self.path, header, bands, window, size)
        else:
            pixels = _assemble_from_chunks(self.path, header, bands, window)
        if header.is_jpeg:
            return _downsample_image(pixels, size)
        return convert_to_rgb(pixels.transpose(2, 0, 1), read_value_profile(self.path, bands))


def open_photo(path: Path) -> Raster:
    """Return a ground photo, limited to `MAX_PHOTO_SIDE` since no encoder uses more pixels."""
    return Raster(path, max_side=MAX_PHOTO_SIDE)


@lru_cache(maxsize=1 << 18)
def _list_corrections(signature: FileSignature, bands: tuple[int, ...] | None) -> tuple:
    """List how the decoding of a file departs from the baseline of `DECODER_VERSION`.

    The baseline reads the tagged bands, applies only a JPEG's EXIF orientation and an affine's
    flips, and uses no value profile. A file that it decodes correctly keeps its digest, and so its
    cached features and the random views that the digest seeds. The returned strings are hashed
    into stored keys and must not change.
    """
    path = Path(signature.path)
    # Avoids importing GDAL and opening every file of a benchmark whose features are cached.
    if bands is None and (
        detect_image_format(path) == "jpeg"
        or (is_8_bit_png(path) and read_exif_orientation(path) == Orientation())
    ):
        return ()
    header = read_header(path)
    bands = resolve_bands(path, header.band_layout, bands)
    corrections: list[tuple] = []
    if bands != header.band_layout.tagged:
        corrections.append(("bands", *bands))
    has_affine = header.geotransform is not None and not header.geotransform.is_fitted
    is_baseline = header.is_jpeg or (has_affine and not header.orientation.transpose)
    if header.orientation != Orientation() and not is_baseline:
        corrections.append(("orientation", *header.orientation))
    if (profile := read_value_profile(path, bands)) != ValueProfile():
        corrections.append(("scaling", *profile))
    return tuple(corrections)


def _assemble_from_chunks(
    path: Path, header: ImageHeader, bands: tuple[int, ...], window: Window
) -> np.ndarray:
    """Crop `window` from cached chunks, so that adjacent windows decode each pixel about once."""
    top, left, height, width = window
    chunk_height, chunk_width = header.chunk_shape
    signature = get_file_signature(path)
    rows = []
    for y in range(top // chunk_height * chunk_height, top + height, chunk_height):
        row = []
        for x in range(left // chunk_width * chunk_width, left + width, chunk_width):
            shape = min(chunk_height, header.height - y), min(chunk_width, header.width - x)
            decode = partial(_decode_window, path, header, bands, (y, x, *shape), shape)
            chunk = get_cached_array(("chunk", signature, bands, y, x), decode, streaming=True)
            row.append(
                chunk[max(top - y, 0) : top + height - y, max(left - x, 0) : left + width - x]
            )
        rows.append(np.concatenate(row, 1))
    return np.concatenate(rows)


def _decode_window(
    path: Path, header: ImageHeader, bands: tuple[int, ...], window: Window, size: tuple[int, int]
) -> np.ndarray:
    """Return upright pixels: channels [*size, 4], or a whole JPEG in RGB of at least `size`."""
    orientation = header.orientation
    stored_size = orientation.orient_shape(size)
    if header.is_jpeg:
        with open_jpeg(path) as image:
            image.draft("RGB", size[::-1] if image.height == header.height else size)
            ImageOps.exif_transpose(image, in_place=True)
            rgb = np.array(image if image.mode == "RGB" else image.convert("RGB"))
        return rgb if bands == (1, 2, 3) else rgb.take(np.resize(bands, 3) - 1, axis=2)
    stored_window = orientation.map_window(window, (header.height, header.width))
    # Overviews may be in another file or resampled by nearest neighbour. With this option a plain
    # image reports an invalid transform, which is why the header is read separately.
    with open_gdal(path, OVERVIEW_LEVEL="NONE") as dataset:
        channels = read_channels(dataset, bands, stored_window, stored_size)
    return orientation.orient_pixels(channels.transpose(1, 2, 0))


def _downsample_image(rgb: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    if rgb.shape[:2] == size:
        return rgb
    return np.array(Image.fromarray(rgb).resize(size[::-1], Image.Resampling.BOX))

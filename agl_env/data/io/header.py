"""Image metadata, and the size limits that are checked before any pixel is decoded."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL.ExifTags import Base

from agl_env.data.io.bands import BandLayout, read_band_layout
from agl_env.data.io.decoders import (
    CONVERSION_HINT,
    MAX_UNTILED_PIXELS,
    UNTILED_LIMIT_MESSAGE,
    open_gdal,
    open_jpeg,
)
from agl_env.data.io.exif import read_exif_orientation
from agl_env.data.io.files import FileSignature, detect_image_format, get_file_signature
from agl_env.data.io.geotransform import Geotransform, read_geotransform
from agl_env.data.io.orientation import EXIF_ORIENTATIONS, Orientation
from agl_env.errors import AGLError

MAX_SIDE = 65_536
MAX_BLOCK_BYTES = 64 << 20
TARGET_CHUNK_SHAPE = (256, 1024)  # px, rounded to whole blocks


@dataclass(frozen=True)
class ImageHeader:
    """Metadata of an image file. Sizes refer to the upright image.

    Attributes:
        height: Height in pixels.
        width: Width in pixels.
        chunk_shape: Height and width of the region that is most efficient to decode at once.
        band_layout: The stored bands, and which of them are red, green and blue.
        orientation: The mapping from stored to upright pixels.
        is_jpeg: Whether Pillow decodes the file. GDAL decodes every other format.
        geotransform: The georeferencing, if the file has any.
    """

    height: int
    width: int
    chunk_shape: tuple[int, int]
    band_layout: BandLayout
    orientation: Orientation
    is_jpeg: bool = False
    geotransform: Geotransform | None = None


def read_header(path: Path) -> ImageHeader:
    """Return the metadata of an image file, cached until the file changes.

    Raises:
        AGLError: If the file is unreadable, has an unsupported layout, or exceeds a size limit.
    """
    return _read_cached_header(get_file_signature(path))


@lru_cache(maxsize=1 << 16)
def _read_cached_header(signature: FileSignature) -> ImageHeader:
    path = Path(signature.path)
    is_jpeg = detect_image_format(path) == "jpeg"
    header = _read_jpeg_header(path) if is_jpeg else _read_gdal_header(path)
    size = f"{path} is {header.width:,} x {header.height:,} px"
    if max(header.height, header.width) > MAX_SIDE:
        raise AGLError(f"{size}, over the limit of {MAX_SIDE:,} px per side; split the file")
    if header.chunk_shape[0] * header.chunk_shape[1] > MAX_UNTILED_PIXELS:
        raise AGLError(f"{size}, {UNTILED_LIMIT_MESSAGE}")
    return header


def _read_jpeg_header(path: Path) -> ImageHeader:
    with open_jpeg(path) as image:
        orientation = EXIF_ORIENTATIONS.get(image.getexif().get(Base.Orientation), Orientation())
        shape = orientation.orient_shape((image.height, image.width))
    return ImageHeader(*shape, shape, BandLayout(), orientation, is_jpeg=True)


def _read_gdal_header(path: Path) -> ImageHeader:
    with open_gdal(path) as dataset:
        if not dataset.count or "complex" in dataset.dtypes[0]:
            raise AGLError(f"{path} has no real-valued band; export an RGB or greyscale image")
        if dataset.driver == "JP2OpenJPEG" and _has_unconverted_ycbcr(path):
            raise AGLError(f"{path} is a JPEG 2000 in YCbCr; save it as RGB")
        shape, chunk_shape = dataset.shape, _compute_chunk_shape(path, dataset)
        band_layout, geotransform = read_band_layout(dataset), read_geotransform(dataset)
    # Georeferencing refers to the stored pixels and determines north, so it overrides EXIF.
    orientation = geotransform.orientation if geotransform else read_exif_orientation(path)
    return ImageHeader(
        *orientation.orient_shape(shape),
        orientation.orient_shape(chunk_shape),
        band_layout,
        orientation,
        geotransform=geotransform,
    )


def _compute_chunk_shape(path: Path, dataset: Any) -> tuple[int, int]:
    """Return the chunk shape in stored pixels, after checking the block size."""
    if dataset.driver not in ("GTiff", "JP2OpenJPEG") or _is_single_strip(dataset):
        return dataset.shape
    height, width = dataset.block_shapes[0]
    block_bytes = height * width * dataset.count * np.dtype(dataset.dtypes[0]).itemsize
    if block_bytes > MAX_BLOCK_BYTES and max(dataset.shape) <= MAX_SIDE:
        raise AGLError(
            f"{path} is stored in blocks of {block_bytes >> 20:,} MB, over the limit of "
            f"{MAX_BLOCK_BYTES >> 20} MB; {CONVERSION_HINT}"
        )
    target_height, target_width = TARGET_CHUNK_SHAPE
    return height * max(1, target_height // height), width * max(1, target_width // width)


def _is_single_strip(dataset: Any) -> bool:
    """GDAL exposes one compressed strip as one-row blocks, but decodes each from row 0."""
    first, second = (dataset.get_tag_item(f"BLOCK_OFFSET_0_{n}", "TIFF", bidx=1) for n in (0, 1))
    return dataset.block_shapes[0][0] == 1 and bool(first) and not second


def _has_unconverted_ycbcr(path: Path) -> bool:
    """GDAL converts a JPEG 2000 from YCbCr to RGB only if its chroma is subsampled."""
    with path.open("rb") as stream:
        boxes, _, size_segment = stream.read(1 << 16).partition(b"\xff\x4f\xff\x51")
    return b"colr\x01\0\0\0\0\0\x12" in boxes and size_segment[42:44] == b"\1\1"

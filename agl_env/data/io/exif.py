"""EXIF orientation and GPS position of JPEG, PNG, TIFF and WebP files."""

import os
import struct
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from PIL import Image
from PIL.ExifTags import GPS, IFD, Base
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import ImageFileDirectory_v2
from PIL.WebPImagePlugin import WebPImageFile

from agl_env.data.io.decoders import warning_filter_lock
from agl_env.data.io.files import detect_image_format
from agl_env.data.io.orientation import EXIF_ORIENTATIONS, Orientation

_MAX_EXIF_BYTES = 1 << 20


def read_exif_orientation(path: Path) -> Orientation:
    """Return the file's EXIF orientation, or the identity if the tag is missing or malformed."""
    orientation = _read_exif(path, lambda exif: EXIF_ORIENTATIONS.get(exif.get(Base.Orientation)))
    return orientation or Orientation()


def read_gps_position(path: Path) -> tuple[float, float] | None:
    """Return a photo's EXIF (latitude, longitude) in degrees, or None if it has no valid fix."""
    return _read_exif(path, lambda exif: _parse_gps_position(exif.get_ifd(IFD.GPSInfo)))


def _parse_gps_position(tags: Mapping[int, Any]) -> tuple[float, float] | None:
    latitude = _parse_degrees(tags[GPS.GPSLatitude], tags[GPS.GPSLatitudeRef], "NS")
    longitude = _parse_degrees(tags[GPS.GPSLongitude], tags[GPS.GPSLongitudeRef], "EW")
    # A camera without a fix writes the status "V" (void), zeros, or 0/0, which is NaN.
    has_fix = tags.get(GPS.GPSStatus) != "V" and (latitude or longitude)
    in_range = abs(latitude) <= 90 and abs(longitude) <= 180
    return (latitude, longitude) if has_fix and in_range else None


def _parse_degrees(value: Any, reference: str, hemispheres: str) -> float:
    """Convert (degrees, minutes, seconds); the second of `hemispheres` is negative."""
    components = value if isinstance(value, tuple) else (value,)
    sign = (1, -1)[hemispheres.index(reference.strip().upper()[0])]
    return sign * sum(float(component) / 60**power for power, component in enumerate(components))


def _read_exif[T](path: Path, extract: Callable[[Image.Exif], T]) -> T | None:
    """Apply `extract` while the file is open, since Pillow parses tags lazily.

    Returns None for malformed metadata, which must not make an image unreadable.
    """
    image_format = detect_image_format(path)
    try:
        with (
            path.open("rb") as stream,
            warning_filter_lock,
            warnings.catch_warnings(action="ignore"),
        ):
            return extract(_load_exif(stream, image_format))
    except Exception:  # Pillow's parsers share no narrower exception type
        return None


def _load_exif(stream: BinaryIO, image_format: str | None) -> Image.Exif:
    match image_format:
        case "jpeg":
            return JpegImageFile(stream).getexif()
        case "webp":
            return WebPImageFile(stream).getexif()
        case "png":
            image = PngImageFile(stream)
            if block := _find_png_exif_chunk(stream):
                image.info["exif"] = block
            return Image.Image.getexif(image)  # the PNG override would decode the pixels
        case "tiff":
            return _load_tiff_exif(stream)
    return Image.Exif()


def _find_png_exif_chunk(stream: BinaryIO) -> bytes | None:
    """Return the eXIf chunk, which some writers put after the pixel data."""
    stream.seek(8)
    while len(chunk_header := stream.read(8)) == 8:
        length, chunk_type = struct.unpack(">I4s", chunk_header)
        if chunk_type == b"eXIf":
            return stream.read(min(length, _MAX_EXIF_BYTES))
        stream.seek(length + 4, os.SEEK_CUR)  # the data and its CRC
    return None


def _load_tiff_exif(stream: BinaryIO) -> Image.Exif:
    """Parse the first IFD directly: TiffImageFile rejects multiband and float layouts."""
    file_header = stream.read(16)
    exif = Image.Exif()
    exif.bigtiff = file_header[2] == 43
    exif.endian = "<" if file_header.startswith(b"II") else ">"
    offset = ImageFileDirectory_v2(file_header if exif.bigtiff else file_header[:8]).next
    exif.load_from_fp(stream, offset)
    return exif

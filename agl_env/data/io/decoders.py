"""Context managers that open an image file with Pillow or GDAL and translate their errors."""

import os
import struct
import warnings
from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Lock
from typing import Any

from PIL.Image import DecompressionBombError
from PIL.JpegImagePlugin import JpegImageFile

from agl_env.errors import AGLError

MAX_UNTILED_PIXELS = 100_000_000  # for files that cannot be read by window
CONVERSION_HINT = "convert it with gdal_translate -of COG"
UNTILED_LIMIT_MESSAGE = (
    f"over the limit of {MAX_UNTILED_PIXELS:,} px for a file that must be decoded whole; "
    f"{CONVERSION_HINT}"
)
_DRIVERS = ["GTiff", "PNG", "JP2OpenJPEG", "WEBP", "BMP"]  # none of these references other files
_GDAL_OPTIONS = {
    "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR",  # no sidecars: an .ovr may be a VRT
    "GDAL_PAM_ENABLED": "NO",
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": "NO",  # that code path returns wrong pixels for a truncated file
}
_environment_lock = Lock()
warning_filter_lock = Lock()  # warning filters are shared by all threads


@contextmanager
def translate_decode_errors(path: Path, *error_types: type[Exception]) -> Generator[None]:
    """Re-raise I/O errors, parse errors and `error_types` as an AGLError that names `path`."""
    decode_errors: tuple[type[Exception], ...] = (OSError, SyntaxError, ValueError, *error_types)
    try:
        yield
    except AGLError:
        raise
    except DecompressionBombError as error:  # recent Pillow raises this before it reports a size
        raise AGLError(f"{path} is {UNTILED_LIMIT_MESSAGE}") from error
    except decode_errors as error:
        reason = " ".join(str(error.__cause__ or error).split()).rstrip(".")
        raise AGLError(
            f"{path} is damaged, or is not a TIFF, PNG, JPEG, JPEG 2000, WebP or BMP image "
            f"({reason}); replace or remove it"
        ) from error


@contextmanager
def open_jpeg(path: Path) -> Generator[JpegImageFile]:
    """Open a JPEG with Pillow, which decodes a small one twice as fast as GDAL.

    Raises:
        AGLError: If the file cannot be opened or decoded.
    """
    with translate_decode_errors(path), JpegImageFile(path) as image:
        # Cameras write malformed EXIF, which must not make the image unreadable. Pillow keeps the
        # tags that it could parse; a block left in `info` would be re-encoded on transposition.
        with suppress(SyntaxError, struct.error):
            image.getexif()
        image.info.pop("exif", None)
        yield image


@contextmanager
def open_gdal(path: Path, **open_options: str) -> Generator[Any]:
    """Open a rasterio dataset. Close it promptly: a handle shared by a fork returns wrong tiles.

    Raises:
        AGLError: If the file cannot be opened or decoded.
    """
    import rasterio  # slow to import, and a directory of JPEGs never needs it
    from rasterio.errors import NotGeoreferencedWarning, RasterioError

    _hide_external_proj_data()
    with translate_decode_errors(path, RasterioError), rasterio.Env(**_GDAL_OPTIONS):
        with (
            warning_filter_lock,
            warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning),
        ):
            dataset = rasterio.DatasetReader(str(path.absolute()), driver=_DRIVERS, **open_options)
        with dataset:
            yield dataset


def _hide_external_proj_data() -> None:
    """Make the PROJ library in rasterio's wheel use its own database.

    QGIS, PostGIS and conda point `PROJ_DATA` or `PROJ_LIB` at their database, and one of another
    version makes every CRS lookup fail. rasterio applies `os.environ` process-wide whenever any
    thread enters an `Env`, so setting the search path once would not last.
    """
    from rasterio.env import PROJDataFinder

    with _environment_lock:
        for name in ("PROJ_DATA", "PROJ_LIB"):
            if name in os.environ and PROJDataFinder().search_wheel():
                os.putenv(name, os.environ.pop(name))  # child processes still inherit it

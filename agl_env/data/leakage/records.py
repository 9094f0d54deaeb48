"""Image records: all that is needed to test two rasters for overlap without reading them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from agl_env.data.georeferencing import compute_footprints
from agl_env.data.io.files import compute_file_digest
from agl_env.data.leakage.no_data import get_uncropped
from agl_env.data.leakage.scan import scan_rasters
from agl_env.data.leakage.signature import SIGNATURE_VERSION, ImageSignature
from agl_env.data.raster import Raster
from agl_env.errors import AGLError

# Stored format: entries of `trained_on` are "<RECORD_PREFIX><frame>:<corners>:<signature>".
RECORD_PREFIX = f"image{SIGNATURE_VERSION}:"
GEOGRAPHIC_FRAME = "wgs84"
DEGREES_PER_PIXEL = 1e-5  # maps a plain image to a patch of the sphere that is nearly flat


@dataclass(frozen=True)
class ImageRecord:
    """The footprint and the content of a raster.

    Attributes:
        frame: `GEOGRAPHIC_FRAME`, or the digest of a file without georeferencing. Only footprints
            in the same frame are comparable.
        corners: (lon, lat) in degrees of the 4 corners in order, flattened. In a file's frame they
            are pixel coordinates times `DEGREES_PER_PIXEL`.
        signature: Describes the decoded content.
    """

    frame: str
    corners: tuple[float, ...]
    signature: ImageSignature

    def to_text(self) -> str:
        """Serialize as an entry of `trained_on`."""
        corners = ",".join(f"{value:.9f}" for value in self.corners)
        return f"{RECORD_PREFIX}{self.frame}:{corners}:{self.signature.to_text()}"

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse the output of `to_text`.

        Raises:
            AGLError: If `text` is malformed.
        """
        try:
            frame, corner_text, signature = text.removeprefix(RECORD_PREFIX).split(":")
            corners = np.asarray_chkfinite(corner_text.split(","), float).reshape(8)
            return cls(frame, tuple(corners.tolist()), ImageSignature.from_text(signature))
        except ValueError as error:
            raise AGLError(
                f"trained_on has the corrupt entry {text[:40]!r} ({error}); restore its file"
            ) from error


def build_records(rasters: Sequence[Raster]) -> list[ImageRecord]:
    """Return the record of each raster, decoding those that were never scanned."""
    if not rasters:
        return []
    scans = scan_rasters(map(get_uncropped, rasters))
    records = []
    for raster, corners in zip(rasters, compute_footprints(rasters), strict=True):
        signature = scans[get_uncropped(raster)].signature
        if np.isfinite(corners).all():
            record = ImageRecord(GEOGRAPHIC_FRAME, tuple(corners.ravel().tolist()), signature)
        else:
            frame = compute_file_digest(raster.path)
            record = ImageRecord(frame, map_window(raster.get_bounds()), signature)
        records.append(record)
    return records


def map_window(window: Iterable[int]) -> tuple[float, ...]:
    """Convert (top, left, height, width) in pixels to the `corners` of an `ImageRecord`."""
    top, left, height, width = (float(value) * DEGREES_PER_PIXEL for value in window)
    return left, top, left + width, top, left + width, top + height, left, top + height

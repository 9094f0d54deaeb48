"""One decoding pass per raster, cached on disk: blank area, no-data border and signature."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from agl_env import store
from agl_env.data.georeferencing import is_georeferenced
from agl_env.data.io.files import compute_file_digest
from agl_env.data.io.orientation import Window
from agl_env.data.leakage import no_data
from agl_env.data.leakage.signature import SIGNATURE_VERSION, ImageSignature, compute_signature
from agl_env.data.raster import Raster
from agl_env.data.scene import Scene
from agl_env.utils.progress import track_progress

SCAN_VERSION = 1  # part of the cache key: increment it when a scan would give another result
MAX_BLANK_FRACTION = 0.5
THREAD_COUNT = min(4, os.cpu_count() or 1)


@dataclass(frozen=True)
class RasterScan:
    """The properties of a raster that require decoding it.

    Attributes:
        blank_fraction: Fraction that is black, white or, in a tile, of one exact colour.
        border_fraction: Fraction that is a no-data border.
        signature: Describes the decoded content.
    """

    blank_fraction: float
    border_fraction: float
    signature: ImageSignature

    @property
    def valid_window(self) -> Window:
        """The largest rectangle without border, in the pixels of `Raster.read()`."""
        return tuple(self.signature.header["window"].tolist())


def scan_rasters(rasters: Iterable[Raster]) -> dict[Raster, RasterScan]:
    """Scan each raster, decoding only those that are not in the disk cache.

    Raises:
        AGLError: If a file cannot be decoded.
    """
    keys = {raster: raster.digest() for raster in rasters}
    rasters_by_entry: dict[Path, list[Raster]] = defaultdict(list)
    directory = store.get_cache_directory() / "scans" / f"{SCAN_VERSION}.{SIGNATURE_VERSION}"
    for raster in keys:
        rasters_by_entry[directory / f"{compute_file_digest(raster.path)}.json"].append(raster)
    entries = {path: _read_entry(path) for path in rasters_by_entry}
    pending = [
        (path, raster)
        for path, members in rasters_by_entry.items()
        for raster in members
        if keys[raster] not in entries[path]
    ]
    last_pending = dict(pending)
    pool = ThreadPoolExecutor(THREAD_COUNT)
    try:
        results = pool.map(_scan_raster, [raster for _, raster in pending])
        progress = track_progress(results, "Scanning images", len(pending))
        for (path, raster), scan in zip(pending, progress, strict=True):
            entries[path][keys[raster]] = scan
            if raster is last_pending[path]:
                _write_entry(path, entries[path])
    finally:
        pool.shutdown(cancel_futures=True)
    scans = {key: scan for entry in entries.values() for key, scan in entry.items()}
    return {raster: scans[key] for raster, key in keys.items()}


def measure_border_fractions(scenes: Sequence[Scene]) -> list[float]:
    """Return the fraction of each scene's search image that is a no-data border.

    It is 0 for scenes that are not read from an image file, and for those already cropped.
    """
    rasters = {
        index: scene.search
        for index, scene in enumerate(scenes)
        if isinstance(scene.search, Raster) and not isinstance(scene.search, no_data.CroppedRaster)
    }
    scans = scan_rasters(rasters.values())
    fractions = {index: scans[raster].border_fraction for index, raster in rasters.items()}
    return [fractions.get(index, 0.0) for index in range(len(scenes))]


def _scan_raster(raster: Raster) -> RasterScan:
    image, is_tile = raster.read(), raster.window is not None
    blank_fraction = no_data.compute_blank_fraction(image)
    if is_tile:  # a mosaic may be padded with any colour
        colours = image[::8, ::8].reshape(-1, 3) @ (1 << 16, 1 << 8, 1)
        blank_fraction = max(blank_fraction, float((colours == np.median(colours)).mean()))
    mask = no_data.find_border_mask(image)
    height, width = image.shape[:2]
    window = (0, 0, height, width) if mask is None else no_data.find_valid_window(mask)
    # Footprints locate the many tiles of an orthophoto exactly, and at no cost.
    with_keypoints = not (is_tile and is_georeferenced(raster.path))
    return RasterScan(
        round(blank_fraction, 3),
        0.0 if mask is None else float(mask.mean()),
        compute_signature(image, mask, window, with_keypoints),
    )


def _read_entry(path: Path) -> dict[str, RasterScan]:
    """Return the cached scans of one file by raster digest; empty if missing or corrupt."""
    try:
        return {
            key: RasterScan(float(blank), float(border), ImageSignature.from_text(signature))
            for key, (blank, border, signature) in store.read_json(path).items()
        }
    except OSError, ValueError, TypeError:
        return {}


def _write_entry(path: Path, scans: dict[str, RasterScan]) -> None:
    content = {
        key: [scan.blank_fraction, scan.border_fraction, scan.signature.to_text()]
        for key, scan in scans.items()
    }
    with suppress(OSError):  # a read-only cache only costs time
        store.write_json(path, content)

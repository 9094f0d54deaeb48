"""Scaling of 16-bit and floating-point channels to 8-bit RGB."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from agl_env import store
from agl_env.data.io.decoders import open_gdal
from agl_env.data.io.files import FileSignature, compute_file_digest, get_file_signature
from agl_env.data.io.header import read_header
from agl_env.data.io.pixels import read_channels

STRETCH_PERCENTILES = (0.5, 99.5)
MIN_FILL_FRACTION = 0.005  # a rarer value does not reach the stretch percentiles
MIN_EDGE_FILL_FRACTION = 0.25  # a thin border is rare in the file, but not in its edge tiles
DIM_FRACTION = 0.25  # of the nominal range, for the 75th percentile
SAMPLE_ROW_COUNT, SAMPLE_COLUMN_COUNT = 32, 1024
MIN_STORED_PROFILE_PIXELS = 1 << 22  # sampling a smaller file is about as fast as hashing it
PROFILE_VERSION = 1  # part of the disk cache key; increment it when the detection changes


class ValueProfile(NamedTuple):
    """Properties of a whole file that affect the scaling of each of its scenes.

    Attributes:
        fill_values: Undeclared no-data values, which are excluded from the stretch.
        is_dim: Whether float data occupies so little of 0..1 or 0..255 that it needs a stretch.
    """

    fill_values: tuple[float, ...] = ()
    is_dim: bool = False


def convert_to_rgb(channels: np.ndarray, profile: ValueProfile) -> np.ndarray:
    """Scale one scene to 8 bits, with one range for all channels so that hues are preserved.

    Args:
        channels: [4, height, width] from `read_channels`.
        profile: The profile of the scene's file.

    Returns:
        uint8 [height, width, 3]. Invalid pixels are black; fill values clip to black or white.
    """
    colours, valid = channels[:3], channels[3] != 0
    has_data = valid & ~_match_fill(colours, profile.fill_values) if profile.fill_values else valid
    rgb = np.zeros((*valid.shape, 3), np.uint8)
    low, high = 0.0, 255.0
    if channels.dtype != np.uint8 and has_data.any():
        values = colours.reshape(3, -1) if has_data.all() else colours[:, has_data]
        low, high = _compute_range(values, profile.is_dim)
    for index, channel in enumerate(colours):
        if channels.dtype != np.uint8:
            if profile != ValueProfile():  # a tiny range or a huge fill value overflows float32
                channel = channel.astype(np.float64)
            scaled = (np.where(valid, channel, low) - low) * (255 / (high - low))
            channel = scaled.round().clip(0, 255).astype(np.uint8)
        rgb[..., index] = channel * valid
    return rgb


def _match_fill(colours: np.ndarray, fill_values: Sequence[float]) -> np.ndarray:
    """Return the pixels of [3, ...] whose three channels all equal one of `fill_values`."""
    return np.isin(colours[0], fill_values) & (colours == colours[0]).all(0)


def _compute_range(values: np.ndarray, force_stretch: bool = False) -> tuple[float, float]:
    """Return the values that map to 0 and 255, given valid pixels [3, N]."""
    sample = values[:, :: 1 + values.shape[1] // 50_000]
    is_nonzero = sample.any(0)  # an undeclared border of zeros would take up most of the range
    nonzero = sample[:, is_nonzero] if is_nonzero.any() else sample
    low, high = map(float, np.percentile(nonzero, STRETCH_PERCENTILES))
    if not force_stretch:
        if values.dtype.kind == "f" and low > -0.1 and 2 * (sample > 1).sum() < (sample > 0).sum():
            return 0.0, 1.0  # reflectance, which specular highlights can push above 1
        if values.min() >= 0 and values.max() <= 255:
            return 0.0, 255.0
        for factor in (257, 256):  # 8-bit imagery widened to 16 bits
            if values.dtype == np.uint16 and not (sample % factor).any():
                return 0.0, 255.0 * factor
    if high > low:
        return low, high
    return (low, low + 1) if force_stretch and not low else (low - 1, low + 1)


def read_value_profile(path: Path, bands: tuple[int, ...]) -> ValueProfile:
    """Return the profile of the given bands of an image file, from a sample of its rows.

    Raises:
        AGLError: If the file cannot be decoded.
    """
    if read_header(path).band_layout.dtype == "uint8":
        return ValueProfile()
    return _read_cached_profile(get_file_signature(path), bands)


@lru_cache(maxsize=1 << 16)
def _read_cached_profile(signature: FileSignature, bands: tuple[int, ...]) -> ValueProfile:
    path = Path(signature.path)
    header = read_header(path)
    if header.height * header.width < MIN_STORED_PROFILE_PIXELS:
        return _compute_profile(_sample_channels(path, bands))
    key = store.compute_digest(PROFILE_VERSION, compute_file_digest(path), bands)
    cache_path = store.get_cache_directory() / "value_profiles" / f"{key}.json"
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = store.read_json(cache_path)
        return ValueProfile(tuple(stored["fill_values"]), stored["is_dim"])
    profile = _compute_profile(_sample_channels(path, bands))
    with suppress(OSError):  # a read-only cache only costs time
        store.write_json(cache_path, {"fill_values": profile.fill_values, "is_dim": profile.is_dim})
    return profile


def _sample_channels(path: Path, bands: tuple[int, ...]) -> np.ndarray:
    """Return [4, rows, columns] on a regular lattice that includes all four edges."""
    with open_gdal(path, OVERVIEW_LEVEL="NONE") as dataset:
        height, width = dataset.shape
        rows = np.linspace(0, height - 1, min(height, SAMPLE_ROW_COUNT)).astype(int).tolist()
        columns = np.linspace(0, width - 1, min(width, SAMPLE_COLUMN_COUNT)).astype(int)
        lines = [read_channels(dataset, bands, (row, 0, 1, width), (1, width)) for row in rows]
    return np.concatenate(lines, 1)[..., columns]


def _compute_profile(sample: np.ndarray) -> ValueProfile:
    colours = sample[:3]
    has_data = (sample[3] != 0) & colours.any(0)
    if not has_data.any():
        return ValueProfile()
    fill_values = _find_fill_values(colours, has_data)
    values = colours[:, has_data & ~_match_fill(colours, fill_values)]
    return ValueProfile(fill_values, _is_dim(values))


def _find_fill_values(colours: np.ndarray, has_data: np.ndarray) -> tuple[float, ...]:
    """Return the extreme values that are frequent and would at least halve the contrast."""
    candidates = []
    for value in np.unique([colours[:, has_data].min(), colours[:, has_data].max()]).tolist():
        is_fill = has_data & (colours == value).all(0)
        edge_fraction = max(e.mean() for e in (*is_fill[[0, -1]], *is_fill.T[[0, -1]]))
        is_frequent = is_fill.sum() >= MIN_FILL_FRACTION * has_data.sum()
        if is_frequent or edge_fraction >= MIN_EDGE_FILL_FRACTION:
            candidates.append(float(value))
    remaining = colours[:, has_data & ~_match_fill(colours, candidates)]
    if not candidates or not remaining.size or not np.ptp(remaining):
        return ()
    low, high = _compute_range(remaining, _is_dim(remaining))
    return tuple(value for value in candidates if max(low - value, value - high) >= high - low)


def _is_dim(values: np.ndarray) -> bool:
    """Return whether a nominal range would leave float pixels [3, N] nearly black."""
    if values.dtype.kind != "f" or not np.ptp(values):
        return False
    low, high = _compute_range(values)
    if low != 0 or high not in (1, 255):
        return False
    levels = values.astype(np.float64) * (255 / high)
    is_8_bit = levels.max() > 0.5 and np.allclose(levels, levels.round(), rtol=0, atol=1e-3)
    return bool(not is_8_bit and np.percentile(levels, 75) < 255 * DIM_FRACTION)

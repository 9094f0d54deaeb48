"""Reading a window of a rasterio dataset as three colour channels and a validity mask."""

from pathlib import Path
from typing import Any

import numpy as np

from agl_env.data.io.files import get_file_signature
from agl_env.data.io.orientation import Window
from agl_env.utils.lru_cache import get_cached_array

VALID_RANGE = (-9999, 1e19)  # exclusive; other values mark missing data, declared or not
ALPHA_SAMPLE_SHAPE = (32, 32)


def read_channels(
    dataset: Any, bands: tuple[int, ...], window: Window, shape: tuple[int, int]
) -> np.ndarray:
    """Read a window, applying the file's palette, mask, alpha band and no-data value.

    Args:
        dataset: An open rasterio dataset.
        bands: Three band numbers (red, green, blue) or one (grey), starting at 1.
        window: The region to read, in stored pixels.
        shape: Output height and width. A larger window is averaged down.

    Returns:
        [4, height, width] in the stored type: red, green, blue, and non-zero where data is valid.
    """
    from rasterio.enums import Resampling

    top, left, height, width = window
    tags = [interpretation.name for interpretation in dataset.colorinterp]
    options = {"window": ((top, top + height), (left, left + width)), "out_shape": shape}
    if tags[0] == "palette":
        return _apply_palette(dataset, dataset.read(1, **options))

    colours = dataset.read(bands, **options, resampling=Resampling.average)
    valid = _read_validity(dataset, colours, **options, resampling=Resampling.average)
    if "alpha" in tags and (alpha_band := tags.index("alpha") + 1) not in bands:
        alpha = dataset.read(alpha_band, **options, resampling=Resampling.average)
        valid &= _compute_opacity_mask(dataset, alpha_band, alpha, colours)
        if shape != (height, width) and (omitted := valid & (alpha == 0)).any():
            # GDAL's average omits pixels that it considers transparent, such as water in NAIP.
            colours[:, omitted] = dataset.read(bands, **options)[:, omitted]
    channels = np.empty((4, *shape), colours.dtype)
    channels[:3], channels[3] = _normalize_photometry(dataset, colours), valid
    return channels


def _apply_palette(dataset: Any, indices: np.ndarray) -> np.ndarray:
    palette = np.zeros((4, np.iinfo(indices.dtype).max + 1), np.uint8)
    for index, colour in dataset.colormap(1).items():
        palette[:, index] = colour
    return palette[:, indices]


def _read_validity(dataset: Any, colours: np.ndarray, **read_options: Any) -> np.ndarray:
    """Return bool [height, width] from the internal mask and the no-data values."""
    from rasterio.enums import MaskFlags

    flags = set(dataset.mask_flag_enums[0])
    has_mask = MaskFlags.per_dataset in flags and MaskFlags.alpha not in flags
    valid = np.ones(colours.shape[1:], bool)
    if has_mask:
        valid &= dataset.read_masks(1, **read_options) > 0
    has_colour_key = has_mask and MaskFlags.nodata in flags  # already part of the mask
    if dataset.nodata not in (None, 255) and not has_colour_key:  # 255 is also a white roof
        valid &= (colours != dataset.nodata).any(0)  # a per-band test would reject pure red
    if colours.dtype.kind != "u":
        valid &= ((colours > VALID_RANGE[0]) & (colours < VALID_RANGE[1])).all(0)
    return valid


def _normalize_photometry(dataset: Any, colours: np.ndarray) -> np.ndarray:
    """Expand samples of fewer than 8 bits and invert white-is-zero; GDAL does neither."""
    if colours.dtype == np.uint8:
        bit_depth = int(dataset.tags(1, "IMAGE_STRUCTURE").get("NBITS", 8))
        if bit_depth < 8:
            colours = (colours * (255 / (2**bit_depth - 1))).round().astype(np.uint8)
    is_inverted = dataset.tags(ns="IMAGE_STRUCTURE").get("MINISWHITE") == "YES"
    return ~colours if is_inverted and colours.dtype.kind == "u" else colours


def _compute_opacity_mask(
    dataset: Any, alpha_band: int, alpha: np.ndarray, colours: np.ndarray
) -> np.ndarray:
    sample = alpha
    if not alpha.any():
        if not np.ptp(colours, axis=(1, 2)).any():
            return alpha > 0
        # Only the rest of the file distinguishes hidden imagery from water in near-infrared.
        sample = get_cached_array(
            ("alpha_sample", get_file_signature(Path(dataset.name))),
            lambda: dataset.read(alpha_band, out_shape=ALPHA_SAMPLE_SHAPE),
        )
    return (alpha > 0) | (not _is_true_alpha(sample))


def _is_true_alpha(band: np.ndarray) -> bool:
    """NAIP tags near-infrared as alpha. True alpha is mostly zero or saturated."""
    maximum = band.max()
    is_saturated = maximum >= 255 or (band.dtype.kind == "f" and maximum == 1)
    return bool(is_saturated and 2 * np.count_nonzero(band == maximum) > np.count_nonzero(band))

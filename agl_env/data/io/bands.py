"""Selection of the bands that are read as red, green and blue."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral
from pathlib import Path
from typing import Any

from agl_env.errors import AGLError

log = logging.getLogger("agl")

COLOURS = ("red", "green", "blue")
WORLDVIEW_BANDS = (5, 3, 2)  # of coastal, blue, green, yellow, red, red edge, NIR 1, NIR 2
# Words that qualify a colour in the name of another band: "red edge", "coastal blue", "green I".
_QUALIFIERS = {"edge", "near", "infra", "far", "coastal", "deep", "ultra", "i"}


@dataclass(frozen=True)
class BandLayout:
    """The bands of a file. Band numbers start at 1; a single number means greyscale.

    Attributes:
        count: Number of stored bands.
        dtype: NumPy name of the stored type.
        tagged: The bands that the colour tags select, else the first three.
        default: The bands to read when the `bands` setting is None.
        assumption: The reason for `default`, if the file does not name all three colours.
    """

    count: int = 3
    dtype: str = "uint8"
    tagged: tuple[int, ...] = (1, 2, 3)
    default: tuple[int, ...] = (1, 2, 3)
    assumption: str | None = None


def validate_bands(bands: Sequence[int] | None) -> tuple[int, ...] | None:
    """Return the `bands` setting as a tuple of ints, or None if it is unset.

    Raises:
        AGLError: Unless `bands` is None or holds one or three positive integers.
    """
    if bands is None:
        return None
    numbers = tuple(bands) if isinstance(bands, Iterable) else (bands,)
    if len(numbers) not in (1, 3) or not all(isinstance(n, Integral) and n > 0 for n in numbers):
        raise AGLError(
            f"bands must be 3 band numbers (red, green, blue) or 1 (grey), each at least 1, "
            f"got {bands!r}"
        )
    return tuple(map(int, numbers))


def resolve_bands(path: Path, layout: BandLayout, bands: Sequence[int] | None) -> tuple[int, ...]:
    """Return the band numbers to read, and log a default that rests on an assumption.

    Args:
        path: The image file, for messages.
        layout: The file's bands.
        bands: The `bands` setting.

    Raises:
        AGLError: If `bands` is malformed or names a band that the file lacks.
    """
    if (requested := validate_bands(bands)) is None:
        if layout.assumption:
            _log_assumption(path.parent, layout.default, layout.assumption)
        return layout.default
    if max(requested) > layout.count:
        raise AGLError(f"bands must be in [1, {layout.count}] for {path}, got {list(requested)}")
    return requested


def format_bands(bands: Sequence[int]) -> str:
    """Describe a selection, as in "5, 3, 2 as red, green, blue"."""
    return f"{', '.join(map(str, bands))} as {', '.join(COLOURS) if len(bands) == 3 else 'grey'}"


@lru_cache(maxsize=1024)  # logs once per directory and layout
def _log_assumption(directory: Path, bands: tuple[int, ...], assumption: str) -> None:
    message = "%s: reading bands %s (%s); set bands to override"
    log.warning(message, directory, format_bands(bands), assumption)


def read_band_layout(dataset: Any) -> BandLayout:
    """Return the band layout of a rasterio dataset."""
    tags = [interpretation.name for interpretation in dataset.colorinterp]
    tagged = _find_colours(tags) or ((1, 2, 3) if dataset.count >= 3 else (1,))
    names = _normalize_descriptions(dataset.descriptions)
    default, assumption = _select_default_bands(names, tags, tagged)
    return BandLayout(dataset.count, dataset.dtypes[0], tagged, default, assumption)


def _select_default_bands(
    names: list[str], tags: list[str], tagged: tuple[int, ...]
) -> tuple[tuple[int, ...], str | None]:
    """Return the default bands, and the assumption behind them if there is one."""
    # Names take precedence, because GDAL tags any 3 or 4 bands of 8 bits as RGB by default.
    for labels in (names, tags):
        if bands := _find_colours(labels):
            return bands, None
        if "red" in labels and "green" in labels:
            red, green = labels.index("red") + 1, labels.index("green") + 1
            return (red, green, green), "there is no blue band"
        if labels is names and (bands := _find_numbered_colours(names)):
            return bands, "Sentinel-2 or Landsat 8 band names"
    band_count = len(tags) - tags.count("alpha")
    if band_count == 8:
        return WORLDVIEW_BANDS, "8 unnamed bands are assumed to be in WorldView order"
    return tagged, None if band_count in (1, 3) else f"{band_count} bands without colour names"


def _find_colours(labels: list[str]) -> tuple[int, ...] | None:
    return tuple(labels.index(c) + 1 for c in COLOURS) if set(COLOURS) <= set(labels) else None


def _find_numbered_colours(names: list[str]) -> tuple[int, ...] | None:
    """Select B4, B3, B2, unless the names merely count the bands or are Landsat 4-7's B1..B7."""
    is_generic = names == [f"b{number}" for number in range(1, len(names) + 1)]
    is_old_landsat = "b1" in names and not {"b8a", "b10", "b11"} & set(names)
    if is_generic or is_old_landsat or not {"b2", "b3", "b4"} <= set(names):
        return None
    return tuple(names.index(name) + 1 for name in ("b4", "b3", "b2"))


def _normalize_descriptions(descriptions: Sequence[str | None]) -> list[str]:
    """Reduce each band description to a colour, a sensor band such as "b4", or ""."""
    names = []
    for description in descriptions:
        text = (description or "").lower().strip()
        words = set(re.findall(r"[a-z]+", text))
        colours = [c for c in COLOURS if text == c[0] or (c in words and not words & _QUALIFIERS)]
        if len(colours) == 1:
            names.append(colours[0])
        elif sensor_band := re.fullmatch(r"(?:s[rt]_)?b0?(\d+a?)", text):
            names.append(f"b{sensor_band[1]}")
        else:
            names.append("")
    return names

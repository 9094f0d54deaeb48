"""Conversion between the pixels of georeferenced rasters and WGS 84 longitude and latitude."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from agl_env.data.io.geotransform import Geotransform
from agl_env.data.io.header import read_header
from agl_env.data.raster import Raster
from agl_env.data.scene import Scene

WGS84 = "EPSG:4326"
GEOJSON_DECIMALS = 7  # about 1 cm


def is_georeferenced(path: Path) -> bool:
    """Return whether the pixels of an image file map to longitude and latitude."""
    return _read_earth_transform(path) is not None


def project_to_pixels(
    paths: Iterable[Path], lon_lat: np.ndarray
) -> Iterator[tuple[Path, np.ndarray]]:
    """Locate points in each georeferenced file.

    Args:
        paths: Image files. Those without georeferencing are skipped.
        lon_lat: [2, N] longitudes and latitudes in degrees.

    Yields:
        A path, and the points [2, N] as (y, x) in its upright pixels. A point may lie outside the
        image, and is NaN outside the domain of the projection.
    """
    coordinates_by_crs: dict[str, np.ndarray] = {}
    for path in paths:
        if (transform := _read_earth_transform(path)) is None:
            continue
        if (wkt := transform.crs.to_wkt()) not in coordinates_by_crs:
            coordinates_by_crs[wkt] = _reproject(WGS84, transform.crs, _wrap_longitudes(lon_lat))
        coordinates = coordinates_by_crs[wkt]
        pixels = transform.map_to_pixels(coordinates)
        for offset in _find_wraparound_offsets(transform):
            shifted = transform.map_to_pixels(coordinates + np.array([[offset], [0]]))
            is_inside = ((shifted.T >= 0) & (transform.upright_shape[::-1] > shifted.T)).all(1)
            pixels[:, is_inside] = shifted[:, is_inside]
        yield path, pixels[::-1]


def project_to_lon_lat(path: Path, pixels: np.ndarray) -> np.ndarray | None:
    """Map points [2, N], as (x, y) in a file's upright pixels, to longitudes and latitudes [2, N].

    Returns:
        None if the file is not georeferenced, or a point is outside the domain of its projection.
    """
    if (transform := _read_earth_transform(path)) is None:
        return None
    lon_lat = _reproject(transform.crs, WGS84, transform.map_to_crs(pixels))
    return None if np.isnan(lon_lat).any() else _wrap_longitudes(lon_lat)


def compute_footprints(rasters: Sequence[Raster]) -> np.ndarray:
    """Return the ground footprint of each raster's window.

    Returns:
        [N, 4, 2] (longitude, latitude) of the top-left, top-right, bottom-right and bottom-left
        corners; NaN without georeferencing. The first corner's longitude is in [-180, 180], and
        the others are continuous with it, so they may lie outside that range.
    """
    footprints = np.full((len(rasters), 4, 2), np.nan)
    corners_by_crs: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
    for index, raster in enumerate(rasters):
        if transform := _read_earth_transform(raster.path):
            corners = transform.map_to_crs(_list_corners(*raster.get_bounds()))
            corners_by_crs[transform.crs.to_wkt()][index] = corners
    for wkt, corners_by_index in corners_by_crs.items():
        lon_lat = _wrap_longitudes(_reproject(wkt, WGS84, np.hstack([*corners_by_index.values()])))
        footprints[list(corners_by_index)] = lon_lat.T.reshape(-1, 4, 2)
    footprints[..., 0] = np.unwrap(footprints[..., 0], period=360)
    return footprints


def compute_cell_size(raster: Raster, shape: tuple[int, int]) -> np.ndarray:
    """Return the [height, width], in file pixels, of one cell of a lattice of `shape`."""
    size = np.array(raster.get_size())
    return size // shape * (np.array(raster.get_bounds()[2:]) / size)


def build_route_feature(
    scene: Scene, cells: Sequence[int], properties: Mapping[str, Any]
) -> dict[str, Any] | None:
    """Build a GeoJSON Feature for the line through the centres of `cells`.

    Args:
        scene: The scene of the route.
        cells: Lattice cell indices, in visiting order.
        properties: Feature properties, in addition to the scene ID.

    Returns:
        A Feature whose geometry is a LineString, a Point for one cell, or a MultiLineString for a
        route that crosses the antimeridian. None if the scene is not georeferenced.
    """
    raster = scene.search
    if not isinstance(raster, Raster):
        return None
    centres = np.stack(np.divmod(np.asarray(cells), scene.shape[1]), 1) + 0.5
    y, x = (raster.get_bounds()[:2] + centres * compute_cell_size(raster, scene.shape)).T
    if (lon_lat := project_to_lon_lat(raster.path, np.stack([x, y]))) is None:
        return None
    return {
        "type": "Feature",
        "geometry": build_line_geometry(lon_lat),
        "properties": {"scene": scene.id, **properties},
    }


def build_line_geometry(lon_lat: np.ndarray) -> dict[str, Any]:
    """Return the GeoJSON Point, LineString or MultiLineString through the points [2, N]."""
    points = lon_lat.T.round(GEOJSON_DECIMALS).tolist()
    if len(points) == 1:
        return {"type": "Point", "coordinates": points[0]}
    lines = _split_at_antimeridian(points)
    if len(lines) == 1:
        return {"type": "LineString", "coordinates": lines[0]}
    return {"type": "MultiLineString", "coordinates": lines}


def _split_at_antimeridian(points: list[list[float]]) -> list[list[list[float]]]:
    """Cut a line into parts that do not cross longitude 180 (RFC 7946, section 3.1.9)."""
    lines = [[points[0]]]
    for start, end in pairwise(points):
        if abs(end[0] - start[0]) <= 180:
            lines[-1].append(end)
            continue
        boundary = 180.0 if start[0] > 0 else -180.0
        span = end[0] + 2 * boundary - start[0]
        fraction = (boundary - start[0]) / span if span else 0
        latitude = round(start[1] + fraction * (end[1] - start[1]), GEOJSON_DECIMALS)
        if start[0] != boundary:
            lines[-1].append([boundary, latitude])
        lines.append([end] if end[0] == -boundary else [[-boundary, latitude], end])
    return [line for line in lines if len(line) > 1] or [[[points[0][0], p[1]] for p in points]]


def _read_earth_transform(path: Path) -> Geotransform | None:
    """Return the file's geotransform, unless its CRS is a local one."""
    transform = read_header(path).geotransform
    is_on_earth = transform and (transform.crs.is_projected or transform.crs.is_geographic)
    return transform if is_on_earth else None


def _list_corners(top: int, left: int, height: int, width: int) -> np.ndarray:
    """Return [2, 4] as (x, y), clockwise from the top left."""
    right, bottom = left + width, top + height
    return np.array([[left, right, right, left], [top, top, bottom, bottom]], float)


def _find_wraparound_offsets(transform: Geotransform) -> list[float]:
    """Return the x offsets of any part of the image that lies beyond longitude +-180.

    Reprojection returns x within one period of the globe, but a file's x may continue past it, as
    with longitudes 0..360 or Web Mercator across the antimeridian.
    """
    corners = transform.map_to_crs(_list_corners(0, 0, *transform.upright_shape))
    lon_lat = _wrap_longitudes(_reproject(transform.crs, WGS84, corners))
    offsets = corners[0] - _reproject(WGS84, transform.crs, lon_lat)[0]
    return offsets[np.abs(offsets) > np.ptp(corners[0]) / 2].tolist()


def _wrap_longitudes(lon_lat: np.ndarray) -> np.ndarray:
    """Return [2, N] with longitudes in [-180, 180]. Values in that range are unchanged."""
    longitudes = np.where(np.abs(lon_lat[0]) > 180, (lon_lat[0] + 180) % 360 - 180, lon_lat[0])
    return np.stack([longitudes, lon_lat[1]])


def _reproject(source_crs: Any, target_crs: Any, points: np.ndarray) -> np.ndarray:
    """Reproject [2, N]. A point outside the domain of a projection becomes NaN."""
    from rasterio._err import CPLE_BaseError
    from rasterio.warp import transform

    try:
        projected = np.array(transform(source_crs, target_crs, *points))
        return np.where(np.isfinite(projected), projected, np.nan)
    except CPLE_BaseError:  # one bad point fails the whole batch, so bisect
        if points.shape[1] == 1:
            return np.full((2, 1), np.nan)
        halves = np.array_split(points, 2, 1)
        return np.hstack([_reproject(source_crs, target_crs, half) for half in halves])

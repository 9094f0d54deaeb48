"""The mapping between a file's upright pixels and the coordinates of its CRS."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from agl_env.data.io.orientation import Orientation

_MAX_AFFINE_ERROR = 0.5  # px; control points that an affine fits worse get GDAL's polynomial


@dataclass(frozen=True, eq=False)
class Geotransform:
    """A file's georeferencing.

    Attributes:
        crs: The rasterio CRS.
        orientation: The orientation that is nearest to north-up.
        upright_shape: Height and width of the upright image.
        affine: [3, 3] matrix from upright pixels (x, y, 1) to CRS coordinates.
        is_fitted: Whether `affine` was fitted to ground control points.
        control_points: Ground control points in upright pixels, if `affine` does not fit them.
    """

    crs: Any
    orientation: Orientation
    upright_shape: tuple[int, int]
    affine: np.ndarray
    is_fitted: bool = False
    control_points: tuple[Any, ...] = ()

    def map_to_crs(self, pixels: np.ndarray) -> np.ndarray:
        """Map upright pixels [2, N] as (x, y) to CRS coordinates [2, N]."""
        if not self.control_points:
            return _apply_affine(self.affine, pixels)
        with self._open_transformer() as transformer:
            return np.array(transformer.xy(pixels[1], pixels[0], offset="ul"))

    def map_to_pixels(self, coordinates: np.ndarray) -> np.ndarray:
        """Map CRS coordinates [2, N] to upright pixels [2, N] as (x, y). NaN stays NaN."""
        pixels = _apply_affine(np.linalg.inv(self.affine), coordinates)
        if self.control_points:
            # Far from its control points a polynomial can fold back into the image.
            is_near = (np.abs(pixels.T / self.upright_shape[::-1] - 0.5) < 1).all(1)
            if is_near.any():
                with self._open_transformer() as transformer:
                    pixels[::-1, is_near] = transformer.rowcol(
                        *coordinates[:, is_near], op=np.positive
                    )
        return pixels

    def _open_transformer(self) -> Any:
        from rasterio.transform import GCPTransformer

        return GCPTransformer(self.control_points)


def read_geotransform(dataset: Any) -> Geotransform | None:
    """Return a rasterio dataset's georeferencing, from its affine or its control points.

    Returns None without a CRS: GDAL reports a missing transform as the identity, and a crop of a
    plain image has a translation of it. Both would be mistaken for south-up.
    """
    transform = dataset.transform
    if not dataset.crs or transform.is_identity or transform.is_degenerate:
        points, crs = dataset.gcps
        return _fit_control_points(points, crs, dataset.shape)
    return _build_geotransform(dataset.crs, np.reshape(tuple(transform), (3, 3)), dataset.shape)


def _build_geotransform(crs: Any, affine: np.ndarray, shape: tuple[int, int]) -> Geotransform:
    """Convert a stored affine and shape to their upright equivalents."""
    orientation = Orientation.from_affine(affine)
    shape = orientation.orient_shape(shape)
    return Geotransform(crs, orientation, shape, affine @ orientation.build_matrix(shape))


def _fit_control_points(points: list[Any], crs: Any, shape: tuple[int, int]) -> Geotransform | None:
    from rasterio.control import GroundControlPoint

    if not crs or len(points) < 3:
        return None
    pixels = np.array([(point.col, point.row, 1) for point in points], float).T
    coordinates = np.array([(point.x, point.y) for point in points], float).T
    if not np.isfinite(pixels).all() or not np.isfinite(coordinates).all():
        return None
    if crs.is_geographic:  # keep longitudes continuous across the antimeridian
        coordinates[0] = np.unwrap(coordinates[0], period=360)
    if any(np.linalg.matrix_rank(xy - xy[:, :1]) < 2 for xy in (pixels[:2], coordinates)):
        return None  # collinear points determine no mapping
    affine = np.vstack([np.linalg.lstsq(pixels.T, coordinates.T)[0].T, (0, 0, 1)])
    fit = replace(_build_geotransform(crs, affine, shape), is_fitted=True)
    pixels = np.linalg.solve(fit.orientation.build_matrix(fit.upright_shape), pixels)[:2]
    if np.abs(fit.map_to_pixels(coordinates) - pixels).max() <= _MAX_AFFINE_ERROR:
        return fit
    upright_points = tuple(
        GroundControlPoint(row, column, x, y)
        for column, row, x, y in np.vstack([pixels, coordinates]).T.tolist()
    )
    return replace(fit, control_points=upright_points)


def _apply_affine(affine: np.ndarray, points: np.ndarray) -> np.ndarray:
    return affine[:2, :2] @ points + affine[:2, 2:]

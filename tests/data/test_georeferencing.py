"""Routes, cue positions and footprints under every supported kind of georeferencing."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from rasterio.control import GroundControlPoint
from rasterio.transform import Affine

from agl_env.data.georeferencing import (
    build_route_feature,
    compute_footprints,
    is_georeferenced,
    project_to_pixels,
)
from agl_env.data.raster import Raster
from agl_env.data.scene import Scene
from layouts import NORTH_UP, make_noise_image, write_geotiff, write_image

RGB = make_noise_image(0, 40, 60)
MERCATOR_EDGE = 20_037_508.342789244  # x at longitude 180, in metres


def build_geometry(path, cells=(0, 1, 6, 24)):
    return build_route_feature(Scene("a", (5, 5), Raster(path)), cells, {})["geometry"]


def locate_points(path, lon_lat):
    """Return [N, 2] as (y, x) for points [N, 2]."""
    return dict(project_to_pixels([path], np.array(lon_lat, float).T))[path].T


def write_geographic(path, west, north=50):
    """Write RGB with pixels of 0.01 degrees."""
    transform = Affine(0.01, 0, west, 0, -0.01, north)
    return write_geotiff(path, RGB, crs="EPSG:4326", transform=transform)


def write_control_points(path, pixels, pixel_to_crs, crs="EPSG:32632", count=2):
    """Write `pixels` with a count x count lattice of control points."""
    rows, columns = (np.linspace(0, side, count) for side in pixels.shape[:2])
    points = [GroundControlPoint(y, x, *pixel_to_crs(x, y)) for y in rows for x in columns]
    return write_geotiff(path, pixels, crs=crs, transform=None, gcps=points)


@pytest.mark.parametrize("uses_control_points", [False, True])
@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("rotation_count", range(4))
def test_stored_orientation_changes_neither_pixels_nor_routes(
    tmp_path, rotation_count, is_mirrored, uses_control_points
):
    pixels, transform = RGB, NORTH_UP
    if is_mirrored:
        pixels, transform = pixels[:, ::-1], transform @ Affine(-1, 0, 60, 0, 1, 0)
    for _ in range(rotation_count):
        pixels, transform = np.rot90(pixels), transform @ Affine(0, -1, pixels.shape[1], 1, 0, 0)
    if uses_control_points:
        path = write_control_points(tmp_path / "a.tif", pixels, lambda x, y: transform @ (x, y))
    else:
        path = write_geotiff(tmp_path / "a.tif", pixels, transform=transform)
    assert_array_equal(Raster(path).read(), RGB)
    assert_array_equal(Raster(path, (5, 10, 20, 30)).read(), RGB[5:25, 10:40])
    expected = build_geometry(write_geotiff(tmp_path / "north_up.tif", RGB))
    assert build_geometry(path) == expected
    assert_allclose(locate_points(path, expected["coordinates"][:1]), [(4, 6)], atol=0.02)


@pytest.mark.parametrize(("degrees", "rotation_count"), [(30, 0), (60, -1), (-100, 1)])
def test_oblique_transform_is_rotated_by_the_nearest_right_angle(tmp_path, degrees, rotation_count):
    path = write_geotiff(tmp_path / "a.tif", RGB, transform=NORTH_UP @ Affine.rotation(degrees))
    assert_array_equal(Raster(path).read(), np.rot90(RGB, rotation_count))


def test_control_points_that_no_affine_fits_use_a_polynomial(tmp_path):
    def pixel_to_crs(x, y):
        return 9 + x / 100 + (y - 20) ** 2 / 20_000, 50 - y / 100

    path = write_control_points(tmp_path / "a.tif", RGB, pixel_to_crs, "EPSG:4326", count=4)
    assert_allclose(build_geometry(path, [12])["coordinates"], pixel_to_crs(30, 20), atol=1e-6)
    pixels = locate_points(path, [pixel_to_crs(30, 20), (100, 0)])
    assert_allclose(pixels[0], (20, 30), atol=0.01)
    assert pixels[1, 1] > 60


def test_collinear_control_points_are_not_georeferencing(tmp_path):
    assert not is_georeferenced(write_control_points(tmp_path / "a.tif", RGB, lambda x, y: (x, x)))


def test_longitudes_from_0_to_360_are_wrapped(tmp_path):
    path = write_geographic(tmp_path / "a.tif", west=270)
    assert build_geometry(path, [0])["coordinates"] == [-89.94, 49.96]
    assert_allclose(locate_points(path, [(-89.94, 49.96)]), [(4, 6)])


@pytest.mark.parametrize("west", [179.7, -180.3])
def test_route_is_cut_at_the_antimeridian(tmp_path, west):
    geometry = build_geometry(write_geographic(tmp_path / "a.tif", west), [1, 13, 11])
    assert geometry["type"] == "MultiLineString"
    assert geometry["coordinates"] == [
        [[179.88, 49.96], [180, 49.88]],
        [[-180, 49.88], [-179.88, 49.8], [-180, 49.8]],
        [[180, 49.8], [179.88, 49.8]],
    ]


def test_route_that_ends_on_the_antimeridian_has_no_single_point_part(tmp_path):
    geometry = build_geometry(write_geographic(tmp_path / "a.tif", 179.7), [3, 2])
    assert geometry == {"type": "LineString", "coordinates": [[-179.88, 49.96], [-180, 49.96]]}


@pytest.mark.parametrize("kind", ["geographic", "mercator", "control_points"])
def test_points_on_both_sides_of_the_antimeridian_are_located(tmp_path, kind):
    path = tmp_path / "a.tif"
    if kind == "geographic":
        write_geographic(path, 179.7, north=0.2)
    elif kind == "mercator":
        step = MERCATOR_EDGE / 18_000
        transform = Affine(step, 0, MERCATOR_EDGE - 30 * step, 0, -step, 20 * step)
        write_geotiff(path, RGB, crs="EPSG:3857", transform=transform)
    else:
        write_control_points(
            path, RGB, lambda x, y: ((359.7 + x / 100) % 360 - 180, 0.2 - y / 100), "EPSG:4326"
        )
    assert_allclose(locate_points(path, [(179.9, 0), (-179.9, 0)]), [(20, 20), (20, 40)])


def test_footprints_follow_the_window_and_are_continuous(tmp_path):
    path = write_geographic(tmp_path / "a.tif", 179.7)
    plain = write_image(tmp_path / "plain.png", RGB)
    footprints = compute_footprints([Raster(path, (10, 20, 10, 20)), Raster(plain)])
    assert_allclose(footprints[0], [(179.9, 49.9), (180.1, 49.9), (180.1, 49.8), (179.9, 49.8)])
    assert np.isnan(footprints[1]).all()


@pytest.mark.parametrize("variable", ["PROJ_LIB", "PROJ_DATA"])
def test_proj_database_of_another_installation_is_ignored(tmp_path, variable):
    with closing(sqlite3.connect(tmp_path / "proj.db")) as database:
        database.execute("CREATE TABLE metadata (key TEXT, value TEXT)")
    path = write_geotiff(tmp_path / "a.tif", RGB)
    script = f"""
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from agl_env.data.georeferencing import Raster, compute_footprints
rasters = [Raster(Path({str(path)!r}))]
ThreadPoolExecutor().submit(rasters[0].read).result()
print(compute_footprints(rasters)[0, 0].round(4).tolist())
"""
    environment = os.environ | {variable: str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=False
    )
    assert (result.stdout, result.stderr) == ("[9.0, 45.1535]\n", "")

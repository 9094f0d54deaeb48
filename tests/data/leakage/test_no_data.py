import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from rasterio.warp import transform
from scipy import ndimage

import layouts
from agl_env.data.datasets.catalog import open_dataset
from agl_env.data.georeferencing import build_route_feature
from agl_env.data.leakage.no_data import crop_raster, find_valid_window
from agl_env.data.leakage.scan import measure_border_fractions
from agl_env.data.raster import Raster
from agl_env.data.scene import extract_patches
from layouts import make_terrain_image, write_geotiff, write_image


def rotate_image(pixels, angle, fill=(0, 0, 0)):
    image = Image.fromarray(pixels)
    return np.array(image.rotate(angle, Image.Resampling.BILINEAR, expand=True, fillcolor=fill))


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
@pytest.mark.parametrize("fill", [(0, 0, 0), (255, 255, 255), (128, 128, 255)])
@pytest.mark.parametrize("angle", [3, 12])
def test_rotation_border_is_cropped_to_the_inner_rectangle(tmp_path, angle, fill, suffix):
    pixels = rotate_image(make_terrain_image(0, 400), angle, fill)
    (scene,) = open_dataset(write_image(tmp_path / f"a{suffix}", pixels)).scenes("all", 5)
    top, left, height, width = scene.search.get_bounds()
    assert not (pixels[top : top + height, left : left + width] == fill).all(2).any()
    inscribed_side = 400 / (np.cos(np.radians(angle)) + np.sin(np.radians(angle)))
    assert height * width > 0.85 * inscribed_side**2
    assert scene.id == "a"


def test_dark_and_bright_objects_at_the_edge_are_not_a_border(tmp_path):
    pixels = make_terrain_image(0, 200)
    pixels[:20, :20], pixels[80:95, :10], pixels[60:140, 60:140] = 255, 0, 0
    path = write_image(tmp_path / "a.png", pixels)
    assert open_dataset(path).scenes("all", 5)[0].search == Raster(path)


def test_declared_no_data_is_cropped_from_a_tile_and_routes_stay_on_the_same_ground(tmp_path):
    pixels = make_terrain_image(0, 100, 200).astype(np.float32)
    pixels[:28, 100:] = np.nan
    scene = open_dataset(write_geotiff(tmp_path / "a.tif", pixels), scene_size=100).scenes(
        "all", 5
    )[1]
    assert scene.id == "a@y0x100"
    assert_array_equal(scene.search.read(), pixels[30:, 100:])
    expected = transform("EPSG:32632", "EPSG:4326", [500_000 + 110], [5_000_000 - 37])
    coordinates = build_route_feature(scene, [0], {})["geometry"]["coordinates"]
    assert_allclose(coordinates, np.ravel(expected), rtol=0, atol=1e-7)


def test_crop_window_is_scaled_for_a_downsampled_raster(tmp_path):
    raster = Raster(write_image(tmp_path / "a.png", make_terrain_image(0)), (8, 0, 80, 80), 40)
    assert crop_raster(raster, (5, 10, 20, 30)).window == (18, 20, 40, 60)


@given(st.sets(st.tuples(st.integers(0, 5), st.integers(0, 7)), max_size=3))
def test_valid_window_is_the_largest_free_rectangle(points):
    mask = np.zeros((6, 8), bool)
    for point in points:
        mask[point] = True
    is_blocked = ndimage.maximum_filter(mask, 3)
    largest_area = max(
        (bottom - top) * (right - left)
        for top, bottom, left, right in np.ndindex(6, 7, 8, 9)
        if top <= bottom and left <= right and not is_blocked[top:bottom, left:right].any()
    )
    top, left, height, width = find_valid_window(mask)
    assert height * width == largest_area
    assert not is_blocked[top : top + height, left : left + width].any()


def test_benchmark_keeps_its_border_and_reports_the_fraction(tmp_path):
    pixels = make_terrain_image(0, 40)
    pixels[:10] = 255
    write_image(layouts.write_masa_release(tmp_path) / "mass_buildings/test/sat/9_15.tiff", pixels)
    scenes = open_dataset(tmp_path).scenes("test", 5)
    assert_array_equal(scenes[1].search.read(), pixels)
    assert measure_border_fractions(scenes) == [0, 0.25]


def test_patch_brightness_does_not_reveal_the_position_in_a_rotated_scene(tmp_path):
    for seed in range(8):
        write_image(tmp_path / f"{seed}.png", rotate_image(make_terrain_image(seed, 200), 12))
    scenes = open_dataset(tmp_path).scenes("all", 5)
    brightness = [extract_patches(scene.search.read(), (5, 5)).mean((1, 2, 3)) for scene in scenes]
    assert np.ptp(np.mean(brightness, 0)) < 12

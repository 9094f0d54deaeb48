"""Scaling of 16-bit and floating-point imagery to 8 bits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from agl_env.data.io import scaling
from agl_env.data.raster import Raster
from layouts import make_noise_image, write_geotiff

RGB = make_noise_image(0, 40, 60)
RAMP = np.linspace(0, 1, 60)[None, :, None] * np.ones((40, 1, 3))


def read_back(tmp_path, pixels, **options):
    return Raster(write_geotiff(tmp_path / "a.tif", pixels, **options)).read()


@pytest.mark.parametrize("dtype", [np.uint16, np.int16, np.float32])
def test_wide_range_gets_one_stretch_per_scene(tmp_path, dtype):
    image = read_back(tmp_path, (300 + 3700 * RAMP).astype(dtype))
    assert_allclose(image, 255 * RAMP, atol=1)


@pytest.mark.parametrize("maximum", [1e-39, 1e-12, 1e-4, 0.04, 0.25, 20])
def test_dim_float_data_is_stretched_to_full_contrast(tmp_path, maximum):
    image = read_back(tmp_path, ((0.1 + 0.9 * RAMP) * maximum).astype(np.float32))
    assert_allclose(image, 255 * RAMP, atol=1)


@pytest.mark.parametrize("divisor", [1, 255])
def test_dark_8_bit_image_stored_as_float_is_not_stretched(tmp_path, divisor):
    assert_array_equal(read_back(tmp_path, (RGB // 8 / divisor).astype(np.float32)), RGB // 8)


def test_dark_tile_of_a_bright_reflectance_file_is_not_stretched(tmp_path):
    pixels = np.vstack([RAMP * 0.04, RAMP, RAMP])
    path = write_geotiff(tmp_path / "a.tif", pixels)
    assert_array_equal(Raster(path, (0, 0, 40, 60)).read(), (RAMP * 0.04 * 255).round())


@pytest.mark.parametrize("row_count", [2, 30])
@pytest.mark.parametrize(
    ("pixels", "fill", "expected_fill"),
    [
        (RGB.astype(np.uint16) * 8 + 5000, 0, 0),
        (RGB.astype(np.uint16) * 8, 65535, 255),
        (RGB.astype(np.uint16), 65535, 255),
        (RGB.astype(np.int16) * 8, 32767, 255),
        (RGB.astype(np.int16) * 2, -999, 0),
        (RGB.astype(np.uint32) * 8, 2**32 - 1, 255),
        (RGB / 255, -1, 0),
        (RGB / 7001, 1, 255),
    ],
)
def test_undeclared_border_does_not_change_the_contrast(
    tmp_path, pixels, fill, expected_fill, row_count
):
    expected = read_back(tmp_path, pixels[row_count:])
    pixels = pixels.copy()
    pixels[:row_count] = fill
    image = read_back(tmp_path, pixels)
    assert_array_equal(image[row_count:], expected)
    assert (image[:row_count] == expected_fill).all()


def test_thin_border_of_a_large_file_is_excluded_from_its_edge_tiles(tmp_path):
    pixels = make_noise_image(0, 64, 4000).astype(np.uint16) * 8
    expected = read_back(tmp_path, pixels[:, -64:-2])
    pixels[:, -2:] = 65535
    path = write_geotiff(tmp_path / "wide.tif", pixels)
    assert_array_equal(Raster(path, (0, 3936, 64, 64)).read()[:, :-2], expected)


def test_white_of_a_widened_8_bit_image_is_not_a_fill_value(tmp_path):
    pixels = RGB // 4
    pixels[:10] = 255
    assert_array_equal(read_back(tmp_path, pixels.astype(np.uint16) * 257), pixels)


@pytest.mark.parametrize(
    ("marker", "nodata"),
    [(np.nan, None), (np.inf, None), (-9999, None), (7e4, 7e4), (np.finfo("f4").max, 3.40282e38)],
)
def test_missing_values_are_black_and_do_not_affect_other_pixels(tmp_path, marker, nodata):
    pixels = RGB.astype(np.float32)
    pixels[:10] = marker
    image = read_back(tmp_path, pixels, nodata=nodata)
    assert not image[:10].any()
    assert_array_equal(image[10:], RGB[10:])


def test_profile_of_a_large_file_is_reused_from_the_disk_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(scaling, "MIN_STORED_PROFILE_PIXELS", 0)
    pixels = RGB.astype(np.uint16) * 8
    pixels[:10] = 65535
    first, second = (write_geotiff(tmp_path / name, pixels) for name in ("a.tif", "b.tif"))
    digest = Raster(first).digest()
    monkeypatch.delattr(scaling, "_sample_channels")
    assert scaling.read_value_profile(second, (1, 2, 3)).fill_values == (65535,)
    assert Raster(second).digest() == digest

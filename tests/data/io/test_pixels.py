"""Palettes, greyscale, alpha bands, masks and no-data values."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from agl_env.data.raster import Raster
from layouts import make_noise_image, write_geotiff, write_image

RGB = make_noise_image(0, 40, 60)
GREY = RGB[..., :1]
RGBA_TAGS = "red green blue alpha"
ALPHA = np.where(np.indices((40, 60))[0] < 10, 0, 255).astype(np.uint8)
MASKED_RGB = RGB * (ALPHA > 0)[..., None]


def read_back(tmp_path, pixels, **options):
    return Raster(write_geotiff(tmp_path / "a.tif", pixels, **options)).read()


def test_greyscale_is_repeated_in_three_channels(tmp_path):
    assert_array_equal(read_back(tmp_path, GREY), GREY.repeat(3, 2))
    with_alpha = write_image(tmp_path / "a.png", np.dstack([GREY, np.full_like(GREY, 255)]))
    assert_array_equal(Raster(with_alpha).read(), GREY.repeat(3, 2))
    assert Raster(write_image(tmp_path / "a.jpg", GREY[..., 0])).read().shape == RGB.shape


def test_white_is_zero_greyscale_is_inverted(tmp_path):
    assert_array_equal(read_back(tmp_path, GREY, photometric="MINISWHITE"), 255 - GREY.repeat(3, 2))


def test_4_bit_greyscale_is_expanded_to_8_bits(tmp_path):
    path = write_geotiff(tmp_path / "a.png", GREY // 16, driver="PNG", nbits=4)
    assert_array_equal(Raster(path).read(), GREY.repeat(3, 2) // 16 * 17)


def test_palette_indices_become_colours(tmp_path):
    indices, colours = GREY % 2, np.array([(200, 10, 20), (30, 40, 250)])
    colormap = {index: (*colour, 255) for index, colour in enumerate(colours.tolist())}
    assert_array_equal(read_back(tmp_path, indices, colormap=colormap), colours[indices[..., 0]])


def test_bgr_tags_reorder_the_bands(tmp_path):
    assert_array_equal(read_back(tmp_path, RGB[..., ::-1], roles="blue green red"), RGB)


def test_transparent_colour_masks_only_exact_matches(tmp_path):
    pixels = RGB.copy()
    pixels[:5], pixels[5:10] = (128, 0, 7), 128
    path = write_image(tmp_path / "a.png", pixels, transparency=(128, 0, 7))
    pixels[:5] = 0
    assert_array_equal(Raster(path).read(), pixels)


def test_nodata_zero_keeps_pure_red(tmp_path):
    pixels = RGB.copy()
    pixels[:10], pixels[10:20] = (255, 0, 0), 0
    assert_array_equal(read_back(tmp_path, pixels, nodata=0), pixels)


@pytest.mark.parametrize("nodata", [None, 0])
@pytest.mark.parametrize("water_row_count", [10, 40])
def test_near_infrared_tagged_as_alpha_masks_nothing(tmp_path, nodata, water_row_count):
    infrared = make_noise_image(1, 40, 60)[..., :1]
    infrared[:water_row_count] = 0
    pixels = np.dstack([RGB, infrared])
    assert_array_equal(read_back(tmp_path, pixels, roles=RGBA_TAGS, nodata=nodata), RGB)


def test_downsampling_keeps_water_that_is_zero_in_near_infrared(tmp_path):
    pixels = np.dstack([RGB, make_noise_image(1, 40, 60)[..., 0] // 2 + 1])
    pixels[:16, :, 3] = 0
    path = write_geotiff(tmp_path / "a.tif", pixels.repeat(2, 0).repeat(2, 1), roles=RGBA_TAGS)
    assert_array_equal(Raster(path, max_side=60).read(), RGB)


@pytest.mark.parametrize(("dtype", "opaque"), [(np.uint8, 255), (np.float32, 1), (np.int16, 32767)])
def test_transparent_pixels_are_black(tmp_path, dtype, opaque):
    pixels = np.dstack([RGB, ALPHA // 255 * dtype(opaque)]).astype(dtype)
    assert_array_equal(read_back(tmp_path, pixels, roles=RGBA_TAGS), MASKED_RGB)


def test_internally_masked_pixels_are_black(tmp_path):
    assert_array_equal(read_back(tmp_path, RGB, mask=ALPHA), MASKED_RGB)
    with_infrared = np.dstack([RGB, GREY])
    assert_array_equal(read_back(tmp_path, with_infrared, roles=RGBA_TAGS, mask=ALPHA), MASKED_RGB)


@pytest.mark.parametrize("is_true_alpha", [True, False])
def test_window_interprets_alpha_as_the_whole_file_does(tmp_path, is_true_alpha):
    pixels = make_noise_image(0, 600, 64)
    fourth_band = np.full((600, 64), 255, np.uint8) if is_true_alpha else pixels[..., 0].copy()
    fourth_band[:300] = 0  # more than one chunk
    path = write_geotiff(tmp_path / "a #1?.tif", np.dstack([pixels, fourth_band]), roles=RGBA_TAGS)
    expected = pixels * (fourth_band > 0)[..., None] if is_true_alpha else pixels
    assert_array_equal(Raster(path, (200, 0, 200, 64)).read(), expected[200:400])

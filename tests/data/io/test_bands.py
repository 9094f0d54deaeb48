"""Default band selection and the `bands` setting."""

import numpy as np
import pytest
import rasterio
from numpy.testing import assert_array_equal

from agl_env.data.io.bands import validate_bands
from agl_env.data.raster import Raster
from agl_env.errors import AGLError
from layouts import make_noise_image, write_geotiff, write_image

STACK = np.dstack([make_noise_image(seed, 20, 30) for seed in range(4)])  # 12 distinct bands


def write_named_bands(path, descriptions, dtype=np.uint16):
    write_geotiff(path, STACK[..., : len(descriptions)].astype(dtype))
    with rasterio.open(path, "r+") as dataset:
        dataset.descriptions = descriptions
    return path


def select_bands(*numbers):
    return STACK[..., np.array(numbers) - 1]


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(
    ("descriptions", "expected"),
    [
        ("Blue,Green,Red,NIR", (3, 2, 1)),
        ("B,G,R", (3, 2, 1)),
        ("Red Edge,Near Infra-Red,Blue (490 nm),Band 4: green,RED", (5, 4, 3)),
        ("coastal_blue,blue,green_i,green,yellow,red,rededge,nir", (6, 4, 2)),
        ("B02,B03,B04,B08", (3, 2, 1)),
        ("B1,B2,B3,B4,B5,B6,B7,B8,B8A", (4, 3, 2)),
        ("SR_B1,SR_B2,SR_B3,SR_B4,SR_B5,ST_B10", (4, 3, 2)),
        ("b1,b2,b3,b4,b5", (1, 2, 3)),
    ],
)
def test_band_descriptions_select_the_colours(tmp_path, descriptions, expected, dtype):
    path = write_named_bands(tmp_path / "a.tif", descriptions.split(","), dtype)
    assert_array_equal(Raster(path).read(), select_bands(*expected))


def test_eight_unnamed_bands_are_read_in_worldview_order(tmp_path, caplog):
    path = write_geotiff(tmp_path / "a.tif", STACK[..., :8].astype(np.uint16))
    assert_array_equal(Raster(path).read(), select_bands(5, 3, 2))
    assert "reading bands 5, 3, 2 as red, green, blue (8 unnamed bands" in caplog.text


def test_green_replaces_a_missing_blue_band_and_is_logged_once(tmp_path, caplog):
    for name in ("a.tif", "b.tif"):
        path = write_named_bands(tmp_path / name, ["Green", "Red", "NIR", "SWIR"])
        assert_array_equal(Raster(path).read(), select_bands(2, 1, 1))
    assert caplog.text.count("reading bands 2, 1, 1 as red, green, blue (there is no blue") == 1


def test_four_unnamed_bands_log_the_assumed_order(tmp_path, caplog):
    path = write_geotiff(tmp_path / "a.tif", STACK[..., :4].astype(np.uint16))
    assert_array_equal(Raster(path).read(), select_bands(1, 2, 3))
    assert "reading bands 1, 2, 3 as red, green, blue (4 bands without colour names" in caplog.text


@pytest.mark.parametrize("bands", [(4, 1, 2), (2,)])
def test_bands_setting_overrides_the_default_without_a_warning(tmp_path, caplog, bands):
    path = write_geotiff(tmp_path / "a.tif", STACK[..., :8])
    expected = select_bands(*np.resize(bands, 3))
    assert_array_equal(Raster(path, bands=bands).read(), expected)
    assert not caplog.text


def test_windows_with_different_bands_do_not_share_cached_chunks(tmp_path):
    path = write_geotiff(tmp_path / "a.tif", STACK[..., :5])
    for bands in ((1, 2, 3), (5, 4, 3)):
        image = Raster(path, (0, 0, 10, 10), bands=bands).read()
        assert_array_equal(image, select_bands(*bands)[:10, :10])


def test_selected_band_that_is_tagged_as_alpha_masks_nothing(tmp_path):
    pixels = STACK[..., :4].copy()
    pixels[:15, :, 3], pixels[15:, :, 3] = 255, 0
    path = write_geotiff(tmp_path / "a.tif", pixels, roles="red green blue alpha")
    assert_array_equal(Raster(path, bands=(4, 1, 2)).read(), pixels[..., [3, 0, 1]])


def test_bands_setting_reorders_jpeg_channels(tmp_path):
    path = write_image(tmp_path / "a.jpg", select_bands(1, 2, 3))
    assert_array_equal(Raster(path, bands=(3, 2, 1)).read(), Raster(path).read()[..., ::-1])


def test_band_that_the_file_lacks_is_rejected(tmp_path):
    path = write_geotiff(tmp_path / "a.tif", STACK[..., :4])
    with pytest.raises(AGLError, match=r"bands must be in \[1, 4\] for .*a\.tif, got \[5, 3, 2\]"):
        Raster(path, bands=(5, 3, 2)).read()


@pytest.mark.parametrize("bands", [(), (1, 2), (0, 1, 2), (1.5,), "rgb", (1, 2, 3, 4)])
def test_malformed_bands_setting_is_rejected(bands):
    with pytest.raises(AGLError, match="bands must be 3 band numbers"):
        validate_bands(bands)

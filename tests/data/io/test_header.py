"""Size limits, unsupported layouts, and files that must not be opened."""

import os
import struct
from pathlib import Path

import numpy as np
import pytest
import rasterio
from PIL import Image
from rasterio.env import get_gdal_config

from agl_env.data.datasets.catalog import open_dataset
from agl_env.data.io.decoders import open_gdal
from agl_env.data.io.header import read_header
from agl_env.data.raster import Raster
from agl_env.errors import AGLError
from layouts import NORTH_UP, make_noise_image, write_geotiff, write_image

RGB = make_noise_image(0, 40, 60)


def write_vrt(path, source_path, height, width):
    bands = "".join(
        f'<VRTRasterBand dataType="Byte" band="{band}"><SimpleSource><SourceFilename>{source_path}'
        f"</SourceFilename><SourceBand>{band}</SourceBand></SimpleSource></VRTRasterBand>"
        for band in (1, 2, 3)
    )
    path.write_text(
        f'<VRTDataset rasterXSize="{width}" rasterYSize="{height}">{bands}</VRTDataset>'
    )
    return path


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif"])
@pytest.mark.parametrize("fraction", [0, 0.5])
def test_truncated_file_raises_an_error_that_names_it(tmp_path, suffix, fraction):
    path = write_image(tmp_path / f"broken.{suffix}", make_noise_image(0, 100))
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
    with pytest.raises(AGLError, match=rf"^\S*broken\.{suffix} is damaged[^\n]*$"):
        Raster(path).read()


def test_jpeg_2000_in_ycbcr_is_rejected(tmp_path):
    Image.fromarray(RGB).convert("YCbCr").save(tmp_path / "a.jp2")
    with pytest.raises(AGLError, match="YCbCr; save it as RGB"):
        Raster(tmp_path / "a.jp2").read()


@pytest.mark.parametrize(
    ("side", "block_options", "message"),
    [
        (200_000, {"tiled": True, "blockxsize": 4096, "blockysize": 4096}, "limit of 65,536"),
        (60_000, {"blockysize": 30_000, "compress": "deflate"}, "limit of 64 MB"),
    ],
)
def test_small_tiff_that_declares_a_huge_image_is_rejected(tmp_path, side, block_options, message):
    path = tmp_path / "huge.tif"
    profile = {"height": side, "width": side, "count": 3, "dtype": "uint8", "transform": NORTH_UP}
    rasterio.open(path, "w", sparse_ok=True, bigtiff="yes", **profile, **block_options).close()
    assert path.stat().st_size < 100_000
    with pytest.raises(AGLError, match=message):
        open_dataset(path).scenes("all", 5)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [11_000, 20_000])  # below and above Pillow's own limit
def test_jpeg_that_declares_too_many_pixels_is_rejected(tmp_path, side):
    path = write_image(tmp_path / "a.jpg", RGB)
    actual, declared = (struct.pack(">BHH", 8, *size) for size in (RGB.shape[:2], (side, side)))
    path.write_bytes(path.read_bytes().replace(actual, declared))
    with pytest.raises(AGLError, match=r"a\.jpg is .*over the limit of 100,000,000 px.*COG"):
        Raster(path).read()


def test_vrt_with_a_tiff_suffix_is_rejected(tmp_path):
    source_path = write_geotiff(tmp_path / "other.tif", RGB)
    with pytest.raises(AGLError, match="is not a TIFF"):
        Raster(write_vrt(tmp_path / "link.tif", source_path, 40, 60)).read()


def test_overview_sidecar_is_not_read(tmp_path):
    source_path = write_geotiff(tmp_path / "other.tif", np.full((20, 30, 3), 9, np.uint8))
    path = write_geotiff(tmp_path / "a.tif", np.full((40, 60, 3), 200, np.uint8))
    write_vrt(tmp_path / "a.tif.ovr", source_path, 20, 30)
    assert (Raster(path, max_side=30).read() == 200).all()


def test_only_regular_local_files_are_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe.tif")
    with rasterio.MemoryFile(write_geotiff(tmp_path / "a.tif", RGB).read_bytes()) as memory_file:
        for path in (memory_file.name, "/vsicurl/a.tif", tmp_path / "pipe.tif"):
            with pytest.raises(AGLError, match="local"):
                Raster(Path(path)).read()
            with pytest.raises(AGLError, match=r"local|does not exist"):
                open_dataset(str(path)).scenes("all", 5)


def test_opening_a_file_does_not_change_the_gdal_cache_size(tmp_path):
    """The size is process-wide, so threads that each set and restore it would corrupt it."""
    size = get_gdal_config("GDAL_CACHEMAX")
    with open_gdal(write_geotiff(tmp_path / "a.tif", RGB)):
        assert get_gdal_config("GDAL_CACHEMAX") == size


def test_tiff_with_one_compressed_strip_is_one_chunk(tmp_path):
    pixels = make_noise_image(0, 2100, 8)
    path = write_geotiff(tmp_path / "a.tif", pixels, blockysize=2100, compress="deflate")
    assert read_header(path).chunk_shape == (2100, 8)

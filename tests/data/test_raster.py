"""Raster: windows, downsampling, concurrency and digests."""

import hashlib
import multiprocessing
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from PIL.ExifTags import Base
from rasterio.control import GroundControlPoint
from rasterio.transform import Affine

from agl_env.data import raster
from agl_env.data.datasets.catalog import open_dataset
from agl_env.data.raster import Raster
from agl_env.data.scene import extract_patches
from layouts import make_noise_image, write_geotiff, write_image

pytestmark = pytest.mark.filterwarnings("error::rasterio.errors.NotGeoreferencedWarning")

RGB = make_noise_image(0, 40, 60)
SOUTH_UP = Affine(1, 0, 500_000, 0, 1, 4_999_960)
EAST_FIRST = Affine(-1, 0, 500_060, 0, -1, 5_000_000)


def write_equivalent_files(directory):
    """Write RGB in each encoding that decodes to it exactly."""
    return [
        write_geotiff(directory / "north.tif", RGB),
        write_geotiff(directory / "south.tif", RGB[::-1], transform=SOUTH_UP),
        write_geotiff(directory / "east.tif", RGB[:, ::-1], transform=EAST_FIRST),
        write_geotiff(directory / "bgr.tif", RGB[..., ::-1], roles="blue green red"),
        write_image(directory / "plain.png", RGB),
        write_geotiff(directory / "narrow.tif", RGB.astype(np.uint16)),
        write_geotiff(directory / "wide.tif", RGB.astype(np.uint16) * 257),
        write_geotiff(directory / "wide.png", RGB.astype(np.uint16) * 256, driver="PNG"),
        write_geotiff(directory / "signed.tif", RGB.astype(np.int16)),
        write_geotiff(directory / "float.tif", RGB.astype(np.float32)),
        write_geotiff(directory / "reflectance.tif", RGB / 255),
    ]


def build_rotation_exif():
    exif = Image.Exif()
    exif[Base.Orientation] = 6
    return exif


def compute_format_1_digest(path):
    """Compute the digest that stored runs and cached features hold for a whole file."""
    file_digest = hashlib.sha256(path.read_bytes()).hexdigest()[:32]
    return hashlib.sha256(f"(1, '{file_digest}', None, 4096)".encode()).hexdigest()[:32]


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "bmp", "webp", "jp2"])
def test_plain_image_is_read_as_stored_without_a_warning(tmp_path, suffix):
    path = write_image(tmp_path / f"a.{suffix}", RGB, lossless=True)
    assert_array_equal(Raster(path).read(), np.asarray(Image.open(path)))


def test_crop_of_a_plain_image_is_not_flipped(tmp_path):
    """rasterio's `window_transform` gives such a crop a transform that looks south-up."""
    path = write_geotiff(tmp_path / "a.tif", RGB, crs=None, transform=Affine.translation(100, 200))
    assert_array_equal(Raster(path).read(), RGB)


def test_equivalent_encodings_decode_to_the_same_pixels(tmp_path):
    for path in write_equivalent_files(tmp_path):
        (scene,) = open_dataset(path).scenes("all", 5)
        assert_array_equal(scene.search.read(), RGB, path.name)
        assert_array_equal(Raster(path, (5, 10, 20, 30)).read(), RGB[5:25, 10:40], path.name)


@pytest.mark.parametrize("suffix", ["tif", "png", "jpg"])
def test_downsampling_averages_pixels(tmp_path, suffix):
    checkerboard = (np.indices((64, 64, 3))[:2].sum(0) % 2 * 200).astype(np.uint8)
    path = write_image(tmp_path / f"a.{suffix}", checkerboard)
    for window in (None, (0, 32, 32, 32)):
        image = Raster(path, window, max_side=16).read()
        assert image.shape == (16, 16, 3)
        assert_allclose(image, 100, atol=8)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_raster_keeps_no_file_handle_across_fork_or_pickle(tmp_path):
    pixels = make_noise_image(0, 128)
    path = write_geotiff(tmp_path / "a.tif", pixels, tiled=True, blockxsize=16, blockysize=16)
    rasters = [Raster(path, (top, 0, 16, 128)) for top in range(0, 128, 16)]
    rasters[0].read()
    if (handles := Path("/proc/self/fd")).exists():
        assert path not in [handle.resolve() for handle in handles.iterdir()]
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert_array_equal(np.vstack(pool.map(Raster.read, rasters)), pixels)
    assert pickle.loads(pickle.dumps(rasters[0])) == rasters[0]


@pytest.mark.parametrize("layout", ["a.jpg", "a.png", "strips", "tiles"])
def test_concurrent_windows_decode_each_pixel_once(tmp_path, monkeypatch, layout):
    pixels = make_noise_image(0, 80)
    if "." in layout:
        path = write_image(tmp_path / layout, pixels)
    else:
        block_options = {"tiled": layout == "tiles", "blockxsize": 16, "blockysize": 16}
        path = write_geotiff(tmp_path / "a.tif", pixels, **block_options)
    decode, sizes = raster._decode_window, []
    monkeypatch.setattr("agl_env.data.io.header.TARGET_CHUNK_SHAPE", (16, 32))
    monkeypatch.setattr(raster, "_decode_window", lambda *a: sizes.append(a[-1]) or decode(*a))
    tiles = [Raster(path, (20 * row, 20 * column, 20, 20)) for row, column in np.ndindex(4, 4)]
    with ThreadPoolExecutor(4) as pool:
        patches = list(pool.map(Raster.read, tiles))
    assert_array_equal(patches, extract_patches(np.asarray(Image.open(path)), (4, 4)))
    assert np.prod(sizes, axis=1).sum() == 80 * 80


def test_digest_depends_on_the_window_and_not_on_the_name(tmp_path):
    first, second = (write_image(tmp_path / name, RGB) for name in ("a.bmp", "b.bmp"))
    assert Raster(first).digest() == Raster(second).digest()
    assert Raster(first).digest() != Raster(first, (0, 0, 20, 20)).digest()


def test_digest_detects_an_edit_that_preserves_size_and_mtime(tmp_path):
    path = write_image(tmp_path / "a.bmp", RGB)
    digest, status = Raster(path).digest(), path.stat()
    write_image(path, RGB[::-1])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # as cp -p does
    assert path.stat().st_size == status.st_size
    assert Raster(path).digest() != digest


def test_files_that_need_no_correction_keep_their_stored_digest(tmp_path):
    for path in (
        *write_equivalent_files(tmp_path),
        write_image(tmp_path / "rotated.jpg", RGB, exif=build_rotation_exif()),
        write_geotiff(tmp_path / "11_bit.tif", RGB.astype(np.uint16) * 8),
        write_geotiff(tmp_path / "black_border.tif", np.vstack([RGB * 0, RGB + np.uint16(5000)])),
    ):
        assert Raster(path).digest() == compute_format_1_digest(path), path.name
        assert Raster(path, bands=Raster(path).get_bands()).digest() == Raster(path).digest()


def test_corrected_files_get_a_new_digest_and_keep_their_source_digest(tmp_path):
    bordered = RGB.astype(np.uint16) * 8
    bordered[:10] = 65535
    south_up_points = [GroundControlPoint(y, x, x, y) for x, y in ((0, 0), (60, 0), (0, 40))]
    for path in (
        write_geotiff(tmp_path / "border.tif", bordered),
        write_geotiff(tmp_path / "border.png", bordered, driver="PNG"),
        write_geotiff(tmp_path / "dim.tif", RGB / 7001),
        write_geotiff(tmp_path / "worldview.tif", np.dstack([RGB, RGB, RGB])[..., :8]),
        write_geotiff(tmp_path / "rotated.tif", RGB, transform=Affine(0, 1, 9, 1, 0, 9)),
        write_geotiff(tmp_path / "points.tif", RGB, transform=None, gcps=south_up_points),
        write_image(tmp_path / "exif.png", RGB, exif=build_rotation_exif()),
        write_image(tmp_path / "exif.webp", RGB, exif=build_rotation_exif()),
    ):
        stored_digest = compute_format_1_digest(path)
        assert Raster(path).digest() != stored_digest, path.name
        assert Raster(path).compute_source_digest() == stored_digest


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_digest_depends_on_the_bands(tmp_path, suffix):
    path = write_image(tmp_path / f"a.{suffix}", RGB)
    assert len({Raster(path, bands=bands).digest() for bands in (None, (3, 2, 1), (1,))}) == 3

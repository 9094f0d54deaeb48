import numpy as np
import pytest
from PIL import Image
from rasterio import Affine

from agl_env.data.scene import extract_patches
from agl_experiments.locate import orthophoto
from agl_experiments.locate.orthophoto import Orthophoto, measure_pixel_size
from layouts import write_geotiff, write_image
from locate_fixtures import make_ground


def test_cells_of_whole_pixels_are_exact_crops(tmp_path):
    write_image(tmp_path / "a.png", ground := make_ground(0))
    image = Orthophoto(tmp_path / "a.png", 5)
    assert np.array_equal([*map(image.read_patch, range(25))], extract_patches(ground, (5, 5)))


def test_a_cell_past_the_edge_is_black_there(tmp_path):
    write_image(tmp_path / "a.png", ground := make_ground(0)[:160])
    image = Orthophoto(tmp_path / "a.png", 5)
    patch = image.read_patch(11)
    assert image.shape == (3, 5) and np.array_equal(patch[:32], ground[128:, 64:128])
    assert not patch[32:].any()


def test_a_large_row_is_read_in_bounded_parts_and_only_once(tmp_path, monkeypatch):
    ground = Image.fromarray(make_ground(0)).resize((2001, 2001))
    write_geotiff(tmp_path / "a.tif", np.asarray(ground), tiled=True)
    windows, read = [], orthophoto.Raster.read
    monkeypatch.setattr(orthophoto, "MAX_READ_PIXELS", 300_000)
    monkeypatch.setattr(orthophoto.Raster, "read", lambda r: windows.append(r.window) or read(r))
    image = Orthophoto(tmp_path / "a.tif", 5)
    patches = [*map(image.read_patch, range(25))]
    expected = ground.resize((256, 256), box=(400.2, 1200.6, 800.4, 1600.8))
    assert np.abs(patches[16].astype(int) - expected).mean() < 1
    assert image.read_overview().shape == (1280, 1280, 3)
    areas = [height * width for *_, height, width in windows]
    assert max(areas) < 300_000 and sum(areas) < 1.02 * 2001**2


def test_cells_are_square_on_the_ground_where_pixels_are_not(tmp_path):
    transform = Affine(1e-5, 0, 10, 0, -1e-5, 60)
    write_geotiff(tmp_path / "a.tif", make_ground(0), crs="EPSG:4326", transform=transform)
    pixel_size = measure_pixel_size(tmp_path / "a.tif")
    assert pixel_size == pytest.approx([0.558, 1.114], abs=0.001)  # WGS 84 at latitude 60
    image = Orthophoto(tmp_path / "a.tif", 4, pixel_size)
    assert image.shape == (4, 2) and image.cell_size == pytest.approx([160, 80], abs=0.5)

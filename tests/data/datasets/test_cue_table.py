import json

import gymnasium as gym
import numpy as np
import pytest
from PIL import ExifTags, Image
from rasterio.transform import Affine
from rasterio.warp import transform

from agl_env.data.datasets.image_directory import ImageDirectoryDataset
from agl_env.data.georeferencing import build_route_feature
from agl_env.data.scene import extract_patches
from agl_env.errors import AGLError
from layouts import NORTH_UP, get_scene_ids, make_noise_image, write_geotiff, write_image


def compute_lon_lat(y, x):
    """Convert pixel coordinates in a GeoTIFF with the transform NORTH_UP."""
    return np.ravel(transform("EPSG:32632", "EPSG:4326", [500_000 + x], [5_000_000 - y]))


def list_cues(dataset, grid=5):
    return {
        (scene.id, cue.cell, cue.content if kind == "text" else cue.content.path.name)
        for scene in dataset.scenes("all", grid)
        for kind, kind_cues in scene.cues.items()
        for cue in kind_cues
    }


@pytest.fixture
def root(tmp_path):
    write_geotiff(tmp_path / "town.tif", make_noise_image(0, 100, 200))
    write_image(tmp_path / "farm.png", 1)
    write_image(tmp_path / "photos" / "Café.JPG", 2)
    write_image(tmp_path / "photos" / "spare.jpg", 3)
    return tmp_path


def open_with_table(root, text, **options):
    (root / "cues.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return ImageDirectoryDataset(root, **options)


@pytest.mark.parametrize(
    "text",
    [
        'scene,cell,photo,caption\nfarm,7,photos/Café.JPG,\ntown,24,,"A barn, red"\n',
        "\ufeffsep=;\r\nSurvey\r\n\r\n Scene ;CELL;Photo;Caption;\r\n"
        "FARM.png;7,0;photos\\cafe\u0301.jpg\r\n;;;\r\ntown.tif; 24 ;;A barn, red;\r\n",
        "caption\tRow\tCol\tscene\tphoto\r\t1\t2\tfarm\tcafé\rA\xa0barn, red\t4\t4\ttown\t\r",
    ],
)
def test_cues_are_assigned_in_any_csv_dialect(root, text):
    dataset = open_with_table(root, text)
    assert get_scene_ids(dataset) == ["farm", "town"]
    assert list_cues(dataset) == {("farm", 7, "Café.JPG"), ("town", 24, "A barn, red")}


def test_cell_applies_only_to_its_own_grid_size(root, caplog):
    dataset = open_with_table(root, "scene,cell,grid,caption\nfarm,7,,five\nfarm,63,8,eight\n")
    assert list_cues(dataset, 8) == {("farm", 63, "eight")}
    assert "1 cues whose cell is not on the 8x8 grid: line 2" in caplog.text


def test_lat_lon_finds_the_tile_and_the_cell_on_any_grid(root, caplog):
    lon, lat = compute_lon_lat(y=35, x=175)
    text = f"Latitude;Longitude;caption\n{lat};{lon};mill\n0;99;far\n".replace(".", ",")
    dataset = open_with_table(root, text, scene_size=100)
    assert list_cues(dataset, 5) == {("town@y0x100", 1 * 5 + 3, "mill")}
    assert list_cues(dataset, 10) == {("town@y0x100", 3 * 10 + 7, "mill")}
    assert "lie in no georeferenced scene: line 3" in caplog.text


@pytest.mark.parametrize("text", ["photo\ngps.jpg\n", "scene,cell,lat,lon,photo\n,,,,gps.jpg\n"])
def test_row_without_position_uses_the_exif_gps_position(root, text):
    (lon, lat), exif = compute_lon_lat(y=35, x=175), Image.Exif()
    exif[ExifTags.IFD.GPSInfo] = {1: "N", 2: (lat, 0, 0), 3: "E", 4: (lon, 0, 0)}
    write_image(root / "photos" / "gps.jpg", 4, exif=exif)
    assert list_cues(open_with_table(root, text)) == {("town", 1 * 5 + 4, "gps.jpg")}


def test_longitude_matches_an_image_stored_from_0_to_360(tmp_path):
    options = {"crs": "EPSG:4326", "transform": Affine(0.001, 0, 270, 0, -0.001, 30)}
    write_geotiff(tmp_path / "a.tif", make_noise_image(0, 100), **options)
    assert list_cues(open_with_table(tmp_path, "lat,lon,caption\n29.97,-89.93,x\n")) == {
        ("a", 1 * 5 + 3, "x")
    }


def test_cues_stay_on_the_same_ground_when_a_border_is_cropped(tmp_path, caplog):
    pixels = make_noise_image(0, 100)
    pixels[:, :38] = 0
    pixels[28:32, 68:72] = marker = (250, 5, 250)  # the centre of cell 8 in the whole image
    write_geotiff(tmp_path / "a.tif", pixels)
    lon, lat = compute_lon_lat(y=30, x=70)
    dataset = open_with_table(
        tmp_path, f"cell,lat,lon,caption\n8,,,cell\n,{lat},{lon},point\n5,,,border\n"
    )
    assert list_cues(dataset) == {("a", 7, "cell"), ("a", 7, "point")}
    image = dataset.scenes("all", 5)[0].search.read()
    assert (extract_patches(image, (5, 5))[7] == marker).all(2).sum() == 16
    assert "cropped edge of a scene: line 4" in caplog.text


def test_photo_cue_sets_the_goal_in_the_environment(root):
    open_with_table(root, "scene,cell,photo\nfarm,24,café.jpg\n")
    env = gym.make("agl_env:AGL/Raster-v0", root=root, split="all", cue="ground", encoder=None)
    observation, _ = env.reset(options={"start": 20})
    with Image.open(root / "photos" / "Café.JPG") as photo:
        np.testing.assert_array_equal(observation["cue"], photo.resize((64, 64)))
    assert [env.step(1)[2] for _ in range(4)] == [False, False, False, True]


def test_single_image_uses_the_table_with_its_stem(root):
    (root / "farm.cues.csv").write_text("cell,photo\n3,photos/spare.jpg\n")
    assert list_cues(ImageDirectoryDataset(root / "farm.png")) == {("farm", 3, "spare.jpg")}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("farm,7,barn\n", "no header row"),
        ("scene,cell,caption\nfarm,25,x\n", "line 2: cell .*24"),
        ("scene,cell,caption\n\nfarm,1,a, b\n", "line 3: more values than columns"),
        ("scene,cell,caption,\nfarm,1,a, b\n", "line 2: more values than columns"),
        ('scene,cell,caption\nfarm,1,"a\nfarm,2,b\n', "line 2: .*check the quotes"),
        ("scene,cell,caption\nfram,1,x\n", "no scene 'fram'"),
        ("scene,cell,photo\nfarm,1,gone.jpg\n", "no photo 'gone.jpg'"),
        ("scene,cell,caption\nfarm,1,\n", "photo and caption are both empty"),
        ("photo\nspare.jpg\n", r"line 2: .*spare\.jpg has no EXIF GPS position"),
        ("scene,cell,caption\nfarm,,x\n", "line 2: the row has no position"),
        ("scene,cell,cell,caption\nfarm,1,2,x\n", "two columns named cell"),
        ("lat,lon,caption\n9.0,45.15,x\n", "not swapped"),
        ("scene,cell,caption\nfarm,1,café\n".encode("cp1252"), "not UTF-8 text"),
    ],
)
def test_invalid_table_error_names_the_line_and_the_cause(root, text, message):
    with pytest.raises(AGLError, match=message):
        list_cues(open_with_table(root, text))


@pytest.mark.parametrize("stored", [NORTH_UP, Affine(1, 0, 500_000, 0, 1, 4_999_900)])
def test_route_feature_passes_through_cell_centres(tmp_path, stored):
    path = write_geotiff(tmp_path / "a.tif", make_noise_image(0, 100, 200), transform=stored)
    scene = ImageDirectoryDataset(path, 100).scenes("all", 5)[1]
    feature = json.loads(json.dumps(build_route_feature(scene, [0, 1, 6], {"success": True})))
    assert feature["properties"] == {"scene": "a@y0x100", "success": True}
    assert (feature["type"], feature["geometry"]["type"]) == ("Feature", "LineString")
    expected = [compute_lon_lat(10, 110), compute_lon_lat(10, 130), compute_lon_lat(30, 130)]
    np.testing.assert_allclose(feature["geometry"]["coordinates"], expected, rtol=0, atol=1e-7)


def test_image_without_georeferencing_has_no_route_feature(root):
    assert (
        build_route_feature(
            ImageDirectoryDataset(root / "farm.png").scenes("all", 5)[0], [0, 1], {}
        )
        is None
    )

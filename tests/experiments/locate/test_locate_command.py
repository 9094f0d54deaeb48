import json
import shutil

import numpy as np
import pytest
from PIL import Image
from rasterio.warp import transform

from agl_experiments.cli.main import main
from agl_experiments.locate.search import locate_cue
from layouts import write_geotiff, write_image
from locate_fixtures import CELL, compute_angle_error, make_colour_scene, make_ground, take_photo

GROUND = make_ground(10)
CUE = take_photo(GROUND, 3.4, 1.7, 1.5, 30)


def convert_to_lat_lon(x, y):
    (lon,), (lat,) = transform("EPSG:32632", "EPSG:4326", [500_000 + x], [5_000_000 - y])
    return lat, lon


@pytest.fixture(autouse=True)
def write_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_geotiff(tmp_path / "map.tif", GROUND)
    write_image(tmp_path / "map.png", GROUND)
    write_image(tmp_path / "cue.jpg", CUE)


@pytest.fixture
def locate(dense_run):
    def run_command(*flags, cue="cue.jpg", data="map.tif", model=dense_run):
        words = ["locate", cue, "--data", data, "--model", model, "--out", "out", *flags]
        return main(list(map(str, words)))

    return run_command


def read_output(tmp_path, name="result.json"):
    return json.loads((tmp_path / "out" / name).read_text())


def test_the_result_the_geojson_and_the_image_are_written(locate, tmp_path, capsys):
    assert locate("--start", *convert_to_lat_lon(10, 300), "--budget", 30) == 0
    result, (x, y) = read_output(tmp_path), (3.4 * CELL, 1.7 * CELL)
    assert (result["format"], result["found"], result["goal_cell"]) == (1, True, 8)
    assert (result["route"][0], result["route"][-1]) == (20, 8) and result["confidence"] > 0.95
    assert (result["x"], result["y"], result["width_metres"]) == pytest.approx((x, y, 96), abs=2)
    assert (result["lat"], result["lon"]) == pytest.approx(convert_to_lat_lon(x, y), abs=3e-5)
    assert compute_angle_error(result["heading"], 30) < 2
    route, centre, footprint = (
        feature["geometry"]["coordinates"]
        for feature in read_output(tmp_path, "route.geojson")["features"]
    )
    assert len(route) == len(result["route"]) and centre == [result["lon"], result["lat"]]
    assert route[0][::-1] == pytest.approx(convert_to_lat_lon(32, 288), abs=1e-6)
    assert np.mean(footprint[0][:4], 0) == pytest.approx(centre, abs=1e-6)
    with Image.open(tmp_path / "out" / "route.png") as image:
        assert min(image.size) > 1000
    assert "found in cell 8" in capsys.readouterr().out


def test_the_agent_sees_only_the_cells_that_it_visits(dense_model, tmp_path):
    result = locate_cue(CUE, "map.png", model=dense_model, start_cell=20, budget=30)
    is_visited = np.isin(np.arange(25), result["route"]).reshape(5, 5, 1)
    mixed = np.where(is_visited.repeat(CELL, 0).repeat(CELL, 1), GROUND, make_ground(99))
    write_image(tmp_path / "mixed.png", mixed)
    assert locate_cue(CUE, "mixed.png", model=dense_model, start_cell=20, budget=30) == result


def test_a_photo_of_another_scene_has_no_location(locate, tmp_path):
    write_image(tmp_path / "other.png", take_photo(make_ground(20), 2, 2))
    assert locate(cue="other.png", data="map.png") == 0
    result = read_output(tmp_path)
    assert not result["found"] and result["x"] is result["goal_cell"] is result["lat"] is None
    assert not (tmp_path / "out" / "route.geojson").exists()


def test_an_exhaustive_search_covers_an_oblong_image(locate, tmp_path):
    write_image(tmp_path / "oblong.png", GROUND[:170])
    assert locate("--exhaustive", data="oblong.png") == 0
    result = read_output(tmp_path)
    assert result["route"] == list(range(15)) and result["goal_cell"] == 8
    assert (result["x"], result["y"]) == pytest.approx((3.4 * CELL, 1.7 * CELL), abs=2)


def test_a_cue_width_selects_a_grid_on_which_the_cue_is_large_enough(dense_model, tmp_path):
    ground = make_ground(12, 2, 12)
    write_geotiff(tmp_path / "long.tif", ground)
    cue = take_photo(ground, 9.3, 1.0, 1.5)
    result = locate_cue(cue, "long.tif", model=dense_model, cue_width=100, exhaustive=True)
    assert result["columns"] == 15 and result["x"] == pytest.approx(9.3 * CELL, abs=3)


@pytest.mark.parametrize("flags", [["--exhaustive"], ["--budget", 30]])
def test_a_text_is_located_by_a_model_that_takes_text(locate, text_run, tmp_path, flags):
    scene = make_colour_scene(30)
    write_image(tmp_path / "colours.png", scene.search.read())
    cue = scene.cues["text"][13].content
    assert locate(*flags, cue=cue, data="colours.png", model=text_run) == 0
    assert [read_output(tmp_path)[key] for key in ("goal_cell", "x", "y")] == [13, 70, 50]


def test_a_different_search_never_overwrites_a_result(locate, tmp_path, capsys):
    assert locate("--start-cell", 8) == locate("--start-cell", 8) == 0
    before = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    assert locate("--start-cell", 7) == 2 and "start differs" in capsys.readouterr().err
    write_image(tmp_path / "cue.jpg", CUE[::-1])
    assert locate("--start-cell", 8) == 2 and "cue differs" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}


def test_a_run_imports_its_own_code_only_if_trusted(
    locate, dense_run, tmp_path, monkeypatch, capsys
):
    run = shutil.copytree(dense_run, tmp_path / "run")
    config = (run / "config.toml").read_text()
    (run / "config.toml").write_text(config.replace('"texture"', '"locate_own_code:Texture"'))
    source = "from agl_encoders.texture import Texture\nopen('imported', 'w').close()\n"
    (tmp_path / "locate_own_code.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    assert locate(model=run) == 2 and "--trust-code" in capsys.readouterr().err
    assert not (tmp_path / "imported").exists()
    assert locate("--trust-code", "--start-cell", 8, model=run) == 0


@pytest.mark.parametrize(
    ("flags", "inputs", "message"),
    [
        ([], {"cue": "blank.png"}, "cue blank.png is blank"),
        ([], {"cue": "corrupt.jpg"}, "corrupt.jpg is damaged"),
        ([], {"cue": "missing.jpg"}, "missing.jpg"),
        ([], {"cue": "a red roof"}, "the model takes no text"),
        ([], {"data": "."}, "one image file"),
        (["--start", -45, -9], {}, "is outside the image"),
        (["--start", "nan", 9], {}, "finite number"),
        (["--start", 45, 9], {"data": "map.png"}, "not georeferenced"),
        (["--start-cell", 25], {}, "numbered 0 to 24"),
        (["--start-cell", 1, "--exhaustive"], {}, "omit --start"),
        (["--cue-width", 50], {"data": "map.png"}, "--pixel-size"),
        (["--cue-width", -1], {}, "positive number"),
        (["--cue-width", 40, "--grid", 5], {}, "use --grid 16"),
        (["--cue-width", 5000], {}, "too wide"),
        (["--grid", 40], {}, "cells under 16 px"),
        (["--grid", 60], {}, "limit of 50"),
        (["--budget", 0], {}, "budget must be"),
    ],
)
def test_an_invalid_input_gets_one_line(locate, tmp_path, capsys, flags, inputs, message):
    write_image(tmp_path / "blank.png", np.full((99, 99, 3), 255, np.uint8))
    (tmp_path / "corrupt.jpg").write_bytes((tmp_path / "cue.jpg").read_bytes()[:900])
    assert locate(*flags, **inputs) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not (tmp_path / "out").exists()

"""`agl data check`."""

import shutil

import numpy as np
import pytest
from PIL import Image

import layouts
from agl_experiments.cli.main import main


def run_check(data, *flags):
    return main(["data", "check", "--data", str(data), *map(str, flags)])


def test_check_counts_scenes_and_cues(tmp_path, capsys):
    assert run_check(f"mmgag={layouts.write_mmgag(tmp_path / 'mmgag', 3)}") == 0
    output = capsys.readouterr().out
    assert "scenes: 3 (1 train, 1 val, 1 test)" in output
    assert "cues: 3 aerial, 3 ground, 3 text" in output


def test_contact_sheet_has_a_panel_per_mosaic_and_photo(tmp_path):
    run_check(f"mmgag={layouts.write_mmgag(tmp_path / 'mmgag', 3)}", "--out", tmp_path)
    with Image.open(tmp_path / "mmgag-contact-sheet.png") as sheet:
        assert sheet.width // 256 == 6
        assert len(sheet.getcolors(1 << 24)) > 1000


@pytest.mark.parametrize("prefix", ["", "masa="])
def test_check_names_every_damaged_file(tmp_path, capsys, prefix):
    layouts.write_image_directory(tmp_path / "train", 3)
    for name in ("0.png", "2.png"):
        (tmp_path / "train" / name).write_text("")
    assert run_check(f"{prefix}{tmp_path}") != 0
    captured = capsys.readouterr()
    assert "0.png is damaged" in captured.out and "2.png is damaged" in captured.out
    assert "found 2 problems" in captured.err


def test_check_reports_an_image_in_two_splits(tmp_path, capsys):
    shutil.copytree(layouts.write_image_directory(tmp_path / "train", 1), tmp_path / "test")
    assert run_check(tmp_path) != 0
    output = capsys.readouterr().out
    assert "scenes that overlap another split: 1" in output
    assert "train/0 (train) and test/0 (test) share imagery" in output


def test_check_reports_the_no_data_fraction_of_a_benchmark(tmp_path, capsys):
    pixels = layouts.make_noise_image(0, 200)
    pixels[:80] = 255
    layouts.write_image(tmp_path / "train/0.png", pixels)
    layouts.write_image(tmp_path / "test/1.png", layouts.make_noise_image(1, 200))
    assert run_check(f"masa={tmp_path}") == 0
    assert "no-data borders: 20.0% of the area, in 1 of 2 scenes" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "expected"), [((), "5, 3, 2"), (("--bands", 6, 4, 2), "6, 4, 2")]
)
def test_check_reports_the_bands_that_are_read(tmp_path, capsys, flags, expected):
    pixels = np.dstack([layouts.make_noise_image(seed) for seed in range(3)])[..., :8]
    assert run_check(layouts.write_geotiff(tmp_path / "a.tif", pixels), *flags) == 0
    assert f"bands: {expected} as red, green, blue (1)" in capsys.readouterr().out


def test_check_succeeds_with_an_unwritable_cache(tmp_path, capsys, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("AGL_CACHE", str(tmp_path / "file/cache"))
    assert run_check(layouts.write_image_directory(tmp_path / "images", 3)) == 0
    assert "contact sheet: not written" in capsys.readouterr().out

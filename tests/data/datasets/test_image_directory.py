import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

import layouts
from agl_env.data.datasets import tiles
from agl_env.data.datasets.catalog import open_dataset
from agl_env.data.datasets.image_directory import ImageDirectoryDataset
from agl_env.data.raster import Raster
from agl_env.data.scene import DISJOINT_SPLITS
from agl_env.errors import AGLError
from layouts import get_scene_ids, make_noise_image, write_geotiff, write_image


def list_scene_ids(root, **options):
    return get_scene_ids(ImageDirectoryDataset(root, **options))


def test_split_directories_are_recognised_in_any_spelling(tmp_path):
    for seed, name in enumerate(["Train/images/a.png", "validation/b.png", "TEST/c.png", "d.png"]):
        write_image(tmp_path / name, seed)
    dataset = ImageDirectoryDataset(tmp_path)
    assert [get_scene_ids(dataset, split) for split in DISJOINT_SPLITS] == [
        ["Train/images/a"],
        ["validation/b"],
        ["TEST/c"],
    ]


def test_hidden_files_sidecars_and_label_masks_are_not_scenes(tmp_path):
    root = tmp_path / "Zürich #1 (50%)!?"
    for seed, name in enumerate(["vue aérienne.PNG", "b.c.Png", "sub/a=b?.png"]):
        write_image(root / name, seed)
    for name in (".DS_Store", "._x.jpg", "Thumbs.db", "__MACOSX/a.jpg", "a.tif.aux.xml"):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_bytes(b"\0junk")
    for name in ("labels/a.png", "Masks/sub/a.png", "a_mask.png", "a-label.png", "gt/a.png"):
        write_image(root / name, 9)
    write_image(root / "x-contact-sheet.png", 9)
    (root / "sub" / "loop").symlink_to(root)
    assert get_scene_ids(open_dataset(str(root))) == ["b.c", "vue aérienne", "sub/a=b?"]


def test_unsupported_image_files_are_counted_and_named(tmp_path, caplog):
    layouts.write_image_directory(tmp_path, 1)
    write_image(tmp_path / "a.gif", 1)
    Image.fromarray(make_noise_image(2)).save(tmp_path / "b.bak", "PNG")
    (tmp_path / "notes.txt").write_text("not an image")
    assert list_scene_ids(tmp_path) == ["0"]
    assert "2 files in unsupported formats" in caplog.text
    assert caplog.messages[0].endswith("a.gif, b.bak")


def test_files_with_the_same_stem_keep_their_suffix_in_the_id(tmp_path):
    write_image(tmp_path / "a.png", 0)
    write_image(tmp_path / "a.jpg", 1)
    assert list_scene_ids(tmp_path) == ["a.jpg", "a.png"]


def test_corrupt_image_is_named_in_the_error(tmp_path):
    (layouts.write_image_directory(tmp_path, 3) / "bad.jpg").write_text("<html>")
    with pytest.raises(AGLError, match=r"bad\.jpg is (corrupt|damaged)"):
        list_scene_ids(tmp_path)


def test_image_too_small_for_the_grid_is_named_in_the_error(tmp_path):
    write_image(layouts.write_image_directory(tmp_path, 3) / "icon.png", make_noise_image(0, 16))
    with pytest.raises(AGLError, match=r"icon\.png .* 16 px, too small for a 5x5 grid"):
        list_scene_ids(tmp_path)


def test_tiny_uniform_image_is_reported_as_too_small_and_not_as_blank(tmp_path):
    with pytest.raises(AGLError, match="side of 3 px, too small"):
        list_scene_ids(write_geotiff(tmp_path / "a.tif", np.ones((3, 3, 3), np.float32)))


def test_scene_size_tiles_an_image_and_drops_partial_tiles(tmp_path):
    pixels = make_noise_image(0, 65, 205)
    path = write_geotiff(tmp_path / "city.tif", pixels, tiled=True, blockxsize=16, blockysize=16)
    scenes = open_dataset(path, scene_size=20).scenes("all", 4)
    assert (len(scenes), scenes[-1].id, scenes[-1].shape) == (30, "city@y40x180", (4, 4))
    assert_array_equal(scenes[-1].search.read(), pixels[40:60, 180:200])


def test_large_image_is_tiled_by_default(tmp_path, caplog):
    path = write_image(tmp_path / "strip.tif", make_noise_image(0, 30, 4100))
    assert len(list_scene_ids(path)) == 8
    assert "cut into scenes of 500 px" in caplog.text


@pytest.mark.parametrize("scene_size", [None, 20])
def test_bands_select_the_channels_of_every_scene(tmp_path, scene_size):
    pixels = make_noise_image(0)
    dataset = open_dataset(
        write_geotiff(tmp_path / "a.tif", pixels), None, scene_size, bands=[3, 1, 2]
    )
    expected = pixels[:scene_size, :scene_size, [2, 0, 1]]
    assert_array_equal(dataset.scenes("all", 5)[0].search.read(), expected)


@pytest.mark.parametrize("fill", [0, 255, (255, 0, 255)])
def test_mostly_blank_tiles_are_counted_and_skipped(tmp_path, caplog, fill):
    pixels = make_noise_image(0, 32, 128)
    pixels[:, :56], pixels[:, 120:] = fill, fill
    path = write_geotiff(tmp_path / "a.tif", pixels)
    assert list_scene_ids(path, scene_size=32) == ["a@y0x64", "a@y0x96"]
    assert "2 of 4 scenes as mostly blank" in caplog.text


def test_dataset_without_usable_scenes_reports_the_blank_fraction(tmp_path):
    pixels = make_noise_image(0)
    pixels[:32] = 255
    with pytest.raises(AGLError, match=r"80% blank.*scene_size"):
        list_scene_ids(write_image(tmp_path / "a.png", pixels))


def test_second_listing_decodes_nothing(tmp_path, monkeypatch):
    expected = list_scene_ids(layouts.write_image_directory(tmp_path), scene_size=20)
    monkeypatch.delattr(Raster, "read")
    assert list_scene_ids(tmp_path, scene_size=20) == expected


def test_listing_works_with_an_unwritable_cache(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("AGL_CACHE", str(tmp_path / "file"))
    assert list_scene_ids(layouts.write_image_directory(tmp_path, 3)) == ["0", "1", "2"]


def test_scene_size_out_of_range_is_rejected(tmp_path):
    with pytest.raises(AGLError, match=r"scene_size must be in \[16, 16384\] px, got 0"):
        ImageDirectoryDataset(tmp_path, scene_size=0)


def test_tile_count_over_the_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "MAX_TILE_COUNT", 24)
    path = write_image(tmp_path / "a.png", np.zeros((80, 80, 3), np.uint8))
    with pytest.raises(AGLError, match=r"25 scenes.*larger scene_size"):
        list_scene_ids(path, scene_size=16)

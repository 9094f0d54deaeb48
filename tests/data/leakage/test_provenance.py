import numpy as np
import pytest
from PIL import Image, ImageEnhance
from rasterio.transform import Affine
from rasterio.warp import transform

import layouts
from agl_env.data.augmentation import augment_scenes
from agl_env.data.datasets.catalog import open_dataset
from agl_env.data.leakage.provenance import (
    compute_source_digests,
    find_seen_scenes,
    find_split_overlaps,
    record_training_scenes,
)
from agl_env.data.leakage.records import RECORD_PREFIX
from agl_env.data.raster import Raster
from agl_env.data.scene import DISJOINT_SPLITS, Scene
from agl_env.data.synthetic import Synthetic
from agl_env.errors import AGLError
from layouts import NORTH_UP, make_terrain_image, write_geotiff, write_image

IMAGE = make_terrain_image(0, 160)


def make_scene(path, window=None):
    return Scene(path.stem, (5, 5), Raster(path, window))


def is_seen(scene, training_scene):
    return find_seen_scenes([scene], record_training_scenes([training_scene])) == [scene]


def write_bmp(path, pixels):
    """Write an uncompressed file, whose bytes do not depend on a library's version."""
    return write_image(path.with_suffix(".bmp"), pixels.astype(np.uint8))


def make_pattern_image(size):
    y, x = np.indices((size, size))
    return np.dstack([40 + (x**2 + 3 * y**2 + 5 * x * y) % 181] * 3)


def test_source_digests_match_format_1(tmp_path):
    scene = make_scene(write_bmp(tmp_path / "a", make_pattern_image(160)))
    assert compute_source_digests(scene) == {
        "654d54d2db689be38e1257b0a1bb2beb",
        "8b2dba25d264407be0ad9fee6f3a984e",
    }


def test_stored_record_recognises_a_copy(tmp_path):
    """The entry is as a run stores it. It must stay readable, and keep matching."""
    entry = (
        "image1:e42bb3aa619945b2378a848733996fc6:0.000000000,0.000000000,0.000240000,0.000000000,"
        "0.000240000,0.000240000,0.000000000,0.000240000:t9wOQIIeWaEAAAAAGAAYAAELHTlahrfmyIGNm9Ks"
        "ed4XM1eGrcF4qJvEmpidhKWsQnCn3pRgmrK3pambg3J26YrIu4uGt5WbqJeEeHR4hJO8uH6yj3mFjKxzom59lbSY"
        "Xn6Xjp+af5e7p598k6p8dKPBiZh7m4KyhbmEoZuJeuV4pdGRfbKhf6acj76oq8nmmn69laShs6WemZ6Zcoq66ZNw"
        "s7Wch52kqrKzsGV+wn6UdGa8paS5yJWVhbLpi+JsqJyWmpushJKesGyblpmkus6at8+jrJeteJ5so4HJkvK7jZ23"
        "n6l9lGejesZ8xbOaiKqdn+WU6olvv1W1rnO0vZxnwGLKffWUjO+Ljv/CfYw="
    )
    scene = make_scene(write_image(tmp_path / "a.png", make_pattern_image(24).astype(np.uint8) + 9))
    assert find_seen_scenes([scene], [entry]) == [scene]


def test_digests_of_an_uncropped_image_match_its_cropped_scene(tmp_path):
    pixels = IMAGE[:100, :100].copy()
    pixels[:10] = 0
    path = write_image(tmp_path / "a.png", pixels)
    scenes = open_dataset(path).scenes("all", 5)
    assert scenes[0].search.window is not None
    assert find_seen_scenes(scenes, [Raster(path).digest()]) == scenes


def test_source_digests_match_tiles_of_another_size(tmp_path):
    path = write_geotiff(tmp_path / "a.tif", layouts.make_noise_image(0, 300, 900))
    scenes = open_dataset(path, scene_size=300).scenes("all", 5)
    trained_on = compute_source_digests(make_scene(path, (0, 0, 300, 450)))
    assert find_seen_scenes(scenes, trained_on) == scenes[:2]


def test_augmented_view_counts_as_its_generated_scene():
    scenes = Synthetic(train=2).scenes("train", 2)
    view = augment_scenes(scenes[:1], 2, "aerial")[1]
    assert find_seen_scenes(scenes, record_training_scenes([view])) == scenes[:1]


@pytest.mark.parametrize(
    "modify",
    [
        lambda image: image,
        lambda image: image.resize((70, 70)),
        lambda image: image.resize((400, 300)),
        lambda image: image.transpose(Image.Transpose.TRANSVERSE),
        lambda image: image.convert("L"),
        lambda image: ImageEnhance.Brightness(image).enhance(0.7),
        lambda image: image.crop((37, 51, 140, 160)),
    ],
    ids=["jpeg", "smaller", "larger", "flipped", "grey", "darker", "cropped"],
)
def test_modified_copy_is_seen(tmp_path, modify):
    modify(Image.fromarray(IMAGE)).save(tmp_path / "copy.jpg", quality=85)
    original = make_scene(write_geotiff(tmp_path / "a.tif", IMAGE))
    assert is_seen(make_scene(tmp_path / "copy.jpg"), original)


def test_lossless_copy_of_a_featureless_image_is_seen(tmp_path):
    gradient = np.broadcast_to(np.arange(40, 104, dtype=np.uint8)[:, None], (64, 64, 3)).copy()
    scenes = [make_scene(write_image(tmp_path / name, gradient)) for name in ("a.png", "a.tif")]
    assert is_seen(*scenes)


@pytest.mark.parametrize("shared", ["border", "logo", "coastline"])
def test_different_images_with_a_shared_overlay_are_not_seen(tmp_path, shared):
    y, x = np.indices((160, 160))
    scenes = []
    for seed in range(1, 9):
        pixels = make_terrain_image(seed, 160)
        if shared == "logo":
            pixels[-30:, -50:] = 255 * (IMAGE[:30, :50] > 128)
        else:
            pixels[x + 2 * y < 200] = 0 if shared == "border" else (20, 50, 90)
        scenes.append(make_scene(write_image(tmp_path / f"{seed}.png", pixels)))
    assert find_seen_scenes(scenes[:4], record_training_scenes(scenes[4:])) == []


@pytest.mark.parametrize(
    ("placement", "expected"),
    [
        (Affine.translation(150, 150), True),
        (Affine.translation(160, 0), False),
        (Affine.translation(160, 160), False),
        (Affine.translation(150, 5) @ Affine.scale(0.05), True),
        (Affine.translation(-3000, -10) @ Affine.scale(50), True),
        (Affine.translation(200, 130) @ Affine.rotation(45), False),
        (Affine.translation(180, 120) @ Affine.rotation(45), True),
    ],
    ids=["corner", "abutting", "diagonal", "inside", "around", "rotated-apart", "rotated-over"],
)
def test_other_imagery_is_seen_if_its_footprint_overlaps(tmp_path, placement, expected):
    path = write_geotiff(
        tmp_path / "b.tif", make_terrain_image(1, 64), transform=NORTH_UP @ placement
    )
    training_scene = make_scene(write_geotiff(tmp_path / "a.tif", IMAGE))
    assert is_seen(make_scene(path), training_scene) == expected


def test_footprints_are_compared_across_crs_and_the_antimeridian(tmp_path):
    (x,), (y,) = transform("EPSG:4326", "EPSG:32601", [-179.9995], [10.0])
    utm = {"crs": "EPSG:32601", "transform": Affine(1, 0, x, 0, -1, y)}
    geographic = {"crs": "EPSG:4326", "transform": Affine(2e-5, 0, 179.999, 0, -2e-5, 10.001)}
    assert is_seen(
        make_scene(write_geotiff(tmp_path / "a.tif", make_terrain_image(1), **utm)),
        make_scene(write_geotiff(tmp_path / "b.tif", IMAGE, **geographic)),
    )


@pytest.mark.parametrize(("left", "expected"), [(58, True), (60, False)])
def test_windows_of_one_plain_file_are_compared_exactly(tmp_path, left, expected):
    path = write_image(tmp_path / "a.png", IMAGE)
    assert (
        is_seen(make_scene(path, (0, left, 60, 60)), make_scene(path, (0, 0, 60, 60))) == expected
    )


def test_split_overlaps_name_both_scenes(tmp_path):
    write_image(tmp_path / "train" / "a.png", IMAGE)
    write_image(tmp_path / "test" / "copy.jpg", IMAGE)
    for seed, name in enumerate(["train/b.png", "val/c.png", "test/d.png"], 1):
        write_image(tmp_path / name, make_terrain_image(seed))
    dataset = open_dataset(tmp_path)
    items = [(split, scene) for split in DISJOINT_SPLITS for scene in dataset.scenes(split, 5)]
    overlaps = [[(split, scene.id) for split, scene in pair] for pair in find_split_overlaps(items)]
    assert overlaps == [[("train", "train/a"), ("test", "test/copy")]]


@pytest.mark.parametrize("text", ["", "wgs84:1,2:AAAA", "wgs84:0,0,0,0,0,0,0,0:AAAA"])
def test_corrupt_record_is_rejected(text):
    with pytest.raises(AGLError, match="trained_on has the corrupt entry"):
        find_seen_scenes([], [RECORD_PREFIX + text])

import shutil
from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from PIL import Image
from rasterio.transform import Affine

import layouts
from agl_env.data.datasets.image_directory import ImageDirectoryDataset
from agl_env.data.io.files import compute_file_digest
from agl_env.data.leakage import overlap
from agl_env.data.scene import DISJOINT_SPLITS
from agl_env.data.splits import assign_splits_by_key, select_train_and_val
from layouts import NORTH_UP, get_scene_ids, make_terrain_image, write_geotiff, write_image


def get_splits(root, **options):
    dataset = ImageDirectoryDataset(root, **options)
    return {name: split for split in DISJOINT_SPLITS for name in get_scene_ids(dataset, split)}


def count_leaks(splits):
    """Count the pairs of overlapping tiles in different splits, from their IDs."""
    positions = {name: np.array(name.split("_"), int) * (9, 1, 1) for name in splits}
    return sum(
        splits[first] != splits[second] and abs(positions[first] - positions[second]).max() <= 1
        for first, second in combinations(splits, 2)
    )


def test_key_hash_matches_format_1():
    splits = assign_splits_by_key("abcdefghijklmnopqrst")
    assert [key for key in sorted(splits) if splits[key] == "test"] == list("bcfhioq")
    assert [key for key in sorted(splits) if splits[key] == "val"] == list("r")


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_abutting_tiles_are_split_by_file_hash_alone(tmp_path, suffix):
    image = make_terrain_image(0, 240, 288)
    for top, left in np.ndindex(5, 6):
        path, tile = tmp_path / f"{top}_{left}{suffix}", image[48 * top :, 48 * left :][:48, :48]
        if suffix == ".tif":
            write_geotiff(path, tile, transform=NORTH_UP @ Affine.translation(48 * left, 48 * top))
        else:
            write_image(path, tile)
    digests = {path.stem: compute_file_digest(path) for path in tmp_path.iterdir()}
    expected = assign_splits_by_key(digests.values())
    assert get_splits(tmp_path) == {name: expected[digest] for name, digest in digests.items()}


def test_renaming_copying_and_adding_images_moves_no_scene(tmp_path):
    expected = get_splits(layouts.write_image_directory(tmp_path, 60))
    assert 33 <= Counter(expected.values())["train"] <= 51
    (tmp_path / "0.png").rename(tmp_path / "renamed.png")
    shutil.copy(tmp_path / "1.png", tmp_path / "copy.png")
    expected |= {"renamed": expected.pop("0"), "copy": expected["1"]}
    for seed in range(60, 80):
        write_image(tmp_path / f"{seed}.png", seed)
    assert expected.items() <= get_splits(tmp_path).items()


@pytest.mark.parametrize(
    ("count", "expected"), [(1, ["train"]), (2, ["test", "train"]), (3, ["test", "train", "val"])]
)
def test_few_images_fill_train_then_test_then_val(tmp_path, count, expected):
    assert sorted(get_splits(layouts.write_image_directory(tmp_path, count)).values()) == expected


@pytest.mark.parametrize("with_other_image", [False, True])
def test_tiles_of_one_image_are_split_into_bands(tmp_path, with_other_image):
    write_geotiff(tmp_path / "a.tif", layouts.make_noise_image(0, 60, 200))
    if with_other_image:
        write_image(tmp_path / "b.png", 1)
    splits = get_splits(tmp_path, scene_size=20)
    for top in (0, 20, 40):
        row = [splits[f"a@y{top}x{left}"] for left in range(0, 200, 20)]
        assert row == ["train"] * 7 + ["val"] + ["test"] * 2


def test_reencoded_and_resized_copies_share_a_split(tmp_path):
    for seed in range(12):
        image = Image.fromarray(make_terrain_image(seed))
        for suffix in ("png", "tif", "jpg"):
            image.save(tmp_path / f"{seed}.{suffix}")
        image.resize((60, 60)).save(tmp_path / f"{seed}.webp", quality=90)
    splits = get_splits(tmp_path)
    assert (len(splits), set(splits.values())) == (48, set(DISJOINT_SPLITS))
    assert len({(name.partition(".")[0], split) for name, split in splits.items()}) == 12


@pytest.mark.parametrize("suffix", [".tif", ".png", ".jpg"])
def test_overlapping_tiles_are_partitioned_and_the_boundary_is_dropped(tmp_path, suffix, caplog):
    splits = get_splits(layouts.write_overlapping_tiles(tmp_path, 10, 10, suffix))
    counts = Counter(splits.values())
    assert count_leaks(splits) == 0
    assert (counts["test"], counts["val"]) == (20, 10)
    assert counts["train"] >= 45
    assert f"{100 - len(splits)} scenes that overlap another split" in caplog.text


def test_partition_is_leak_free_beyond_the_neighbour_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(overlap, "NEIGHBOUR_COUNT", 5)  # each tile overlaps 9, itself included
    assert count_leaks(get_splits(layouts.write_overlapping_tiles(tmp_path, 8, 8))) == 0


def test_small_separate_areas_are_assigned_whole(tmp_path):
    for seed in range(2):
        layouts.write_overlapping_tiles(tmp_path, 4, 4, seed=seed)
    splits = get_splits(tmp_path)
    assert (Counter(splits.values()), count_leaks(splits)) == ({"train": 16, "test": 16}, 0)


def test_overlapping_orthophotos_share_no_ground_across_splits(tmp_path):
    lefts = {"west": 0, "east": 130}
    for seed, (name, left) in enumerate(lefts.items()):
        transform = NORTH_UP @ Affine.translation(left, 0)
        write_geotiff(
            tmp_path / f"{name}.tif", make_terrain_image(seed, 20, 200), transform=transform
        )
    splits = get_splits(tmp_path, scene_size=20)
    x = {name: lefts[name.partition("@")[0]] + int(name.partition("x")[2]) for name in splits}
    assert set(splits.values()) == set(DISJOINT_SPLITS)
    assert all(splits[a] == splits[b] for a, b in combinations(splits, 2) if abs(x[a] - x[b]) < 20)


def test_images_of_one_footprint_all_go_to_train_with_a_warning(tmp_path, caplog):
    for seed in range(20):
        write_geotiff(tmp_path / f"{seed}.tif", make_terrain_image(seed, 32))
    assert Counter(get_splits(tmp_path).values()) == {"train": 20}
    assert "none can be held out" in caplog.text


def test_val_taken_from_train_does_not_overlap_the_rest(tmp_path):
    layouts.write_overlapping_tiles(tmp_path / "train", 1, 12)
    train, val = select_train_and_val(ImageDirectoryDataset(tmp_path).scenes("train", 5), [])
    splits = {scene.id[6:]: "train" for scene in train} | {scene.id[6:]: "val" for scene in val}
    assert (len(val), count_leaks(splits)) == (1, 0)
    assert len(train) >= 9

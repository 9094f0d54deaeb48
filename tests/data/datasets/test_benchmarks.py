from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from numpy.testing import assert_array_equal

import layouts
from agl_env.core.tasks import Targets, TaskDistribution
from agl_env.data.datasets.catalog import open_dataset
from agl_env.data.leakage.provenance import compute_source_digests
from agl_env.data.raster import Raster
from agl_env.data.scene import extract_patches
from agl_env.errors import AGLError
from layouts import get_scene_ids, make_noise_image, write_image

SPLITS = ("train", "val", "test")


@pytest.mark.parametrize("write_dataset", [layouts.write_masa_release, layouts.write_masa_kaggle])
@pytest.mark.parametrize("prefix", ["masa=", ""])
def test_masa_lists_each_image_once_and_no_label(tmp_path, write_dataset, prefix):
    dataset = open_dataset(f"{prefix}{write_dataset(tmp_path)}")
    assert dataset.name == ("masa" if prefix else tmp_path.name)
    assert {split: get_scene_ids(dataset, split) for split in SPLITS} == layouts.MASA
    for scene in dataset.scenes("all", 8):
        assert (scene.shape, scene.search.path.suffix) == ((8, 8), ".tiff")
        assert_array_equal(scene.search.read(), make_noise_image(int(scene.id[:8])))


def test_masa_keeps_blank_scenes_and_skips_the_roads_dataset(tmp_path):
    root = layouts.write_masa_release(tmp_path)
    write_image(
        root / "mass_buildings/test/sat/23000000_15.tiff", np.full((40, 40, 3), 255, np.uint8)
    )
    write_image(root / "mass_roads/test/sat/10378780_15.tiff", 1)
    assert get_scene_ids(open_dataset(root), "test") == ["22828930_15", "23000000_15"]


@pytest.mark.parametrize(
    "table", [None, "\ufeffMASA\r\n\r\nPartition;Image ID\r\n0;10\r\n2;2\r\n;\r\n1;0\r\n0,0;1\r\n"]
)
def test_airloc_is_joined_by_id(tmp_path, table):
    root = layouts.write_masa_airloc(tmp_path)
    if table:
        (root / "masa_filt/list_eval_partition.csv").write_bytes(table.encode())
    dataset = open_dataset(root)
    assert [get_scene_ids(dataset, split) for split in SPLITS] == [
        ["0001", "0010"],
        ["0000"],
        ["0002"],
    ]
    assert {scene.search.path.parent.name for scene in dataset.scenes("all", 5)} == {"image"}


@pytest.mark.parametrize("layout", ["png", "geotiff", "regrouped"])
def test_xbd_pairs_pre_and_post_images(tmp_path, layout):
    root = layouts.write_xbd(tmp_path, layout)
    pre, disaster = open_dataset("xbd-pre", root), open_dataset("xbd-disaster", root)
    pairs = list(zip(pre.scenes("all", 5), disaster.scenes("all", 5), strict=True))
    assert len(pairs) == 8
    for number, (intact, damaged) in enumerate(pairs):
        for image in (intact.search, intact.aerial_image, damaged.aerial_image):
            assert_array_equal(image.read(), make_noise_image(number))
        assert_array_equal(damaged.search.read(), make_noise_image(100 + number))
        assert compute_source_digests(intact) < compute_source_digests(damaged)
    assert all(
        get_scene_ids(pre, split) == get_scene_ids(disaster, split) != [] for split in SPLITS
    )
    if layout != "regrouped":
        assert [len(get_scene_ids(pre, split)) for split in SPLITS] == [4, 2, 2]
        assert get_scene_ids(pre, "val") == ["palu-tsunami_00000002", "socal-fire_00000002"]


def test_xbd_skips_and_reports_an_unpaired_image(tmp_path, caplog):
    root = layouts.write_xbd(tmp_path) / "test_images_labels_targets" / "test"
    (root / "images" / "socal-fire_00000003_post_disaster.png").unlink()
    assert get_scene_ids(open_dataset("xbd-disaster", root), "test") == ["palu-tsunami_00000003"]
    assert "without their pre or post image: socal-fire_00000003" in caplog.text


def test_xbd_root_may_be_the_image_directory_of_one_split(tmp_path):
    root = layouts.write_xbd(tmp_path) / "test_images_labels_targets" / "test" / "images"
    assert len(get_scene_ids(open_dataset("xbd-pre", root), "test")) == 2


@pytest.mark.parametrize(
    ("write_dataset", "choice"),
    [
        (layouts.write_xbd, "xbd-pre=.* or xbd-disaster="),
        (layouts.write_swissview, "or swissview-monuments="),
    ],
)
def test_ambiguous_bare_path_lists_the_matching_datasets(tmp_path, write_dataset, choice):
    with pytest.raises(AGLError, match=choice):
        open_dataset(write_dataset(tmp_path))
    with pytest.raises(AGLError, match=choice):
        gym.make("AGL/Raster-v0", root=tmp_path)


def test_mmgag_joins_files_and_rows_by_stem(tmp_path):
    dataset = open_dataset(layouts.write_mmgag(tmp_path))
    by_split = [get_scene_ids(dataset, split) for split in SPLITS]
    assert all(by_split)
    assert sorted(np.concatenate(by_split)) == [f"IMG_{n}" for n in range(10)]
    for scene in dataset.scenes("all", 5):
        (ground,), (text,) = scene.cues["ground"], scene.cues["text"]
        assert (scene.shape, scene.goals, ground.cell, text.cell) == ((11, 11), (60,), 60, 60)
        assert text.content == f"Café {scene.id[4:]}, by a road"
        assert ground.content.path.stem == scene.search.path.parent.name == scene.id


def test_mmgag_reports_skipped_locations_by_reason(tmp_path, caplog):
    assert len(get_scene_ids(open_dataset(layouts.write_mmgag(tmp_path)))) == 10
    assert [message.partition(" 1 of 14 locations ")[2] for message in caplog.messages] == [
        "without aerial imagery: img_97",
        "with tiles but no stitched_image.jpg: img_96",
        "without a photo: img_98",
        "without coordinates: img_99",
    ]


def test_mmgag_tiles_without_mosaics_are_not_read_as_plain_images(tmp_path):
    for path in layouts.write_mmgag(tmp_path, 2).rglob("stitched_image.jpg"):
        path.unlink()
    with pytest.raises(AGLError, match=r"no complete MM-GAG location .*stitched_image\.jpg"):
        get_scene_ids(open_dataset(tmp_path))


def test_mmgag_without_the_caption_table_has_no_text_cues(tmp_path):
    (layouts.write_mmgag(tmp_path, 1) / "coords_captions.csv").unlink()
    assert set(open_dataset(tmp_path).scenes("all", 5)[0].cues) == {"ground"}


def test_mmgag_keeps_nearby_locations_in_one_split(tmp_path):
    root = layouts.write_mmgag(tmp_path, 20)
    rows = [f"IMG_{n}.HEIC,{n // 2 + n % 2 * 0.005},8" for n in range(20)]
    (root / "coordinates.csv").write_text("\n".join(["filename,lat,lon", *rows]))
    dataset = open_dataset(root)
    for split in SPLITS:
        assert set(
            Counter(int(name[4:]) // 2 for name in get_scene_ids(dataset, split)).values()
        ) == {2}


def test_mmgag_goal_is_always_the_centre_tile(tmp_path):
    root = layouts.write_mmgag(tmp_path, 1)
    tiles = extract_patches(
        Raster(root / "sat_images_patches/IMG_0/stitched_image.jpg").read(), (11, 11)
    )
    env = gym.make("AGL/MMGAG-v0", root=root, cue="ground", encoder=None, patch_size=8)
    for goal in range(1, 25):
        row, column = divmod(goal, 5)
        observation, _ = env.reset(options={"start": 0, "goal": goal})
        assert_array_equal(observation["patch"], tiles[(5 - row) * 11 + 5 - column])
        for action in [2] * row + [1] * column:
            observation, _, _, _, info = env.step(action)
        assert info["is_success"]
        assert_array_equal(observation["patch"], tiles[60])


def test_swissview100_has_only_a_test_split(tmp_path):
    root = layouts.write_swissview(tmp_path, site_count=0)
    regions = open_dataset("swissview100", root)
    assert [get_scene_ids(regions, split) for split in SPLITS] == [[], [], ["00", "01", "02"]]


def test_monuments_resolve_misspelt_file_names(tmp_path):
    root = layouts.write_swissview(tmp_path, site_count=5)
    scenes = open_dataset("swissview-monuments", root).scenes("test", 5)
    assert len(scenes) == 125
    for number, scene in enumerate(scenes):
        (cue,) = scene.cues["ground"]
        assert scene.goals == (cue.cell,) == (number % 25,)
        assert cue.content.path.stem[:-3] == scene.search.path.stem[:-3]
        assert_array_equal(scene.search.read(), make_noise_image(number))


def test_monuments_task_distribution_has_its_own_blind_optimum(tmp_path):
    from agl_experiments.evaluate import evaluate

    root = layouts.write_swissview(tmp_path, site_count=1)
    scenes = open_dataset("swissview-monuments", root).scenes("test", 5)
    assert (15 * (TaskDistribution(Targets.from_scenes(scenes, 5)).weight > 0).sum(1)).tolist() == [
        375,
        360,
        300,
        180,
        60,
    ]
    (row,) = evaluate("blind", data=[f"swissview-monuments={root}"])
    assert row["sr"] == pytest.approx(row["blind_sr"]) == pytest.approx(0.806, abs=5e-4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"id": "00",', "not valid JSON"),
        ('{"id": "00"}', "not a list"),
        ('[{"id": "00"}]', "entry 1: aerial_view is missing"),
        ('[{"id": 0, "aerial_view": "data/SwissView100/x.jpg"}]', "x.jpg does not exist"),
    ],
)
def test_malformed_swissview_index_is_rejected(tmp_path, text, message):
    (tmp_path / "SwissView100.json").write_text(text)
    with pytest.raises(AGLError, match=message):
        get_scene_ids(open_dataset(tmp_path))


@pytest.mark.parametrize(
    ("name", "write_dataset"),
    [
        ("Raster", layouts.write_image_directory),
        ("MASA", layouts.write_masa_release),
        ("MMGAG", layouts.write_mmgag),
        ("xBDPre", layouts.write_xbd),
        ("xBDDisaster", layouts.write_xbd),
        ("SwissView100", layouts.write_swissview),
        ("SwissViewMonuments", layouts.write_swissview),
    ],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_environment_passes_gymnasium_and_sb3_checks(tmp_path, name, write_dataset):
    from stable_baselines3.common.env_checker import check_env as check_for_sb3

    env = gym.make(f"agl_env:AGL/{name}-v0", root=write_dataset(tmp_path))
    check_env(env.unwrapped)
    check_for_sb3(env.unwrapped)
    vector_env = gym.make_vec(f"AGL/{name}-v0", 3, root=tmp_path)
    assert vector_env.reset(seed=0)[0] in vector_env.observation_space

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from agl_env import store
from agl_env.data.augmentation import augment_scenes
from agl_env.data.datasets.catalog import open_dataset
from agl_env.data.layers import get_layer
from agl_env.data.leakage.provenance import compute_source_digests
from agl_env.errors import AGLError
from agl_experiments.cli.data import import_features
from layouts import get_scene_ids


def make_features(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def get_features(scene, layer_name):
    return get_layer(scene, layer_name).get_features(encode=None)


def write_feature_file(path, rows):
    np.save(path, {f"img_{n}": rows[n] for n in sorted(range(len(rows)), key=str)})
    return path


def test_imported_scenes_are_in_numeric_order(tmp_path):
    train, test = make_features(3, 25, 8), make_features(12, 25, 8)
    files = [
        write_feature_file(tmp_path / "sat_train_grid_5.npy", train.astype(">f8")),
        write_feature_file(
            tmp_path / "sat_test_grid_5.npy", [np.asfortranarray(row) for row in test]
        ),
    ]
    import_features(files, tmp_path / "out")
    dataset = open_dataset(tmp_path / "out")
    scenes = dataset.scenes("test", 5)
    assert_array_equal([get_features(scene, "search") for scene in scenes], test)
    assert (scenes[10].id, scenes[0].feature_space) == ("test/img_10", "clip-vit-b-32")
    assert not compute_source_digests(scenes[0]) & compute_source_digests(scenes[1])


@pytest.fixture
def imported_root(tmp_path):
    import_features(
        write_feature_file(tmp_path / "train.npy", make_features(3, 25, 8)), tmp_path / "out"
    )
    return tmp_path / "out"


def test_imported_scenes_are_repeated_instead_of_augmented(imported_root):
    scene = open_dataset(imported_root).scenes("train", 5)[0]
    assert augment_scenes([scene], 2, "aerial", gaps=(0.1,)) == [scene] * 2


def test_operations_that_need_pixels_are_rejected(imported_root):
    dataset = open_dataset(imported_root)
    with pytest.raises(AGLError, match="no pixels"):
        dataset.scenes("train", 5)[0].search.read()
    with pytest.raises(AGLError, match="use --grid 5"):
        dataset.scenes("train", 4)
    with pytest.raises(AGLError, match=r"gap=0\.1 requires imagery"):
        gym.make("agl_env:AGL/Raster-v0", root=imported_root, gap=0.1)


def test_environment_observes_imported_features(imported_root):
    env = gym.make("agl_env:AGL/Raster-v0", root=imported_root)
    observation, _ = env.reset(options={"scene": 2, "start": 3, "goal": 20})
    assert_array_equal(
        [observation["patch"], observation["cue"]], make_features(3, 25, 8)[2, [3, 20]]
    )


def test_mmgag_features_pair_with_their_cues(tmp_path):
    aerial, ground, text = make_features(12, 11, 11, 8), make_features(12, 8), -make_features(12, 8)
    np.save(tmp_path / "text.npy", text)
    import_features(
        write_feature_file(tmp_path / "sat.npy", aerial),
        ground=write_feature_file(tmp_path / "ground.npy", ground),
        text=tmp_path / "text.npy",
    )
    scene = open_dataset("sat").scenes("test", 5)[10]
    assert (scene.shape, scene.goals, scene.get_cue_cells("text")) == ((11, 11), (60,), [60])
    for kind, row in (("aerial", aerial[10, 5, 5]), ("ground", ground[10]), ("text", text[10])):
        assert_array_equal(get_features(scene, kind), [row])


def test_text_order_restores_numeric_scene_order(tmp_path):
    aerial, ground = make_features(50, 25, 4), make_features(2, 4)
    path = write_feature_file(tmp_path / "a.npy", aerial[sorted(range(50), key=str)])
    photos = write_feature_file(tmp_path / "g.npy", ground)
    with pytest.raises(AGLError, match="--goals cycle"):
        import_features(path, ground=photos)
    import_features(path, ground=photos, goals="cycle", text_order=True)
    for number, scene in enumerate(open_dataset("a").scenes("test", 5)):
        assert_array_equal(get_features(scene, "aerial"), aerial[number, [number % 25]])
        assert_array_equal(get_features(scene, "ground"), ground[[number // 25]])


def test_aerial_cues_come_from_the_before_features(tmp_path):
    after = make_features(2, 25, 4)
    before = write_feature_file(tmp_path / "pre.npy", -after)
    import_features(write_feature_file(tmp_path / "post.npy", after), before=before)
    import_features(before)
    scene, intact = (open_dataset(name).scenes("test", 5)[1] for name in ("post", "pre"))
    assert_array_equal(
        [get_features(scene, "search"), get_features(scene, "aerial")], [after[1], -after[1]]
    )
    assert compute_source_digests(scene) & compute_source_digests(intact)


def test_pickled_code_is_not_run(tmp_path):
    class FileCreator:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    np.save(tmp_path / "a.npy", {"img_0": FileCreator()})
    with pytest.raises(AGLError, match="open, which was not run"):
        import_features(tmp_path / "a.npy")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({}, "empty"),
        ({"a": make_features(25, 4)}, "keys other than img_0"),
        ({"img_0": make_features(25, 4), "img_1": make_features(16, 4)}, "mixes shapes"),
        ({"img_0": make_features(24, 4)}, r"\(K\*K, D\)"),
        ({"img_0": make_features(25, 4) * np.nan}, "finite"),
        ({"img_0": np.array([None])}, "not of floats"),
        ({"img_0": [1.0]}, "not a dict of arrays"),
        (make_features(3, 4), "with --ground"),
    ],
)
def test_malformed_content_is_rejected(tmp_path, content, message):
    np.save(tmp_path / "a.npy", content)
    with pytest.raises(AGLError, match=message):
        import_features(tmp_path / "a.npy")


def test_truncated_file_is_named_in_the_error(tmp_path):
    path = write_feature_file(tmp_path / "a.npy", make_features(2, 25, 4))
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(AGLError, match=r"cannot import \S*a\.npy"):
        import_features(path)


def test_import_adds_splits_but_never_overwrites(tmp_path):
    first = write_feature_file(tmp_path / "a.npy", make_features(2, 25, 4))
    second, output_directory = (
        write_feature_file(tmp_path / "b.npy", make_features(3, 25, 4)),
        tmp_path / "out",
    )
    for path, split in ((first, None), (first, None), (second, "train")):
        import_features(path, output_directory, split)
    for directory, message in (
        (output_directory, "already holds other test"),
        (tmp_path, "is in use"),
    ):
        with pytest.raises(AGLError, match=message):
            import_features(second, directory)
    assert [
        len(get_scene_ids(open_dataset(output_directory), split)) for split in ("train", "test")
    ] == [3, 2]


def test_newer_manifest_format_is_rejected(imported_root):
    (imported_root / "agl-features.json").write_text(f'{{"format": {store.FORMAT + 1}}}')
    with pytest.raises(AGLError, match="upgrade"):
        open_dataset(imported_root)

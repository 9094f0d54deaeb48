import pickle

import numpy as np
import pytest

from agl_encoders.texture import Texture
from agl_env import plugins
from agl_env.data.scene import extract_patches
from agl_env.data.synthetic import Synthetic, dataset
from agl_env.data.synthetic.canvas import LandCover
from agl_env.data.synthetic.captions import generate_caption
from agl_env.data.synthetic.ground_view import render_ground_view
from agl_env.data.synthetic.landscape import Landscape, render_landscape
from agl_env.errors import AGLError


def test_digests_match_format_1():
    scene = Synthetic(disaster=True, seed=3).scenes("val", 5)[2]
    sources = (scene.search, scene.before, scene.cues["ground"][7], scene.cues["text"][7])
    assert [source.digest() for source in sources] == [
        "756255f34b8cc07ee320571e63c1187a",
        "de5a627e8e5b90f65da47460d9b02c2b",
        "38c2915048a8d23660afbd345e1a4ef5",
        "28b1e5103f9151c9da9c00417b2a7369",
    ]


@pytest.mark.parametrize(("grid", "counts"), [(5, [200, 20, 30, 250]), (25, [32, 3, 5, 40])])
def test_default_scene_counts_shrink_on_large_grids(grid, counts):
    splits = ("train", "val", "test", "all")
    assert [len(Synthetic().scenes(split, grid)) for split in splits] == counts


def test_ids_cues_and_unique_digests_are_listed_without_rendering(monkeypatch):
    monkeypatch.setattr(dataset, "render_landscape", None)
    scenes = Synthetic(disaster=True).scenes("all", 5)
    assert len({scene.id for scene in scenes}) == 250
    images = [image for scene in scenes for image in (scene.search, scene.before)]
    images += [cue.content for cue in scenes[0].cues["ground"]]
    images.append(Synthetic().scenes("train", 6)[0].search)
    images.append(Synthetic(seed=1).scenes("train", 5)[0].search)
    assert len({image.digest() for image in images}) == 500 + 25 + 2
    for kind in ("aerial", "ground", "text"):
        assert list(scenes[0].get_cue_cells(kind)) == list(range(25))


def test_scene_depends_only_on_seed_split_and_index():
    images = [scene.search.read() for scene in Synthetic(train=2, val=1, test=1).scenes("all", 2)]
    assert np.array_equal(images[3], Synthetic().scenes("test", 2)[0].search.read())
    images.append(Synthetic(seed=1).scenes("train", 2)[0].search.read())
    assert len({image.tobytes() for image in images}) == 5


def test_pixels_match_generator_version():
    """If this fails, increment the version, which keys cached features, and update the means."""
    scene = Synthetic(disaster=True).scenes("train", 3)[0]
    images = (scene.before, scene.search, scene.cues["ground"][4].content)
    assert dataset.GENERATOR_VERSION == 2
    means = [image.read().mean() for image in images]
    assert means == pytest.approx([113.54, 123.05, 157.28], abs=0.02)


@pytest.mark.parametrize("grid", [2, 7, 25])
def test_every_cell_is_rendered_on_any_grid(grid):
    scene = Synthetic().scenes("val", grid)[0]
    image = scene.search.read()
    assert (image.shape, image.dtype) == ((64 * grid, 64 * grid, 3), np.uint8)
    assert extract_patches(image, scene.shape).std((1, 2)).min() > 0


def test_dataset_scenes_and_cues_are_picklable():
    scene = pickle.loads(pickle.dumps(Synthetic(disaster=True))).scenes("val", 2)[0]
    restored = pickle.loads(pickle.dumps(scene))
    assert restored.search.digest() == scene.search.digest()
    assert np.array_equal(restored.before.read(), scene.before.read())
    caption = pickle.loads(pickle.dumps(restored.cues["text"][-1]))
    assert (caption.cell, caption.content) == (3, scene.cues["text"][3].content)
    assert [cue.cell for cue in restored.cues["ground"][1:3]] == [1, 2]


@pytest.mark.parametrize("disaster", [False, True])
def test_pixels_do_not_depend_on_the_rendered_window(disaster):
    for index in range(4):
        padded = render_landscape((0, 0, index), -64, 448, disaster).image[64:-64, 64:-64]
        unpadded = render_landscape((0, 0, index), 0, 320, disaster).image
        assert (abs(unpadded.astype(int) - padded) > 2).mean() < 1e-4


@pytest.mark.parametrize("kind", ["aerial", "ground"])
def test_cue_features_are_independent_of_the_cell(kind):
    features = []
    for scene in Synthetic(train=60).scenes("train", 2):
        photos = (cue.content.read() for cue in scene.cues["ground"])
        items = list(photos) if kind == "ground" else extract_patches(scene.search.read(), (2, 2))
        features.append(Texture().encode(items, kind))
    offsets = np.array(features) - np.mean(features, 1, keepdims=True)  # [scenes, cells, features]
    z_scores = offsets.mean(0) / offsets.std(0) * len(offsets) ** 0.5
    assert abs(z_scores).max() < 4.5


@pytest.fixture(scope="module")
def landscapes():
    return [render_landscape((0, 0, index), 0, 320) for index in range(12)]


def test_every_land_cover_occurs_and_none_dominates(landscapes):
    fractions = np.bincount(np.ravel([item.cover for item in landscapes])) / (12 * 320**2)
    assert len(fractions) == len(LandCover)
    assert 0.001 < fractions.min() <= fractions.max() < 0.4


def test_imagery_is_continuous_across_cells(landscapes):
    patches = np.array([extract_patches(item.image, (5, 5)) for item in landscapes], float)
    adjacent_difference = abs(patches[:, 0, :, -1] - patches[:, 1, :, 0]).mean()
    distant_difference = abs(patches[:, 0, :, -1] - patches[:, 3, :, 0]).mean()
    assert adjacent_difference < distant_difference / 2


def test_disaster_changes_only_the_search_image():
    disaster = plugins.build_plugin("dataset", "synthetic-disaster")
    assert (disaster.name, Synthetic().name) == ("synthetic-disaster", "synthetic")
    for damaged, intact in zip(
        disaster.scenes("val", 5)[:6], Synthetic(val=6).scenes("val", 5), strict=True
    ):
        assert damaged.before.digest() == intact.search.digest() != damaged.search.digest()
        assert (damaged.cues, intact.before) == (intact.cues, None)
        images = damaged.search.read().astype(float), damaged.before.read().astype(float)
        assert abs(images[0] - images[1]).mean() > 5
        assert np.corrcoef(*(np.diff(image.mean(2)).ravel() for image in images))[0, 1] > 0.3


def test_caption_names_areas_positions_and_exits():
    cover = np.full((64, 64), LandCover.FOREST, np.uint8)
    assert generate_caption(cover) == "Mostly forest."
    cover[40:, :24] = LandCover.WHEAT
    cover[:20, 40:44] = cover[16:20, 40:] = LandCover.RIVER
    cover[30:32, :10] = LandCover.ROAD
    assert generate_caption(cover) == (
        "Mostly forest, with ripe wheat in the south-west. A river runs north to east. "
        "A road leads west."
    )


def test_each_caption_describes_its_own_cell():
    scene = Synthetic().scenes("val", 5)[7]
    cover = render_landscape(scene.search.spec.seed, 0, 320).cover
    cells = cover.reshape(5, 64, 5, 64).swapaxes(1, 2).reshape(25, 64, 64)
    expected = [generate_caption(cell) for cell in cells]
    assert [cue.content for cue in scene.cues["text"]] == expected
    assert len(set(expected)) > 15


def test_ground_view_faces_north_in_perspective():
    image, height = np.zeros((192, 192, 3), np.uint8), np.zeros((192, 192), np.float32)
    image[:, :96], image[:, 96:] = (200, 0, 0), (0, 200, 0)  # red to the west, green to the east
    image[100:104, 98:106], height[100:104, 98:106] = (0, 0, 200), 10  # a blue tree, to the right
    landscape = Landscape(image, np.zeros((192, 192), np.uint8), height)
    view = render_ground_view(landscape, 64, 64, 64, np.random.default_rng(0)).astype(int)
    assert view.shape == (96, 128, 3)
    assert (view[90, 20].argmax(), view[90, 110].argmax()) == (0, 1)
    assert view[:15].min() > 80  # sky
    tree_rows, tree_columns = np.nonzero((view[..., 2] > 100) & (view[..., :2].max(2) < 40))
    # 23 px away and 10 px high: 76 * 10 / 23 = 33 rows, centred on the horizon.
    assert (tree_rows.min(), tree_rows.max()) == pytest.approx((24, 56), abs=2)
    assert tree_columns.min() > 64


def test_ground_view_is_closest_in_colour_to_its_own_cell():
    matched_distances, mean_distances = [], []
    for scene in Synthetic().scenes("val", 5)[:3]:
        aerial = extract_patches(scene.search.read(), scene.shape).mean((1, 2))
        photos = np.array([cue.content.read()[45:].mean((0, 1)) for cue in scene.cues["ground"]])
        distances = abs(aerial[:, None] - photos).sum(2)
        matched_distances.append(np.diag(distances).mean())
        mean_distances.append(distances.mean())
    assert np.mean(matched_distances) < 0.85 * np.mean(mean_distances)


@pytest.mark.parametrize(
    ("options", "split", "grid", "message"),
    [
        ({}, "valid", 5, "did you mean 'val'"),
        ({}, "val", 1, r"grid must be an integer in \[2, 64\].* got 1"),
        ({}, "val", 10_000, "grid must be .* got 10000"),
        ({"train": -1}, "val", 5, "train must be .* got -1"),
        ({"seed": 0.5}, "val", 5, r"seed must be .* got 0\.5"),
    ],
)
def test_invalid_argument_is_rejected(options, split, grid, message):
    with pytest.raises(AGLError, match=message):
        Synthetic(**options).scenes(split, grid)

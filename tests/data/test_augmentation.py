from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from agl_env.data.augmentation import augment_scenes
from agl_env.data.scene import ArrayImage, Cue, Scene, extract_patches
from agl_env.data.synthetic import Synthetic
from layouts import make_noise_image

IMAGE = make_noise_image(0, 43, 62)  # not a whole number of cells
SCENE = Scene("a", (4, 6), ArrayImage(IMAGE), before=ArrayImage(255 - IMAGE))
FIXED_GOAL_SCENE = replace(
    SCENE, goals=(1, 8), cues={"ground": [Cue(7, SCENE.search)], "text": [Cue(3, "x")]}
)


def get_sorted_goal_pixels(scene, kind):
    """Return the pixel values of each cue's cell, in an order that no symmetry changes."""
    patches = extract_patches(scene.search.read(), scene.shape)[list(scene.get_cue_cells(kind))]
    return np.sort(patches.reshape(len(patches), -1))


def test_view_digest_matches_format_1():
    scene = Synthetic(disaster=True, seed=3).scenes("val", 5)[2]
    view = augment_scenes([scene], 2, "aerial")[1]
    assert view.search.digest() == "c643419ecac53f9b7bb2bc1bb1d9946e"


@pytest.mark.parametrize("kind", ["aerial", "ground"])
def test_symmetries_preserve_the_content_of_goal_cells(kind):
    views = augment_scenes([FIXED_GOAL_SCENE], 8, kind)
    assert views[0] is FIXED_GOAL_SCENE
    assert len({view.search.read().tobytes() for view in views}) == 8
    assert {view.shape for view in views} == {(4, 6), (6, 4)}
    expected = get_sorted_goal_pixels(FIXED_GOAL_SCENE, kind)
    for view in views:
        assert_array_equal(get_sorted_goal_pixels(view, kind), expected)


def test_search_and_before_images_get_the_same_random_crop():
    views = augment_scenes([SCENE], 12, "aerial")
    assert len({view.search.digest() for view in views}) == len({view.id for view in views}) == 12
    assert len({view.search.read().size for view in views}) > 2
    for view in views:
        assert_array_equal(view.before.read(), 255 - view.search.read())


def test_text_views_differ_only_in_gap():
    views = augment_scenes([FIXED_GOAL_SCENE] * 2, 3, "text", gaps=(0.0, 0.1))
    assert [view.gap for view in views] == [0, 0.1, 0] * 2
    assert all(view.search is SCENE.search for view in views)
    assert all(view.cues is FIXED_GOAL_SCENE.cues for view in views)


def test_views_depend_only_on_image_content():
    other = replace(SCENE, search=ArrayImage(make_noise_image(1, 43, 62)))
    expected = [view.search.digest() for view in augment_scenes([SCENE], 3, "aerial")]
    views = augment_scenes([other, replace(SCENE, id="b")], 5, "aerial")
    assert [view.search.digest() for view in views[5:8]] == expected


def test_views_of_a_scene_decode_it_once():
    class CountingImage(ArrayImage):
        read_count = 0

        def read(self):
            CountingImage.read_count += 1
            return self.array

    scene = Scene("a", (4, 4), CountingImage(make_noise_image(77)))
    for view in augment_scenes([scene], 8, "aerial")[1:]:
        view.search.read()
    assert CountingImage.read_count == 1

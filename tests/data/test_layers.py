from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from agl_env.data.layers import CueLayer, get_layer
from agl_env.data.scene import ArrayImage, Cue, Scene, extract_patches, require_pixels
from agl_env.data.synthetic import Synthetic
from agl_env.errors import AGLError
from layouts import make_noise_image

SEARCH, BEFORE, PHOTO = (make_noise_image(seed) for seed in range(3))
SCENE = Scene(
    "a",
    (2, 2),
    ArrayImage(SEARCH),
    before=ArrayImage(BEFORE),
    goals=(3, 1),
    cues={"ground": [Cue(3, ArrayImage(PHOTO))], "text": [Cue(3, "a mill"), Cue(0, "a barn")]},
)
IMPORTED = replace(SCENE, features={"search": np.eye(4)}.__getitem__)


@pytest.mark.parametrize(
    ("name", "expected_key"),
    [
        ("search", "c02efa94768c618029439cd65d60686b"),
        ("aerial", "f4001d222e2af715d75dd9d0c2762e0b"),
        ("drone", "faed80036cedd5689142efa346ad94f9"),
        ("ground", "1436b29ddfa46f77eb7be814070f1e35"),
        ("text", "c444f7ee76d2929330291828f088f0f2"),
    ],
)
def test_cache_keys_match_format_1(name, expected_key):
    scene = replace(Synthetic(disaster=True, seed=3).scenes("val", 5)[2], gap=0.1)
    assert get_layer(scene, name).compute_cache_key() == expected_key


@pytest.mark.parametrize(
    ("name", "kind", "expected_items"),
    [
        ("search", "aerial", extract_patches(SEARCH, (2, 2))),
        ("aerial", "aerial", extract_patches(BEFORE, (2, 2))[[3, 1]]),
        ("drone", "drone", SCENE.render_drone_views()),
        ("ground", "ground", [PHOTO]),
        ("text", "text", ["a mill", "a barn"]),
    ],
)
def test_layer_has_one_row_per_cell_or_cue(name, kind, expected_items):
    layer = get_layer(SCENE, name)
    assert layer.kind == kind
    assert_array_equal(layer.get_features(lambda x: np.array(x.read_items())), expected_items)
    assert_array_equal(layer.read_item(len(expected_items) - 1), expected_items[-1])


def test_cue_layer_needs_no_scene():
    layer = CueLayer("gallery", "drone", SCENE.cues["ground"])
    assert layer.compute_cache_key() == get_layer(SCENE, "ground").compute_cache_key()


def test_imported_layer_returns_features_without_encoding():
    layer = get_layer(IMPORTED, "search")
    assert_array_equal(layer.get_features(encode=None), np.eye(4))
    assert layer.read_item(0) is None


def test_require_pixels_names_the_consumer_and_the_scene():
    with pytest.raises(AGLError, match="a matcher requires imagery, but scene 'b'"):
        require_pixels([SCENE, replace(IMPORTED, id="b")], "a matcher")

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

from agl_env.data.perturbation import FIELD, render_layer
from agl_env.data.scene import ArrayImage, Scene
from agl_env.plugins import build_plugin

pytest.importorskip("cv2")
INLIERS = 9


def make_image(seed):
    noise = gaussian_filter(np.random.default_rng(seed).normal(size=(500, 500)), 3)
    return (128 + 35 * noise / noise.std()).clip(0, 255).astype(np.uint8)[..., None].repeat(3, 2)


def compare(cues, patches, kind="aerial"):
    matcher = build_plugin("matcher", "sift")
    descriptions = matcher.describe(cues, kind), matcher.describe(patches, "aerial")
    return matcher.compare(*map(torch.from_numpy, descriptions), kind)


@pytest.mark.parametrize("kind", ["aerial", "drone"])
def test_a_field_cue_matches_its_own_cell_and_no_cell_of_another_scene(kind):
    scene, other = (Scene("noise", (5, 5), ArrayImage(make_image(seed))) for seed in (0, 1))
    cues = render_layer(scene, kind, FIELD)[6:9]
    own = compare(cues, render_layer(scene, "search", FIELD)[6:9], kind)
    wrong = compare(cues, render_layer(other, "search", FIELD)[6:9], kind)
    assert own[:, :9].argmax(1).tolist() == [4, 4, 4]
    assert own[:, INLIERS].expm1().min() > 8 and wrong[:, INLIERS].expm1().max() < 5


def test_a_partial_overlap_points_at_the_adjacent_cell():
    image = make_image(0)
    cue = np.rot90(image[200:300, 262:362])
    assert compare(cue[None], image[None, 200:300, 200:300])[0, :9].argmax() == 5


def test_an_image_without_keypoints_gives_no_evidence():
    evidence = compare(np.zeros((1, 50, 50, 3), np.uint8), make_image(0)[None, :100, :100])
    assert evidence.isfinite().all() and not evidence[0, :12].any()

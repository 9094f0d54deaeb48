import copy
from itertools import pairwise

import numpy as np
import pytest
import torch
from PIL import Image

from agl_env import AGLError
from agl_env.core.grid import ACTION_OFFSETS
from agl_env.data import oblique
from agl_env.data.scene import extract_patches
from agl_experiments.locate.navigator import Navigator, scan_grid
from agl_experiments.locate.pose_search import PoseSearch
from locate_fixtures import compute_angle_error, make_colour_scene, make_ground, take_photo
from second_device import NAME, SecondDevice

GROUND = make_ground(10)
PATCHES = extract_patches(GROUND, (5, 5))


def fly(navigator, cue, start=0, patches=PATCHES, **options):
    navigator.reset(cue, start, **options)
    return list(navigator.follow_route(patches.__getitem__))


@pytest.mark.parametrize(
    ("x", "y", "width", "heading", "shape"),
    [
        (3.3, 1.6, 0.7, 200, (64, 64)),
        (1.4, 3.7, 1.3, 47, (300, 400)),
        (2.7, 3.2, 1.5, 310, (200, 120)),
        (2.6, 2.4, 3.8, 100, (180, 320)),
    ],
)
def test_a_cue_of_any_size_aspect_and_heading_is_found(dense_model, x, y, width, heading, shape):
    cue = take_photo(GROUND, x, y, width, heading, shape)
    final = fly(Navigator(dense_model, budget=40), cue)[-1]
    assert final.found and final.confidence > 0.95
    assert final.cell == final.goal_cell == int(y) * 5 + int(x) == final.posterior.argmax()
    assert final.centre == pytest.approx((x, y), abs=0.05)
    assert final.pose.width == pytest.approx(width, rel=0.05)
    assert compute_angle_error(final.pose.heading, heading) < 3


def test_one_patch_of_a_wide_cue_gives_the_shortest_route_to_its_centre(dense_model):
    navigator = Navigator(dense_model)
    decisions = fly(navigator, take_photo(GROUND, 2.5, 2.5, 3.4, 0, (200, 200)), start=6)
    assert decisions[0].goal_cell == 12 and len(navigator.route) == 3


def test_an_oblique_cue_is_found(dense_model):
    cue = oblique.render_view(GROUND, (5, 5), 8, oblique.Pose.looking(130, 36, 2))
    final = fly(Navigator(dense_model, budget=30), cue, kind="drone")[-1]
    assert final.found and final.goal_cell == 8


def test_a_stated_width_narrows_the_search(dense_model):
    cue, navigator = take_photo(GROUND, 2.5, 2.5, 2.4), Navigator(dense_model, budget=2)
    assert fly(navigator, cue, 12, cue_width=2.1)[-1].found
    assert not fly(navigator, cue, 12, cue_width=0.8)[-1].found


@pytest.mark.parametrize("seed", [20, 21, 22])
def test_a_cue_of_another_scene_spends_the_budget_and_is_not_found(dense_model, seed):
    navigator = Navigator(dense_model, budget=6)
    decisions = fly(navigator, take_photo(make_ground(seed), 2.5, 2.5))
    assert not decisions[-1].found and len(navigator.route) == 7
    assert np.median(decisions[-1].posterior.flat[navigator.route]) < 1e-3
    for decision, (before, after) in zip(decisions, pairwise(navigator.route), strict=False):
        assert after == decision.cell == before + ACTION_OFFSETS[decision.action] @ (5, 1)
        assert decision.posterior.sum() == pytest.approx(1)


@pytest.mark.parametrize("shape", [(1, 5), (5, 2), (3, 7)])
def test_the_route_stays_on_a_rectangular_grid(dense_model, shape):
    patches, navigator = (
        extract_patches(make_ground(3, *shape), shape),
        Navigator(dense_model, shape),
    )
    assert fly(navigator, take_photo(GROUND, 2, 2), 0, patches)[-1].posterior.shape == shape
    steps = np.diff(np.divmod(navigator.route, shape[1]))
    assert (np.abs(steps).sum(0) == 1).all() and max(navigator.route) < len(patches)


def test_images_may_be_files_or_pillow_images_of_any_resolution(dense_model, tmp_path):
    Image.fromarray(take_photo(GROUND, 2.5, 2.5)).save(tmp_path / "cue.png")
    navigator = Navigator(dense_model)
    navigator.reset(tmp_path / "cue.png", 12)
    decision = navigator.step(Image.fromarray(PATCHES[12]).resize((300, 300)).convert("RGBA"))
    assert decision.done and decision.found and decision.action is None
    with pytest.raises(AGLError, match="call reset"):
        navigator.step(PATCHES[12])


def test_another_device_gives_the_same_pose(dense_model):
    cue, network = take_photo(GROUND, 2.4, 2.6), dense_model.extractor.matcher.descriptors

    @torch.no_grad()
    def measure_best_pose(network):
        search = PoseSearch(network, cue, (1.2, 1.8), "aerial")
        patch = search.describe_patch(PATCHES[12], 2.5 + 2.5j)
        (measurement,) = search.measure_poses([(search.propose_poses(patch)[0], patch)])
        return [*measurement.pose, *measurement[1:]]

    expected, other = measure_best_pose(network), copy.deepcopy(network)
    with SecondDevice():
        assert measure_best_pose(other.to(NAME)) == pytest.approx(expected)


def test_a_scan_finds_a_cue_in_the_first_rows_of_a_tall_grid(dense_model):
    ground = make_ground(11, 10, 2)
    patches, cue = extract_patches(ground, (10, 2)), take_photo(ground, 1.1, 1.3, 1.0)
    estimate = scan_grid(dense_model, cue, (10, 2), patches.__getitem__)
    assert estimate.found and estimate.centre == pytest.approx((1.1, 1.3), abs=0.05)


def test_a_text_cue_is_declared_by_the_agent(text_run):
    scene, navigator = make_colour_scene(30), Navigator(text_run, budget=30)
    patches = extract_patches(scene.search.read(), scene.shape)
    final = fly(navigator, scene.cues["text"][13].content, 0, patches, kind="text")[-1]
    assert final.found and final.goal_cell == 13 and final.pose is None


@pytest.mark.parametrize(
    ("cue", "options", "message"),
    [
        (np.full((50, 50, 3), 90, np.uint8), {}, "blank"),
        (GROUND[:8], {}, "at least 16 px"),
        (GROUND / 255, {}, "must be uint8"),
        (GROUND, {"start": 25}, "start must be an integer from 0 to 24"),
        (GROUND, {"cue_width": 9}, "cue_width must be from 0.7 to 4 cells"),
        ("a red roof", {"kind": "text"}, "not text"),
    ],
)
def test_an_invalid_argument_is_named(dense_model, cue, options, message):
    with pytest.raises(AGLError, match=message):
        Navigator(dense_model).reset(cue, **{"start": 0} | options)


def test_an_agent_that_cannot_declare_is_rejected():
    with pytest.raises(AGLError, match="random cannot declare"):
        Navigator("random")

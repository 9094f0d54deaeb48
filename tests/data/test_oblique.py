"""Simulated drone views."""

import math

import gymnasium as gym
import numpy as np
import pytest

from agl_env.data import oblique
from agl_env.data.oblique import Pose
from agl_env.data.scene import ArrayImage, Scene, extract_patches
from agl_env.data.synthetic import Synthetic

CELL_FILLING_RANGE = 0.5 / math.tan(math.radians(oblique.FIELD_OF_VIEW / 2))


@pytest.mark.parametrize("rotation_count", range(4))
def test_nadir_view_is_the_cell_rotated_by_the_heading(rotation_count):
    image = np.random.default_rng(0).integers(256, size=(60, 60, 3), dtype=np.uint8)
    view = oblique.render_view(
        image, (3, 3), 5, Pose.looking(90 * rotation_count, 0, CELL_FILLING_RANGE)
    )
    assert (
        np.abs(view.astype(int) - np.rot90(extract_patches(image, (3, 3))[5], rotation_count)).max()
        <= 1
    )


def test_homography_matches_analytic_ray_intersections():
    # Facing east from 45 degrees, the top edge's ray is 65 degrees off nadir, the bottom's 25.
    pose = Pose.looking(90, 45, 2)
    for v, angle in ((-1, 65), (0, 45), (1, 25)):
        x, y, w = oblique.compute_homography(pose) @ (0, v, 1)
        assert (x / w, y / w) == pytest.approx(
            (pose.altitude * (math.tan(math.radians(angle)) - 1), 0)
        )


def test_view_at_the_scene_edge_has_no_blank_padding():
    scene = Scene("grey", (5, 5), ArrayImage(np.full((100, 100, 3), 130, np.uint8)))
    assert (scene.render_drone_views() == 130).all()


def test_drone_cues_are_rendered_from_the_before_image():
    plain, damaged = (Synthetic(disaster=d).scenes("val", 5)[0] for d in (False, True))
    assert np.array_equal(plain.render_drone_views(), damaged.render_drone_views())


def test_poses_cover_all_headings_and_the_pitch_limits():
    poses = np.array(oblique.generate_poses("any digest", 500))
    assert np.histogram(poses[:, 0], 4, (0, 360))[0].min() > 90
    assert 30 <= poses[:, 1].min() < 31 and 44 < poses[:, 1].max() <= 45


def test_drone_cue_observation_is_the_view_of_the_goal():
    dataset = Synthetic(train=1)
    env = gym.make("AGL/Raster-v0", dataset=dataset, cue="drone", encoder=None)
    observation, _ = env.reset(options={"scene": 0, "start": 0, "goal": 18})
    assert np.array_equal(
        observation["cue"], dataset.scenes("train", 5)[0].render_drone_views()[18]
    )

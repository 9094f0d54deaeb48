"""The search and the alignment, on inputs whose true pose is known. Nothing here is trained."""

import cmath
import math

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

from agl_encoders.dense import alignment, views, voting
from agl_encoders.dense.descriptors import (
    CELL_STEPS,
    CHANNEL_COUNT,
    MAP_SIZE,
    DescriptorNetwork,
    build_steering_matrices,
)
from agl_encoders.dense.sampling import LatticeSampler
from agl_encoders.dense.search import PoseSearch
from agl_env.data import oblique
from agl_env.data.scene import ArrayImage, Scene

CPU = torch.device("cpu")


def make_smooth_noise(channels, size, sigma, seed=0):
    noise = np.random.default_rng(seed).normal(size=(1, channels, size, size))
    noise = gaussian_filter(noise, (0, 0, sigma, sigma))
    return torch.from_numpy(noise / noise.std()).float()


def crop(ground, size, centre=0j, similarity=1 + 0j):
    points = centre + similarity * size * voting.build_grid(size, CPU)
    return voting.sample_images(ground, points[None])


@torch.no_grad()
def test_a_quarter_turn_of_the_image_turns_and_steers_the_descriptors():
    torch.manual_seed(0)
    network, images = DescriptorNetwork(), torch.rand(2, 3, 32, 48)
    maps, summary = network(images)
    turned_maps, turned_summary = network(images.rot90(-1, (2, 3)))
    steering = build_steering_matrices(torch.tensor(math.pi / 2))
    expected = torch.einsum("ij,njyx->niyx", steering, maps.rot90(-1, (2, 3)))
    assert maps.shape == (2, CHANNEL_COUNT, 10, 14)
    torch.testing.assert_close(turned_maps, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(turned_summary[:, 4], summary[:, 4], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("centre", "degrees", "scale", "region"),
    [
        (0.1 - 0.2j, 18, 0.894, 4),
        (0.8 + 0.1j, 117, 1.118, 5),
        (-0.15 - 0.75j, 207, 1.118, 1),
        (-0.78 + 0.15j, 306, 0.894, 3),
        (0.72 + 0.74j, 279, 1.118, 8),
    ],
)
def test_the_search_finds_the_pose_of_ideal_descriptors(centre, degrees, scale, region):
    ground = make_smooth_noise(CHANNEL_COUNT, 80, 0.7) * 0.4
    similarity = cmath.rect(scale, math.radians(degrees))
    unsteer = build_steering_matrices(torch.tensor(-math.radians(degrees)))
    cue = crop(ground, MAP_SIZE, CELL_STEPS * centre, similarity)
    votes = PoseSearch()(torch.einsum("ij,njyx->niyx", unsteer, cue), crop(ground, MAP_SIZE))
    assert votes.regions[0, 0] == region
    assert abs(votes.centres[0, 0] - centre) < 0.03
    assert abs(votes.similarities[0, 0] - similarity) < 0.01


@pytest.mark.parametrize("centre", [5 + 3j, 58 - 6j, 10 - 60j])
def test_alignment_recovers_the_pose_and_rejects_other_ground(centre):
    ground, other = (2 + 0.2 * make_smooth_noise(1, 256, 1.5, seed) for seed in (0, 1))
    similarity = cmath.rect(1.1, 0.6)
    cue = crop(ground, 64, centre, similarity)[:, 0].expand(2, -1, -1)
    patches = 0.9 * torch.cat([crop(ground, 64), crop(other, 64)])[:, 0] + 0.3
    rounding = cmath.rect(1.04, -0.06)
    guess = [
        torch.full((2, 1), value)
        for value in (centre * (1 + rounding) / 2 + 1 - 1j, similarity * rounding)
    ]
    result = alignment.align_poses(cue, patches, *guess, alignment.select_windows(cue, *guess))
    assert abs(result.centres[0, 0] - centre) < 0.5
    assert abs(result.similarities[0, 0] - similarity) < 0.015
    same, different = result.features[:, 0, 1].tanh()
    assert same > 0.95
    assert different < 0.7


def test_a_drone_view_at_the_mean_pose_is_rectified_to_the_ground():
    ground = (0.5 + 0.15 * make_smooth_noise(3, 320, 4.0)).clamp(0, 1)
    pixels = (255 * ground[0].permute(1, 2, 0)).round().byte().numpy()
    view = oblique.render_view(pixels, (5, 5), 12, oblique.Pose.looking(0, 37.5, 1.95))
    canvas, mask = views.project_to_ground(view[None], views.DRONE_HOMOGRAPHY, CPU)
    error = (canvas - crop(ground, views.CANVAS_PIXELS) * mask).abs()
    assert 0.6 < mask.mean() < 0.9
    assert error.mean() < 0.01


def test_sampled_cues_show_their_patch_at_the_stated_pose():
    noise = (128 + 30 * make_smooth_noise(3, 400, 4.0)).clamp(0, 255)
    scene = Scene("noise", (5, 5), ArrayImage(noise[0].permute(1, 2, 0).byte().numpy()))
    rng = np.random.default_rng(0)
    batch = LatticeSampler([scene], rng, CPU).sample_batch(rng, 4)
    cues, patches = (batch.images[:, index].flatten(0, 1)[:, 1:2] for index in (0, 1))
    offset = 64 * (batch.centres[:, 0] - batch.centres[:, 1]).view(-1, 1, 1)
    points = 16 * voting.build_grid(16, CPU)
    first = voting.sample_images(cues, points.expand(len(cues), -1, -1))
    second = voting.sample_images(patches, offset + batch.similarities.view(-1, 1, 1) * points)
    correlations = torch.stack([first, second], 1).flatten(2)
    assert torch.stack([pair.corrcoef()[0, 1] for pair in correlations]).median() > 0.98


def test_sampled_cues_come_from_the_before_layer_in_half_of_the_lattices():
    before, after = (ArrayImage(np.full((50, 50, 3), value, np.uint8)) for value in (30, 220))
    rng = np.random.default_rng(0)
    sampler = LatticeSampler([Scene("pair", (5, 5), after, before)], rng, CPU)
    is_after = sampler.sample_batch(rng, 24).images.mean((2, 3, 4, 5)) > 0.5
    dates = [tuple(row) for row in is_after.tolist()]
    assert set(dates) == {(False, True), (False, False), (True, True)}
    assert 7 <= dates.count((False, True)) <= 17

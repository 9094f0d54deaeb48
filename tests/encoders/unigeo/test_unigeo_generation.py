"""The view geometry, the heading metric, and the networks of stage II."""

import numpy as np
import pytest
import torch

from agl_encoders.unigeo.metrics import compute_heading_errors
from agl_encoders.unigeo.modules.geometry import compute_sampling_grid, warp_feature_maps
from agl_encoders.unigeo.modules.view_generator import (
    GenerationRequest,
    PoseEstimator,
    ViewGenerator,
)
from agl_encoders.unigeo.settings import GenerationSettings
from agl_encoders.unigeo.training.generation import (
    ViewBatch,
    compute_estimator_losses,
    compute_generator_losses,
)
from agl_env.data import oblique
from agl_env.data.oblique import Pose
from agl_env.data.scene import extract_patches
from agl_env.data.synthetic import Synthetic
from agl_env.settings import SupervisedSettings
from agl_env.training.stage import TrainingStage
from agl_env.training.supervised import train_model


@pytest.fixture(scope="module")
def rendered():
    """Nine satellite patches and their drone views, in [-1, 1], and the views' poses."""
    image, poses = Synthetic().scenes("val", 3)[0].search.read(), oblique.generate_poses("judge", 9)
    views = np.stack([oblique.render_view(image, (3, 3), *pair) for pair in enumerate(poses)])
    arrays = extract_patches(image, (3, 3)), views
    return *(torch.tensor(array).permute(0, 3, 1, 2) / 127.5 - 1 for array in arrays), poses


def test_the_heading_error_measures_the_offset_from_the_true_pose(rendered):
    satellites, views, poses = rendered
    assert np.median(compute_heading_errors(satellites, views, poses)) < 2
    rotated = [pose._replace(heading=pose.heading + 60) for pose in poses]
    assert np.median(compute_heading_errors(satellites, views, rotated)) == pytest.approx(60, abs=2)


def test_the_heading_error_of_a_blank_view_is_chance(rendered):
    satellites, views, poses = rendered
    assert compute_heading_errors(satellites, 0 * views, poses).mean() == pytest.approx(90)


def test_the_inverse_warp_recovers_the_satellite_patch(rendered):
    satellites, views, poses = rendered
    warped, coverage = warp_feature_maps(views, compute_sampling_grid(np.array(poses), 64, False))
    errors = (warped - satellites) * (coverage > 0.99)
    assert torch.nn.functional.avg_pool2d(errors, 4).abs().mean() < 0.03  # resampling blurs


def sample_batch(rng):
    """Smooth random fields serve as both the latents and the backbone's features."""
    satellites = torch.nn.functional.interpolate(torch.randn(16, 4, 4, 4), size=8, mode="bicubic")
    poses = [Pose.sample(rng) for _ in satellites]
    drones = warp_feature_maps(satellites, compute_sampling_grid(np.array(poses), 8, True))[0]
    request = GenerationRequest.from_poses(satellites.flatten(2).mT, poses, [True] * 16)
    return ViewBatch(request, satellites, drones)


def test_the_estimator_and_the_generator_learn_poses():
    torch.manual_seed(0)
    estimator = PoseEstimator(4)
    generator = ViewGenerator(GenerationSettings(width=32, blocks=1), 4, 4, 8)
    arguments = SupervisedSettings(steps=80, lr=2e-2), TrainingStage(), dict
    train_model(
        estimator, lambda r: compute_estimator_losses(estimator, sample_batch(r)), *arguments
    )
    train_model(
        generator,
        lambda r: compute_generator_losses(generator, estimator, sample_batch(r)),
        *arguments,
    )
    batch = sample_batch(np.random.default_rng(0))
    assert compute_estimator_losses(estimator, batch)["pose"] < 0.6  # a constant scores 1.15

    def measure_heading_error(request):
        latents = generator.sample_latents(request, torch.Generator())
        poses = [Pose(*pose) for pose in batch.request.poses.tolist()]
        return compute_heading_errors(batch.satellites, latents, poses).mean()

    shuffled = batch.request._replace(poses=batch.request.poses.roll(1, 0))
    assert measure_heading_error(batch.request) < 30 and measure_heading_error(shuffled) > 60

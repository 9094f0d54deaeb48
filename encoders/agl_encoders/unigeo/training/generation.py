"""Stage II: pose-aware cross-view generation (eq. 5), with stage I frozen."""

import logging
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from agl_encoders.retrieval.datasets.cross_view import CrossViewSplit, stream_images
from agl_encoders.retrieval.datasets.sampling import PairSampler
from agl_encoders.unigeo.model import UniGeo
from agl_encoders.unigeo.modules.view_generator import (
    TIMESTEPS,
    GenerationRequest,
    PoseEstimator,
    ViewGenerator,
)
from agl_encoders.unigeo.training.losses import compute_heading_loss, compute_pose_loss
from agl_env.settings import SupervisedSettings
from agl_env.training.stage import TrainingStage
from agl_env.training.supervised import train_model

# Stored: they name the checkpoints and seed the random generators.
ESTIMATOR_STAGE_NAME, WARM_UP_STAGE_NAME, GENERATOR_STAGE_NAME = (
    "teacher",
    "pose-warm-up",
    "generate",
)
VAL_PAIR_COUNT, POSE_ESTIMATOR_LR = 32, 2e-2

log = logging.getLogger("agl")


class ViewBatch(NamedTuple):
    """N generation requests, with the latents [N, channels, L, L] of both true views."""

    request: GenerationRequest
    satellites: Tensor
    drones: Tensor


class ViewPairDataset:
    """A fixed sample of `count` drone-satellite pairs, encoded by the frozen networks."""

    def __init__(self, model: UniGeo, split: CrossViewSplit, count: int) -> None:
        rng, sampler, self.device = np.random.default_rng(0), PairSampler(split), model.device
        pairs: list = []
        while len(pairs) < count:
            pairs += sampler.sample_pairs(rng, count - len(pairs))
        self.poses = [drone.pose for drone, _ in pairs]
        images = [sample.image for pair in pairs for sample in pair]  # drone images at even indices
        self.image_features = model.extract_image_features(stream_images(images), len(images))
        self.latents = model.vae.encode_latents(stream_images(images), len(images))

    def get_batch(self, indices: np.ndarray, to_drone: np.ndarray) -> ViewBatch:
        """Return the pairs at `indices` [N], each in the direction that `to_drone` [N] gives."""
        maps = self.image_features.read_tensor(2 * indices + to_drone, self.device)
        poses = (self.poses[index] for index in indices)
        return ViewBatch(
            GenerationRequest.from_poses(maps, poses, to_drone.tolist()),
            satellites=self.latents.read_tensor(2 * indices + 1, self.device),
            drones=self.latents.read_tensor(2 * indices, self.device),
        )

    def sample_batch(self, rng: np.random.Generator, size: int) -> ViewBatch:
        """Sample `size` pairs, each in a random direction."""
        return self.get_batch(rng.integers(len(self.poses), size=size), rng.random(size) < 0.5)


def compute_estimator_losses(estimator: PoseEstimator, batch: ViewBatch) -> dict[str, Tensor]:
    """Compute the pose loss of `estimator` on the latents of `batch`."""
    predicted, request = estimator(batch.satellites, batch.drones), batch.request
    return {"pose": compute_pose_loss(predicted, request.poses, request.has_pose)}


def compute_generator_losses(
    generator: ViewGenerator, estimator: PoseEstimator, batch: ViewBatch
) -> dict[str, Tensor]:
    """Compute the weighted diffusion, pose and auxiliary heading losses of eq. 5."""
    request, settings = batch.request, generator.settings
    to_drone = request.to_drone[:, None, None, None]
    targets = torch.where(to_drone, batch.drones, batch.satellites)
    timesteps = torch.randint(TIMESTEPS, (len(targets),), device=targets.device)
    noisy = generator.scheduler.add_noise(targets, torch.randn_like(targets), timesteps)
    condition = generator.build_condition(request)
    predicted = generator(noisy, timesteps, condition)
    generated = batch._replace(
        satellites=torch.where(to_drone, batch.satellites, predicted),
        drones=torch.where(to_drone, predicted, batch.drones),
    )
    headings = generator.heading(condition.context[:, 0])
    return {
        "diffusion": nn.functional.mse_loss(predicted, targets),
        "pose": settings.pose_weight * compute_estimator_losses(estimator, generated)["pose"],
        "heading": settings.heading_weight
        * compute_heading_loss(headings, request.poses[:, 0], request.has_pose),
    }


def train_generation(
    model: UniGeo, train: CrossViewSplit, val: CrossViewSplit, stage: TrainingStage
) -> None:
    """Train the pose estimator, then the generator's conditioning, then the whole generator."""
    if unposed_count := sum(sample.pose is None for sample in train.drones):
        log.warning(
            "%d of %d drone images of %s have no pose, and train the diffusion loss alone; "
            "University-1652's poses are read from files named tour_<place>.kml",
            unposed_count,
            len(train.drones),
            train.name,
        )
    settings, estimator = model.settings.generate, model.pose_estimator
    generator = model.view_generator
    train_set = ViewPairDataset(model, train, settings.pairs)
    rows = np.arange(2 * VAL_PAIR_COUNT)  # each val pair in both directions
    val_batch = ViewPairDataset(model, val, VAL_PAIR_COUNT).get_batch(rows // 2, rows % 2 == 0)

    def train_phase(
        name: str,
        module: nn.Module,
        compute_losses: Callable[[ViewBatch], dict[str, Tensor]],
        steps: int,
        lr: float,
    ) -> None:
        def compute_val_metrics() -> dict[str, float]:
            torch.manual_seed(0)  # the same noise in every round
            return {"score": -float(sum(compute_losses(val_batch).values()))}

        train_model(
            module,
            lambda rng: compute_losses(train_set.sample_batch(rng, settings.batch)),
            SupervisedSettings(steps=steps, batch=settings.batch, lr=lr),
            stage.with_name(name),
            compute_val_metrics,
            rounds=4,
        )

    losses = partial(compute_estimator_losses, estimator)
    train_phase(ESTIMATOR_STAGE_NAME, estimator, losses, settings.teacher_steps, POSE_ESTIMATOR_LR)
    estimator.requires_grad_(False)
    losses = partial(compute_generator_losses, generator, estimator)
    if settings.warm_up:
        generator.dit.requires_grad_(False)
        train_phase(WARM_UP_STAGE_NAME, generator, losses, settings.warm_up, settings.lr)
        generator.dit.requires_grad_(True)
    train_phase(GENERATOR_STAGE_NAME, generator, losses, settings.steps, settings.lr)

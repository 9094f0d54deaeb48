"""The pose-conditioned latent DiT, and the pose estimator that supervises it.

The names of all submodules are stored state_dict keys.
"""

from collections.abc import Iterable
from itertools import product
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from agl_encoders.unigeo.modules import geometry
from agl_encoders.unigeo.modules.backbone import TOKEN_GRID_SIZE
from agl_encoders.unigeo.modules.heads import build_mlp
from agl_encoders.unigeo.settings import GenerationSettings
from agl_env.data.oblique import PITCH_LIMITS, RANGE_LIMITS, Pose
from agl_env.errors import import_extra

WARPED_CHANNELS, TIMESTEPS, SAMPLING_STEPS, HEADING_BIN_COUNT = 32, 1000, 10, 24
PLACEHOLDER_POSE = Pose.looking(0, 0, sum(RANGE_LIMITS) / 2)


class GenerationRequest(NamedTuple):
    """N views to generate. Each pose is the drone's, in either direction."""

    maps: Tensor  # [N, TOKEN_GRID_SIZE ** 2, image_width]: backbone features of the source image
    poses: Tensor  # [N, 4]
    has_pose: Tensor  # bool [N]
    to_drone: Tensor  # bool [N]: whether the target is the drone view

    @classmethod
    def from_poses(
        cls, maps: Tensor, poses: Iterable[Pose | None], to_drone: Iterable[bool]
    ) -> Self:
        """Build a request on the device of `maps`. A pose of None is unknown."""
        poses = list(poses)
        return cls(
            maps,
            maps.new_tensor([pose or PLACEHOLDER_POSE for pose in poses]),
            torch.tensor([pose is not None for pose in poses], device=maps.device),
            torch.tensor(list(to_drone), device=maps.device),
        )


class GeneratorCondition(NamedTuple):
    """The DiT's conditioning inputs."""

    context: Tensor  # [N, T, width]; token 0 is the pose-conditioned hidden representation
    warped: Tensor  # [N, WARPED_CHANNELS + 1, L, L]: source features in the target view


class ViewGenerator(nn.Module):
    """A DiT that predicts the clean latent, which the pose estimator can read at any noise level.

    Args:
        settings: The architecture's settings.
        image_width: The vision tower's hidden size.
        channels: The VAE's latent channels.
        latent_size: The side L of a latent.
    """

    def __init__(
        self, settings: GenerationSettings, image_width: int, channels: int, latent_size: int
    ) -> None:
        super().__init__()
        diffusers, width = import_extra("diffusers", "unigeo"), settings.width
        self.settings, self.latent_shape = settings, (channels, latent_size, latent_size)
        self.scheduler = diffusers.DDIMScheduler(
            TIMESTEPS,
            beta_schedule="squaredcos_cap_v2",
            prediction_type="sample",
            clip_sample=False,
            timestep_spacing="trailing",
        )
        self.dit = diffusers.PixArtTransformer2DModel(
            num_attention_heads=width // 32,
            attention_head_dim=32,
            in_channels=channels + WARPED_CHANNELS + 1,
            out_channels=channels,
            num_layers=settings.blocks,
            cross_attention_dim=width,
            sample_size=latent_size,
            patch_size=settings.patch,
            use_additional_conditions=False,
            interpolation_scale=1,
        )
        self.source = nn.Linear(image_width, WARPED_CHANNELS)
        self.tokens = nn.Linear(WARPED_CHANNELS, width)
        self.position = nn.Parameter(0.1 * torch.randn((TOKEN_GRID_SIZE // 2) ** 2, width))
        self.pose = build_mlp(7 + WARPED_CHANNELS, width, width)
        self.heading = nn.Linear(width, 2)

    def build_condition(self, request: GenerationRequest) -> GeneratorCondition:
        """Embed the poses and the source features of `request`."""
        source = self.source(request.maps).float().mT.unflatten(2, (TOKEN_GRID_SIZE,) * 2)
        heading, pitch, altitude, distance = request.poses.T
        angle, has_pose = heading.deg2rad(), request.has_pose.float()
        distance = geometry.normalize_ranges(distance)
        pose = [
            x * has_pose for x in (angle.cos(), angle.sin(), pitch / 45, altitude - 1.5, distance)
        ]
        pose_features = torch.stack([*pose, has_pose, request.to_drone], 1)
        pose_token = self.pose(torch.cat([pose_features, source.mean((2, 3))], 1))
        tokens = self.tokens(nn.functional.avg_pool2d(source, 2).flatten(2).mT) + self.position

        grid = geometry.compute_sampling_grid(
            request.poses.cpu().numpy(), self.latent_shape[1], request.to_drone.cpu().numpy()
        )
        warped = torch.cat(geometry.warp_feature_maps(source, grid), 1)
        warped = warped * (has_pose * self.settings.warp)[:, None, None, None]
        return GeneratorCondition(torch.cat([pose_token[:, None], tokens], 1), warped)

    def forward(self, noisy: Tensor, timesteps: Tensor, condition: GeneratorCondition) -> Tensor:
        """Predict the clean latents from `noisy` [N, channels, L, L] at `timesteps` [N]."""
        inputs = torch.cat([noisy, condition.warped], 1)
        return self.dit(inputs, condition.context, timesteps).sample.float()

    @torch.no_grad()
    def sample_latents(self, request: GenerationRequest, generator: torch.Generator) -> Tensor:
        """Sample latents [N, channels, L, L] by DDIM, with noise from a CPU `generator`."""
        condition, device = self.build_condition(request), request.maps.device
        latents = torch.randn(len(request.maps), *self.latent_shape, generator=generator).to(device)
        self.scheduler.set_timesteps(SAMPLING_STEPS)
        for timestep in self.scheduler.timesteps:
            clean = self(latents, timestep.to(device).expand(len(latents)), condition)
            latents = self.scheduler.step(clean, timestep, latents).prev_sample
        return latents


class PoseEstimator(nn.Module):
    """The paper's pose teacher: estimates heading and range from latents with `channels`.

    A drone view alone does not determine north, so the estimator correlates it with the satellite
    view under a fixed set of candidate poses.
    """

    grids: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        pitch, ranges = sum(PITCH_LIMITS) / 2, np.linspace(*RANGE_LIMITS, 3)
        headings = np.arange(HEADING_BIN_COUNT) * 360 / HEADING_BIN_COUNT
        poses = np.array([Pose.looking(h, pitch, r) for h, r in product(headings, ranges)])
        grids = geometry.compute_sampling_grid(poses, TOKEN_GRID_SIZE, to_drone=True)
        self.register_buffer("grids", grids, persistent=False)
        self.features = nn.Sequential(nn.Conv2d(channels, 16, 1), nn.GELU(), nn.Conv2d(16, 4, 1))
        self.log_scale = nn.Parameter(torch.tensor(10.0).log())
        self.heads = nn.Linear(len(poses), 3)

    def forward(self, satellites: Tensor, views: Tensor) -> Tensor:
        """Map latents [N, channels, L, L] to [N, 3]: cos and sin of heading, normalized range."""
        satellite_maps, view_maps = (
            nn.functional.adaptive_avg_pool2d(self.features(latents), TOKEN_GRID_SIZE)
            for latents in (satellites, views)
        )
        grids = self.grids.expand(len(views), -1, -1, -1, -1)
        correlation = geometry.compute_correlation(satellite_maps, view_maps, grids)
        return self.heads((self.log_scale.exp() * correlation).softmax(1)).float()

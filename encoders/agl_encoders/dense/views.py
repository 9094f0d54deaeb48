"""Resample images to the network's ground resolution, and describe them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from agl_encoders.dense.alignment import compute_luminance
from agl_encoders.dense.descriptors import (
    CELL_PIXELS,
    CHANNEL_COUNT,
    STRIDE,
    SUMMARY_SIZE,
    DescriptorNetwork,
)
from agl_encoders.dense.voting import TEMPLATE_SIZE, build_grid
from agl_env.data import oblique

CANVAS_PIXELS = TEMPLATE_SIZE * STRIDE  # a cue that is wider than a cell is cropped to this side
# From a drone view to the ground. The search absorbs the difference from the view's true pose.
DRONE_HOMOGRAPHY = oblique.compute_homography(oblique.MEAN_POSE)


class Description(NamedTuple):
    """N images on the ground plane, of H x W pixels."""

    maps: Tensor  # [N, CHANNEL_COUNT, H / STRIDE + 2, W / STRIDE + 2]
    summary: Tensor  # [N, 9, SUMMARY_SIZE]
    luminance: Tensor  # [N, H, W]


def get_description_shapes(kind: str) -> list[tuple[int, ...]]:
    """Return the shapes of one image's `Description`, for "aerial" or "drone"."""
    side = CANVAS_PIXELS if kind == "drone" else CELL_PIXELS
    return [
        (CHANNEL_COUNT, side // STRIDE + 2, side // STRIDE + 2),
        (9, SUMMARY_SIZE),
        (side, side),
    ]


def resize_images(pixels: np.ndarray, size: tuple[int, int], device: torch.device) -> Tensor:
    """Convert uint8 [N, h, w, 3] to RGB [N, 3, *size] in [0, 1] on `device`."""
    images = torch.from_numpy(np.require(pixels, requirements=["C", "W"])).permute(0, 3, 1, 2)
    return interpolate(images, size, mode="bilinear", antialias=True).to(device) / 255


def project_to_ground(
    pixels: np.ndarray, homography: np.ndarray, device: torch.device, side: int = CANVAS_PIXELS
) -> tuple[Tensor, Tensor]:
    """Resample images onto a square canvas around the ground that they point at.

    Args:
        pixels: uint8 [N, h, w, 3].
        homography: [3, 3], from (u, v, 1) within -1..1 in an image to (x, y, 1) in cells.
        device: The device of the result.
        side: The canvas's side in pixels.

    Returns:
        RGB [N, 3, side, side] in [0, 1], and its mask [1, 1, ...].
    """
    width, height = (2 * CELL_PIXELS * homography.diagonal()[:2] / homography[2, 2]).tolist()
    images = resize_images(pixels, (max(round(height), 1), max(round(width), 1)), device)
    points = build_grid(side, device) * (side / CELL_PIXELS)
    inverse = torch.as_tensor(np.linalg.inv(homography), dtype=torch.float32, device=device)
    projected = torch.view_as_real(points) @ inverse[:, :2].T + inverse[:, 2]
    grid = (projected[..., :2] / projected[..., 2:]).expand(len(images), -1, -1, -1)
    mask = (grid[:1, None].abs().amax(-1) < 1).float()
    return grid_sample(images, grid, padding_mode="border", align_corners=False) * mask, mask


def describe_images(
    network: DescriptorNetwork, images: Tensor, mask: Tensor | None = None
) -> Description:
    """Describe RGB [N, 3, H, W] at CELL_PIXELS pixels per cell; `mask` marks the valid pixels."""
    maps, summary = network(images, mask)
    luminance = compute_luminance(images)
    return Description(maps, summary, luminance if mask is None else luminance * mask[0])


def describe_views(network: DescriptorNetwork, pixels: np.ndarray, kind: str) -> Description:
    """Describe uint8 [N, h, w, 3]: drone views, or aerial images that each cover one cell."""
    device = network.projection.device
    if kind == "drone":
        return describe_images(network, *project_to_ground(pixels, DRONE_HOMOGRAPHY, device))
    return describe_images(network, resize_images(pixels, (CELL_PIXELS, CELL_PIXELS), device))

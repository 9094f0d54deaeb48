"""Warp feature maps between the satellite view and a drone view, assuming flat ground."""

import numpy as np
import torch
from torch import Tensor, nn

from agl_env.data.oblique import RANGE_LIMITS, compute_homography


def normalize_ranges(ranges: Tensor) -> Tensor:
    """Map camera ranges linearly, so that those of simulated views span [-1, 1]."""
    return (2 * ranges - sum(RANGE_LIMITS)) / (RANGE_LIMITS[1] - RANGE_LIMITS[0])


def compute_sampling_grid(poses: np.ndarray, size: int, to_drone: np.ndarray | bool) -> Tensor:
    """Compute where each pixel of the target view lies in the source view.

    Args:
        poses: The drone's poses [N, 4].
        size: The side of the target view.
        to_drone: bool [N] or a scalar: whether the target is the drone view.

    Returns:
        Coordinates [N, size, size, 2] for `grid_sample`.
    """
    forward = np.diag([2.0, 2.0, 1.0]) @ compute_homography(poses)
    matrices = np.where(np.reshape(to_drone, (-1, 1, 1)), forward, np.linalg.inv(forward))
    v, u = (2 * np.mgrid[:size, :size] + 1) / size - 1
    points = np.einsum("nij,hwj->nhwi", matrices, np.stack([u, v, np.ones_like(u)], -1))
    # The clamp sends points above the horizon far outside the image.
    return torch.tensor(points[..., :2] / np.maximum(points[..., 2:], 1e-6), dtype=torch.float32)


def warp_feature_maps(maps: Tensor, grid: Tensor) -> tuple[Tensor, Tensor]:
    """Sample `maps` [N, C, h, w] on `grid` [N, H, W, 2].

    Returns:
        The warped maps [N, C, H, W], and the coverage [N, 1, H, W], 0 outside the source.
    """
    with_ones = nn.functional.pad(maps.float(), (0, 0, 0, 0, 0, 1), value=1)
    warped = nn.functional.grid_sample(with_ones, grid.to(maps.device), align_corners=False)
    return warped[:, :-1], warped[:, -1:]


def compute_correlation(satellites: Tensor, views: Tensor, grids: Tensor) -> Tensor:
    """Correlate each drone view with its satellite map under P candidate poses.

    Args:
        satellites: Feature maps [N, C, h, w].
        views: Feature maps [N, C, S, S].
        grids: Sampling grids [N, P, S, S, 2].

    Returns:
        The normalized cross-correlations [N, P] over the covered pixels.
    """
    warped, coverage = (
        values.unflatten(2, (grids.shape[1], -1))
        for values in warp_feature_maps(satellites, grids.flatten(1, 2))
    )

    def standardize(maps: Tensor) -> Tensor:
        mean = (maps * coverage).sum((3, 4), True) / coverage.sum((3, 4), True).clamp(min=1e-6)
        return nn.functional.normalize(((maps - mean) * coverage).transpose(1, 2).flatten(2), dim=2)

    warped = standardize(warped / coverage.clamp(min=1e-3))
    return (warped * standardize(views.float()[:, :, None])).sum(2)

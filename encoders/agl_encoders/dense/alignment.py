"""Verify a pose on the pixels: refine it by Gauss-Newton steps, then measure the correlation.

Descriptors tolerate the search's rounding, so an overlap of a few percent of a cell cannot decide
a match by them. Once aligned to a fraction of a pixel, it can. Lengths here are in pixels.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from agl_encoders.dense.descriptors import CELL_PIXELS
from agl_encoders.dense.voting import build_grid, sample_images

WINDOW_SHAPE = (12, 28)  # pixels across and along the overlap, which is a strip at a patch's side
BLUR_SIGMAS = (2.0, 1.6, 1.2, 0.8, 0.6)  # one for each step
MAX_STEP = 2.0  # pixels of translation
FEATURE_COUNT = 5


class Alignment(NamedTuple):
    """Refined poses [N, K], and how well the pixels agree at them."""

    centres: Tensor
    similarities: Tensor
    # [N, K, FEATURE_COUNT]: Fisher's z of the intensities' and of the gradients' correlation, the
    # square root of the window's valid share, the log contrast, and the distance moved.
    features: Tensor


def compute_luminance(images: Tensor) -> Tensor:
    """Return the log luminance [N, H, W] of RGB [N, 3, H, W]. It is positive: 0 marks no data."""
    return (images.mean(1) + 0.06).log() + 3


def select_windows(cues: Tensor, centres: Tensor, similarities: Tensor) -> Tensor:
    """Return the patch's pixels [N, K, *WINDOW_SHAPE] around the centroid of each overlap."""
    # The outer probes lie on the patch's outline, where the thinnest overlaps are.
    probes = CELL_PIXELS * build_grid(8, centres.device).flatten() * (8 / 7)
    in_cue = (probes - centres[..., None]) / similarities[..., None]
    depth = cues.shape[2] / 2 - torch.view_as_real(in_cue).abs().amax(-1)
    has_data = sample_images(cues[:, None], in_cue)[:, 0] > 0
    weight = (torch.where(has_data, depth.clamp(max=4), depth.clamp(max=0)) / 2).softmax(-1)
    centroid = weight @ torch.view_as_real(probes)
    vertical = centres.real.abs() > centres.imag.abs()
    shape = centroid.new_tensor(WINDOW_SHAPE)
    limit = (CELL_PIXELS - torch.where(vertical[..., None], shape, shape.flip(0))) / 2
    middle = torch.view_as_complex(centroid.round().clamp(-limit, limit))
    y, x = (torch.arange(side, device=centres.device) - (side - 1) / 2 for side in WINDOW_SHAPE)
    window = x + 1j * y[:, None]
    return middle[..., None, None] + torch.where(vertical[..., None, None], 1j * window, window)


def _build_blur_matrix(size: int, sigma: float, device: torch.device) -> Tensor:
    axis = torch.arange(size, device=device)
    return (-0.5 * ((axis[:, None] - axis) / sigma).square()).clamp(min=-20).exp()


def _correlate(first: Tensor, second: Tensor) -> Tensor:
    """Return Fisher's z of the cosine over the last two axes. The floor is about sensor noise."""
    first, second = first.flatten(-2), second.flatten(-2)
    powers = (first.square().sum(-1) + 2e-3) * (second.square().sum(-1) + 2e-3)
    return (0.995 * (first * second).sum(-1) * powers.rsqrt()).atanh()


def align_poses(
    cues: Tensor, images: Tensor, centres: Tensor, similarities: Tensor, windows: Tensor
) -> Alignment:
    """Refine K poses of each of N cues.

    Args:
        cues: Luminance [N, h, w], 0 where there is no data.
        images: Luminance [N, H, W] of the images that are searched.
        centres: The cues' centres [N, K], from the images' centres.
        similarities: The cues' headings and scales [N, K].
        windows: Regular grids [N, K, rows, columns] of the points to compare, inside the images.
    """
    cues = torch.stack([cues, (cues > 0).to(cues)], 1)
    target = sample_images(images[:, None], windows)[:, 0]
    rows, columns = windows.shape[2:]
    # In the window's own frame, a point is middle + axis * (x + iy).
    middle, axis = windows.mean((2, 3)), windows[..., 0, 1] - windows[..., 0, 0]
    y, x = (torch.arange(side, device=cues.device) - (side - 1) / 2 for side in (rows, columns))
    frame, radius = x + 1j * y[:, None], columns / 3
    x, y = (x[1:-1] / radius), (y[1:-1, None] / radius)
    origin, linear = (middle - centres) / similarities, axis / similarities  # the frame in the cue
    first_origin = origin

    def sample_cue() -> tuple[Tensor, Tensor]:
        points = origin[..., None, None] + linear[..., None, None] * frame
        values, coverage = sample_images(cues, points).unbind(1)
        valid = (coverage > 0.5).to(values)
        return values * valid / coverage.clamp(min=0.5), valid

    damping = torch.diag(cues.new_tensor([0, 0, 2e-3, 2e-3, 5e-3, 5e-3]) + 1e-4)
    for sigma in BLUR_SIGMAS:
        source, valid = sample_cue()
        # Both are blurred within the overlap, so that its outline biases neither.
        down, across = (_build_blur_matrix(side, sigma, cues.device) for side in (rows, columns))
        blurred = down @ (torch.stack([source, target * valid, valid]) @ across)
        source, reference = blurred[:2] / (blurred[2] + 1e-4)
        mean = source + reference
        dx = (mean[..., 1:-1, 2:] - mean[..., 1:-1, :-2]) / 4
        dy = (mean[..., 2:, 1:-1] - mean[..., :-2, 1:-1]) / 4
        source, reference, weight = (part[..., 1:-1, 1:-1] for part in (source, reference, valid))
        # Regress the residual on brightness, contrast, translation, scale and rotation.
        terms = [weight, mean[..., 1:-1, 1:-1] - 4, dx, dy, dx * x + dy * y, dy * x - dx * y]
        design = (torch.stack([*terms, reference - source], 2) * weight[:, :, None]).flatten(3)
        gram = design @ design.mT
        solution = torch.linalg.solve_ex(gram[..., :6, :6] + damping, gram[..., :6, 6])[0]
        step = torch.view_as_complex(
            solution[..., 2:].clamp(-MAX_STEP, MAX_STEP).unflatten(-1, (2, 2)).contiguous()
        )
        origin = origin + linear * step[..., 0]
        linear = linear * (1 + step[..., 1] / (radius + MAX_STEP))

    source, valid = sample_cue()
    count = valid.sum((2, 3), keepdim=True)
    both = torch.stack([source, target * valid])
    both = (both - both.sum((3, 4), keepdim=True) / count.clamp(min=1)) * valid
    dx = both.diff(dim=4) * valid[..., 1:] * valid[..., :-1]
    dy = both.diff(dim=3) * valid[..., 1:, :] * valid[..., :-1, :]
    gradients = torch.cat([dx.flatten(3), dy.flatten(3)], 3)[..., None]
    count = count[..., 0, 0]
    features = [
        _correlate(*both),
        _correlate(*gradients),
        (count / (rows * columns)).sqrt(),
        (both[1].square().sum((2, 3)) / count.clamp(min=1) + 1e-4).log() / 2 + 2,
        ((origin - first_origin).abs() + (linear * similarities / axis - 1).abs() * radius) / 4,
    ]
    refined = axis / linear
    return Alignment(middle - refined * origin, refined, torch.stack(features, -1))

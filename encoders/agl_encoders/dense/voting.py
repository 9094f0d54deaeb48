"""Pose voting: the score of a pose is the sum of the descriptor products that it superposes.

A template is a cue's descriptor map at one heading and scale. One FFT correlation scores all its
translations. Points are complex, x + iy with y down, and a similarity is scale * exp(i * heading).
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, pad

from agl_encoders.dense.descriptors import CELL_STEPS, MAP_SIZE, build_steering_matrices

TEMPLATE_SIZE = 28  # descriptors along a template's side: 1.75 cells
PERIOD = 40  # of the circular correlation, in descriptors: translations of 1.25 cells either way
VOLUME_SIZE = 32  # translations along each axis; dropping the highest frequencies halves the cost
TRANSLATION_STEP = PERIOD / VOLUME_SIZE / CELL_STEPS  # in cells
HEADING_COUNT = 20  # for each scale
SCALE_STEP = 1.25  # between the two scales, which lie either side of 1


def build_grid(size: int, device: torch.device) -> Tensor:
    """Return the pixel centres [size, size] of a square of side 1 around the origin."""
    axis = (torch.arange(size, device=device) + 0.5) / size - 0.5
    return torch.complex(*torch.meshgrid(axis, axis, indexing="xy"))


def sample_images(images: Tensor, points: Tensor) -> Tensor:
    """Sample [N, C, ...] of images [N, C, H, W] at `points` [N, ...], in pixels from the centre."""
    height, width = images.shape[2:]
    grid = torch.stack([points.real * (2 / width), points.imag * (2 / height)], -1)
    values = grid_sample(images, grid.view(len(grid), 1, -1, 2), align_corners=False)
    return values.view(*values.shape[:2], *points.shape[1:])


def build_similarities(heading_count: int, device: torch.device) -> Tensor:
    """Return the first `heading_count` headings at both scales, staggered: [2 * heading_count]."""
    index = torch.arange(2 * heading_count, device=device)
    return torch.polar(SCALE_STEP ** (index % 2 - 0.5), index * (math.pi / HEADING_COUNT))


def build_templates(
    maps: Tensor, similarities: Tensor, size: int = TEMPLATE_SIZE, offsets: Tensor | complex = 0
) -> Tensor:
    """Warp and steer maps [N, C, h, w] by `similarities` [N, T] into templates [N, T, C, S, S].

    S is `size`. `offsets`, which broadcasts with [N, T, S, S], moves a template's centre away from
    the cue's, in descriptors on the ground.
    """
    points = (size * build_grid(size, maps.device) + offsets) / similarities[..., None, None]
    warped = sample_images(maps, points).flatten(3).transpose(1, 2)
    steering = build_steering_matrices(similarities.angle())
    # Swapping the first pair makes the product indefinite, so that a mismatch can score below 0.
    pairs = steering.unflatten(-2, (2, -1))
    pairs[..., 0, :] = pairs[..., 0, :].flip(-2)
    return (steering @ warped).unflatten(-1, (size, size))


def transform_maps(maps: Tensor, period: int = PERIOD) -> Tensor:
    """Return the low frequencies [V, V / 2 + 1, N, C] of maps [N, C, h, w] at this `period`."""
    half = period * VOLUME_SIZE // PERIOD // 2
    spectra = torch.fft.rfft2(maps, (period, period))[..., : half + 1].permute(2, 3, 0, 1)
    return torch.cat([spectra[:half], spectra[-half:]])


def transform_templates(templates: Tensor) -> Tensor:
    """Return the conjugate spectra [V, V / 2 + 1, T, C] of templates [T, C, h, w]."""
    return transform_maps(templates).conj_physical().contiguous() * (VOLUME_SIZE / PERIOD) ** 2


def transform_patches(maps: Tensor) -> Tensor:
    """Return the spectra [V, V / 2 + 1, N, C] of patch maps, with translation 0 at index V / 2."""
    before = (TEMPLATE_SIZE - MAP_SIZE) // 2
    after = PERIOD - MAP_SIZE - before
    return transform_maps(
        pad(maps, [before, after] * 2).roll([PERIOD // 2] * 2, (2, 3))
    ).contiguous()


def correlate_spectra(templates: Tensor, patches: Tensor) -> Tensor:
    """Return scores [..., T, N, V, V] from spectra [V, V / 2 + 1, ..., T or N, C]."""
    return torch.fft.irfft2((templates @ patches.mT).movedim((0, 1), (-2, -1)))


def compute_translation_errors(translations: Tensor) -> Tensor:
    """Return the circular offsets [..., V], in steps, of `translations` (cells) from each index."""
    index = torch.arange(VOLUME_SIZE, device=translations.device)
    return (translations[..., None] / TRANSLATION_STEP - index) % VOLUME_SIZE - VOLUME_SIZE / 2

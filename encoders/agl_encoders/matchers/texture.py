"""The `texture` matcher: colour, contrast and the continuity of facing edges, with no weights.

The sides of a patch are numbered as the actions are, and each is read clockwise. If the goal is
one action s away, side s of the observed patch faces side s + 2 of the goal, in reverse order.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import pi, prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate, normalize

from agl_env.interfaces import Items

PATCH_SIZE = 48  # px; everything but the edge spectra is measured at this size
BAND_SIZE = 16  # DCT coefficients in each band: low and high frequencies of luminance, and colour
SIGNATURE_COEFFICIENTS = slice(1, 9)  # those that best separate touching sides from a gap
BATCH_SIZE = 256
# RGB to luminance, red - green and yellow - blue, in units of 64 grey levels.
RGB_TO_OPPONENT = torch.tensor([[1 / 3, 1 / 3, 1 / 3], [1, -1, 0], [0.5, 0.5, -1]]) / 64
SEAM_FEATURE_COUNT, GLOBAL_FEATURE_COUNT, STATISTIC_COUNT = 9, 20, 8


class TextureFeatures(NamedTuple):
    """The features of a batch of patches. Shapes omit the batch dimensions."""

    statistics: Tensor  # [8]: mean colour, log contrast, log gradient magnitude at two scales
    orientation: Tensor  # [4, 2]: phasors of lines and of right angles, at two scales
    edge_bands: Tensor  # [4, 3, BAND_SIZE]: the DCT of each side's outermost pixels; unit bands
    band_norms: Tensor  # [4, 3]: the norm of each band before normalisation
    edge_colours: Tensor  # [4, 3]: the mean colour of those pixels


TEXTURE_SHAPES = [(STATISTIC_COUNT,), (4, 2), (4, 3, BAND_SIZE), (4, 3), (4, 3)]


def compute_dct_basis(index: Tensor, length: Tensor | int) -> Tensor:
    """Evaluate the DCT basis of a side, without the frequencies that `length` cannot represent.

    Args:
        index: Pixel indices along the side, [..., pixels, 1].
        length: The side's pixel count, a number or [..., 1, 1].

    Returns:
        [..., pixels, 1 + 2 * BAND_SIZE]. Coefficient 0 is the mean.
    """
    frequency = torch.arange(1 + 2 * BAND_SIZE, device=index.device)
    angle = pi * (index + 0.5) * frequency / length
    return angle.cos() * (frequency < length) / length


@lru_cache(maxsize=512)
def _get_dct_basis(length: int) -> Tensor:
    return compute_dct_basis(torch.arange(length)[:, None], length)


def preprocess_patches(pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Resize patches, and compute the spectra of their edges at the original resolution.

    Args:
        pixels: uint8 [N, height, width, 3], on the CPU.

    Returns:
        RGB [N, 3, PATCH_SIZE, PATCH_SIZE] and RGB spectra [N, 4, 3, 1 + 2 * BAND_SIZE].
    """
    resized = interpolate(pixels.permute(0, 3, 1, 2), PATCH_SIZE, mode="bilinear", antialias=True)
    sides = pixels[:, 0], pixels[:, :, -1], pixels[:, -1].flip(1), pixels[:, :, 0].flip(1)
    spectra = [side.float().mT @ _get_dct_basis(side.shape[1]) for side in sides]
    return resized, torch.stack(spectra, 1)


def convert_colours(
    resized: Tensor, spectra: Tensor, matrix: Tensor = RGB_TO_OPPONENT
) -> tuple[Tensor, Tensor]:
    """Apply a colour matrix, [3, 3] or [N, 3, 3], to both outputs of `preprocess_patches`."""
    matrix = matrix.to(spectra.device).expand(len(resized), 3, 3)
    planes = matrix @ resized.contiguous().flatten(2).float()
    return planes.view(-1, 3, PATCH_SIZE, PATCH_SIZE), matrix[:, None] @ spectra


def extract_features(planes: Tensor, spectra: Tensor) -> TextureFeatures:
    """Compute the features of N patches from the output of `convert_colours`."""
    mean = planes.mean((2, 3))
    contrast = ((planes - mean[..., None, None]).square().mean((2, 3)) + 4e-4).log() / 2
    log_gradients, phasors = [], []
    for luminance in (planes[:, 0], avg_pool2d(planes[:, 0], 2)):
        falling = luminance[:, 1:, 1:] - luminance[:, :-1, :-1]
        rising = luminance[:, 1:, :-1] - luminance[:, :-1, 1:]
        power = falling**2 + rising**2 + 1e-5
        cos, sin = (falling**2 - rising**2) / power, 2 * falling * rising / power  # of 2 x angle
        magnitude = power.sqrt().flatten(1)
        harmonics = torch.stack([cos, sin, cos**2 - sin**2, 2 * cos * sin], 1).flatten(2)
        phasors.append((harmonics * magnitude[:, None]).sum(2) / magnitude.sum(1, keepdim=True))
        log_gradients.append(magnitude.mean(1, keepdim=True).log())
    colour_band = spectra[:, :, 1:, 1 : 1 + BAND_SIZE // 2].flatten(2)
    bands = torch.cat([spectra[:, :, 0, 1:], colour_band], 2).view(-1, 4, 3, BAND_SIZE)
    norms = (bands.square().sum(-1) + 1e-6).sqrt()
    # The constants scale each statistic to about zero mean and unit variance on aerial imagery.
    colour = (mean[:, :1] - 1.3) * 2, mean[:, 1:] * 6
    statistics = torch.cat([*colour, contrast + 1.7, *(value + 1.5 for value in log_gradients)], 1)
    orientation = 5 * torch.cat(phasors, 1).view(-1, 4, 2)
    return TextureFeatures(
        statistics, orientation, bands / norms[..., None], norms, spectra[..., 0]
    )


def compute_dot_product(a: Tensor, b: Tensor) -> Tensor:
    """Reduce the last dimension, without materialising a broadcast of all cues and patches."""
    return torch.linalg.vecdot(a, b) if a.shape == b.shape else torch.einsum("...k,...k->...", a, b)


def compute_seam_features(cue: TextureFeatures, patch: TextureFeatures) -> Tensor:
    """Return [..., 4, SEAM_FEATURE_COUNT]: for each action, the continuity of the facing sides."""
    # Reversing a side negates its odd frequencies; a band starts at an odd one.
    signs = torch.arange(BAND_SIZE, device=cue.edge_bands.device) % 2 * 2 - 1
    correlation = compute_dot_product(cue.edge_bands.roll(2, -3) * signs, patch.edge_bands)
    patch_norms, cue_norms = patch.band_norms, cue.band_norms.roll(2, -2)
    squared_error = patch_norms**2 + cue_norms**2 - 2 * patch_norms * cue_norms * correlation
    colour_difference = (cue.edge_colours.roll(2, -2) - patch.edge_colours).abs()
    log_errors = (squared_error.clamp(min=0) + 1e-4).log(), (colour_difference + 5e-3).log()
    return torch.cat([correlation, *log_errors], -1)


def compute_global_features(cue: TextureFeatures, patch: TextureFeatures) -> Tensor:
    """Return [..., GLOBAL_FEATURE_COUNT]: differences, their log magnitudes, and orientations."""
    difference = cue.statistics - patch.statistics
    agreement = (cue.orientation * patch.orientation).sum(-1)
    return torch.cat([difference, (difference.abs() + 0.03).log() + 1.5, agreement], -1)


def compute_edge_signature(patch: TextureFeatures) -> Tensor:
    """Return [..., 32], 8 coefficients for each side of the observed patch.

    From two successive signatures an agent can infer whether patches touch, and therefore how
    reliable the seam features are.
    """
    # Low frequencies have larger amplitudes.
    whitening = torch.arange(1, BAND_SIZE + 1, device=patch.edge_bands.device).sqrt()
    coefficients = (patch.edge_bands[..., 0, :] * whitening)[..., SIGNATURE_COEFFICIENTS]
    return normalize(coefficients, dim=-1).flatten(-2)


@torch.no_grad()
def pack_features(
    patches: Items, extract: Callable[[Tensor, Tensor], Sequence[Tensor]]
) -> np.ndarray:
    """Describe patches in batches.

    Args:
        patches: uint8 [N, height, width, 3].
        extract: Maps the output of `preprocess_patches` to tensors [batch, ...].

    Returns:
        float16 [N, D]: those tensors, flattened and concatenated.
    """
    rows = []
    for start in range(0, len(patches), BATCH_SIZE):
        batch = np.require(patches[start : start + BATCH_SIZE], requirements=["C", "W"])
        features = extract(*preprocess_patches(torch.from_numpy(batch)))
        rows.append(torch.cat([feature.flatten(1) for feature in features], 1).half().cpu())
    return torch.cat(rows).numpy()


def unpack_features(rows: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    """Invert `pack_features`: split [..., D] into a float32 tensor [..., *shape] for each shape."""
    parts = rows.split([prod(shape) for shape in shapes], -1)
    return [part.float().unflatten(-1, shape) for part, shape in zip(parts, shapes, strict=True)]


class TextureMatcher:
    """Compares an aerial cue with a patch, without training."""

    takes = ("aerial",)
    fingerprint = "texture-matcher-1"

    def describe(self, items: Items, kind: str) -> np.ndarray:
        """Return the packed `TextureFeatures`, float16 [N, D]."""
        return pack_features(items, lambda *patches: extract_features(*convert_colours(*patches)))

    def compare(self, cue: Tensor, patch: Tensor, kind: str) -> Tensor:
        """Return [N, 72]: 5 seam features an action, the global features and the edge signature."""
        goal = TextureFeatures(*unpack_features(cue, TEXTURE_SHAPES))
        observed = TextureFeatures(*unpack_features(patch, TEXTURE_SHAPES))
        seams = compute_seam_features(goal, observed)[..., [0, 1, 2, 3, 6]].flatten(1)
        return torch.cat(
            [seams, compute_global_features(goal, observed), compute_edge_signature(observed)], 1
        )

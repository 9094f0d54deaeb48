"""Dense steerable descriptors: rotating the image multiplies each channel pair by a phasor.

The network is exactly equivariant to quarter turns by weight sharing, and learns the angles in
between. One descriptor map therefore serves every heading. Angles are in radians, clockwise.
"""

import math
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.functional import (
    adaptive_avg_pool2d,
    avg_pool2d,
    conv2d,
    interpolate,
    max_pool2d,
    pad,
)

CELL_PIXELS = 64  # side of a cell at the network's input
STRIDE = 4
CELL_STEPS = CELL_PIXELS // STRIDE  # descriptors along a cell's side
FREQUENCIES = (0, 0, 0, 1, 1, 2, 2, 3)  # angular frequency of each channel pair
CHANNEL_COUNT = 2 * len(FREQUENCIES)
MAP_SIZE = CELL_STEPS + 2  # one descriptor is extrapolated beyond each side of a patch
STEM_FIELDS, FIELDS, BLOCK_COUNT = 6, 16, 2  # a field is one filter at 4 orientations
CONTEXT_CHANNELS = 5
SUMMARY_SIZE = 2 * FIELDS + CONTEXT_CHANNELS - 1


@cache
def _get_frequencies(device: torch.device) -> Tensor:
    return torch.tensor(FREQUENCIES, device=device)


def build_steering_matrices(angles: Tensor) -> Tensor:
    """Return the matrices [..., C, C] that rotate descriptors by `angles` [...]."""
    phase = angles[..., None] * _get_frequencies(angles.device)
    cos, sin = torch.diag_embed(phase.cos()), torch.diag_embed(phase.sin())
    return torch.cat([torch.cat([cos, -sin], -1), torch.cat([sin, cos], -1)], -2)


class GroupConvolution(nn.Module):
    """A convolution whose output channels are `field_count` filters at 4 orientations each."""

    def __init__(
        self, input_shape: tuple[int, int], field_count: int, kernel: int, stride: int = 1
    ) -> None:
        """`input_shape` is (orientations, fields); an image has one orientation."""
        super().__init__()
        weight = torch.randn(field_count, *input_shape, kernel, kernel)
        self.weight = nn.Parameter(weight / weight[0].numel() ** 0.5)
        self.bias = nn.Parameter(torch.zeros(field_count))
        self.stride, self.padding = stride, (kernel - 1) // 2

    def forward(self, inputs: Tensor) -> Tensor:
        filters = [self.weight.roll(turn, 1).rot90(-turn, (3, 4)) for turn in range(4)]
        weight = torch.cat(filters).flatten(1, 2).contiguous(memory_format=torch.channels_last)
        return conv2d(inputs, weight, self.bias.repeat(4), self.stride, self.padding)


def _normalize_locally(images: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Split images into contrast-normalized detail, and context at 1 / STRIDE of the resolution.

    Gain and white balance are additive in log space and gamma is a factor, so the detail is
    nearly invariant to them. All statistics are local: the image's extent does not change them.
    """
    red, green, blue = (images + 0.06).log().unbind(1)
    colours = torch.stack([(red + green + blue) / 3 + 1, red - green, (red + green) / 2 - blue], 1)
    coverage = avg_pool2d(mask, STRIDE)
    weight = avg_pool2d(coverage, 3, 1, 1) + 1e-4

    def compute_local_mean(values: Tensor) -> Tensor:
        return avg_pool2d(avg_pool2d(values, STRIDE), 3, 1, 1) / weight

    def upsample(values: Tensor) -> Tensor:
        return interpolate(values, scale_factor=STRIDE, mode="bilinear")

    mean = compute_local_mean(colours * mask)
    detail = (colours - upsample(mean)) * mask
    contrast = (compute_local_mean(detail[:, :1].square()) + 4e-4).sqrt()
    detail = detail * upsample(1 / (contrast + 0.03))
    context = torch.cat([2 * mean, contrast.log() + 2, 2 - 2 * coverage.expand_as(contrast)], 1)
    luminance, chroma = detail.split([1, 2], 1)
    return torch.cat([luminance, 3 * chroma, 1 - mask.expand_as(luminance)], 1), context


class DescriptorNetwork(nn.Module):
    """Maps an image to descriptors whose summed products are a log likelihood ratio."""

    quarter_turns: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.stem = GroupConvolution((1, 4), STEM_FIELDS, 4, 2)
        self.reduction = GroupConvolution((4, STEM_FIELDS), FIELDS, 4, 2)
        self.context = GroupConvolution((1, CONTEXT_CHANNELS), FIELDS, 3)
        self.blocks = nn.ModuleList(
            GroupConvolution((4, FIELDS), FIELDS, 3) for _ in range(BLOCK_COUNT)
        )
        self.projection = nn.Parameter(torch.randn(CHANNEL_COUNT, 2 * FIELDS) / FIELDS**0.5)
        self.log_gain = nn.Parameter(torch.tensor([0.2]))
        turns = build_steering_matrices(torch.arange(4) * math.pi / 2).round()
        self.register_buffer("quarter_turns", turns, persistent=False)

    def forward(self, images: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Describe images at CELL_PIXELS pixels per cell.

        Args:
            images: RGB in [0, 1], [N, 3, H, W], with H and W multiples of STRIDE.
            mask: 1 at valid pixels and 0 elsewhere, [1, 1, H, W]. By default all are valid.

        Returns:
            Descriptors [N, CHANNEL_COUNT, H / STRIDE + 2, W / STRIDE + 2], and a
            rotation-invariant summary [N, 9, SUMMARY_SIZE] of each of an image's 3 x 3 zones.
        """
        mask = pad(torch.ones_like(images[:1, :1]) if mask is None else mask, [STRIDE] * 4)
        detail, context = _normalize_locally(pad(images, [STRIDE] * 4), mask)
        hidden = self.stem(detail.contiguous(memory_format=torch.channels_last)).relu_()
        first = hidden = self.reduction(hidden) + 0.3 * self.context(context)
        for block in self.blocks:
            hidden = hidden + block(hidden.relu())
        hidden = torch.cat([first, hidden.relu()], 1)
        # [turn, C, layer, field] -> [C, layer, turn, field], the order of the hidden channels.
        weight = (self.quarter_turns @ self.projection).unflatten(2, (2, FIELDS))
        weight = weight.permute(1, 2, 0, 3)
        descriptors = conv2d(hidden, 0.05 * weight.flatten(1)[..., None, None]).float()
        # A bounded length keeps one salient object from outvoting the rest of an overlap.
        length = (descriptors.square().sum(1, keepdim=True) + 0.5).sqrt()
        descriptors = descriptors * (self.log_gain.exp() / length)

        coverage = avg_pool2d(mask, STRIDE)
        activity = hidden.detach().abs().unflatten(1, (2, 4, FIELDS)).mean(2).flatten(1, 2)
        zones = adaptive_avg_pool2d(torch.cat([activity, context[:, :-1]], 1) * coverage, 3)
        zones = (zones / (adaptive_avg_pool2d(coverage, 3) + 1e-4)).flatten(2).mT
        activity, context = zones.split(2 * FIELDS, 2)
        summary = torch.cat([(activity + 0.02).log(), context], 2).float()
        return descriptors * max_pool2d(coverage, 3, 1, 1), summary

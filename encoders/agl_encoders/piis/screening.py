"""The PIIS screening module: split a map into frequency bands and reweight each per position."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

import torch
from torch import Tensor, nn


@lru_cache(maxsize=32)
def build_low_pass_masks(
    height: int, width: int, edges: tuple[float, ...], device: torch.device
) -> tuple[list[tuple[Tensor, int]], list[int]]:
    """Build the square low-pass masks of eq. 8 for the half spectrum of a `height` x `width` map.

    Returns:
        The masks, each as a row mask [height, 1] and a count of leading columns; and the indices
        of the bands that contain a frequency of this map. The last such band includes Nyquist and
        needs no mask.
    """
    with torch.inference_mode(False):  # the cached tensors may later be used in training
        # One division of integers is exact at the band edges; fftfreq's products are not.
        rows, columns = torch.arange(height).double(), torch.arange(width // 2 + 1).double()
        inner_edges = torch.tensor(edges[1:-1], dtype=rows.dtype)
        row_frequencies = torch.minimum(rows, height - rows) / height
        row_bands = torch.bucketize(row_frequencies, inner_edges, right=True)
        column_bands = torch.bucketize(columns / width, inner_edges, right=True)
        band_indices = torch.cat([row_bands, column_bands]).unique().tolist()
        masks = [
            ((row_bands <= band)[:, None].to(device), int((column_bands <= band).sum()))
            for band in band_indices[:-1]
        ]
        return masks, band_indices


def split_bands(maps: Tensor, edges: Sequence[float]) -> tuple[list[Tensor], list[int]]:
    """Split `maps` [N, C, H, W] into frequency bands (eq. 5 and 7).

    Returns:
        The non-empty bands, float32 [N, C, H, W], which sum to `maps`; and their indices.
    """
    height, width = maps.shape[-2:]
    masks, band_indices = build_low_pass_masks(height, width, tuple(edges), maps.device)
    maps = maps.float()  # torch has no bf16 FFT
    if not masks:
        return [maps], band_indices
    if max(height, width) <= 2:  # there are two frequencies, and the lower one is the mean
        low_passes = [maps.mean((2, 3), keepdim=True).expand_as(maps)]
    else:  # transform one axis at a time, to skip the columns that a mask drops
        maps = maps.contiguous()
        spectrum = torch.fft.fft(torch.fft.rfft(maps)[..., : masks[-1][1]], dim=-2)
        low_passes = [
            torch.fft.irfft(torch.fft.ifft(spectrum[..., :column_count] * row_mask, dim=-2), width)
            for row_mask, column_count in masks
        ]
    differences = (outer - inner for inner, outer in pairwise([*low_passes, maps]))
    return [low_passes[0], *differences], band_indices


@torch.no_grad()
def compute_entropy(band: Tensor) -> Tensor:
    """Return the spatial entropy [N] of the energy of `band` [N, C, H, W], scaled to [0, 1]."""
    energy = band.square().sum(1).flatten(1).add_(1e-12)
    probabilities = energy.div_(energy.sum(1, keepdim=True))
    return -probabilities.log().mul_(probabilities).sum(1) / math.log(max(2, energy.shape[1]))


class ScreeningModule(nn.Module):
    """Reweights frequency bands. It starts as the identity, which preserves a pretrained backbone.

    Args:
        channels: The channel count C of the input maps.
        edges: The band edges in cycles per pixel, from 0 to 0.5.
    """

    def __init__(self, channels: int, edges: Sequence[float]) -> None:
        super().__init__()
        self.edges = edges
        # `look` (the attention convolution) and `guidance` are stored state_dict keys.
        self.look = nn.Conv2d(channels, len(edges) - 1, 3, padding=1)
        self.guidance = nn.Parameter(torch.zeros(len(edges) - 1))
        # Makes an optimizer step change the attention equally for any channel count.
        self.gain = channels**-0.5
        for parameter in self.look.parameters():
            nn.init.zeros_(parameter)

    def compute_attention(self, maps: Tensor) -> tuple[list[Tensor], Tensor, list[int]]:
        """Return the B bands of `maps`, half their attention A [N, B, H, W], and their indices."""
        bands, band_indices = split_bands(maps, self.edges)
        entropies = torch.stack([compute_entropy(band) for band in bands], 1)
        # Indexing with a list would copy it to the device and wait, so avoid that where possible.
        selection = slice(None) if len(bands) == len(self.guidance) else band_indices
        bias = self.guidance[selection] * entropies
        # In place: on a CPU, allocating maps of this size takes longer than filling them.
        logits = self.look(maps).contiguous()[:, selection].float().mul_(self.gain)
        return bands, logits.add_(bias[..., None, None]).sigmoid_(), band_indices

    def forward(self, maps: Tensor) -> Tensor:
        """Return the mean of `maps` [N, C, H, W] and the sum of their reweighted bands (eq. 9)."""
        bands, attention, _ = self.compute_attention(maps)
        fused = torch.empty_like(bands[-1]).copy_(maps).div_(2)  # in the bands' memory layout
        for band, weight in zip(bands, attention.split(1, 1), strict=True):
            fused.addcmul_(band, weight)
        return fused.to(maps.dtype)

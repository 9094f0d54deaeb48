"""Self-supervised examples: a lattice of patches and a misaligned cue for each, with its pose.

Poses are drawn on the host, and all pixels are rendered on the device in one batch of fixed shape.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import grid_sample

from agl_encoders.dense.descriptors import CELL_PIXELS
from agl_encoders.dense.voting import build_grid
from agl_env.data.scene import Scene

LATTICE_SIZE = 4  # cells along a side of an example
CELL_COUNT = LATTICE_SIZE**2
WINDOW_CELLS, WINDOW_PIXELS = 5, 400  # side of the part of a scene that is held in memory
MAX_WINDOW_COUNT = 800  # 384 MB for each date
CELL_SHARES = (0.12, 0.2)  # side of an example's cell, as a share of the window
MAX_SHIFT, MAX_JITTER, MAX_SCALE, MAX_STRETCH, MAX_PHOTOMETRIC = 0.3, 0.05, 1.27, 0.04, 0.22
TWO_DATE_SHARE = 0.5  # of the examples from a scene with a `before` layer


class Batch(NamedTuple):
    """B lattices of CELL_COUNT cells. Positions are complex, in cells from the lattice's centre."""

    images: Tensor  # [B, 2, CELL_COUNT, 3, CELL_PIXELS, CELL_PIXELS]: cues, then patches
    centres: Tensor  # [B, 2, CELL_COUNT]
    similarities: Tensor  # [B, CELL_COUNT]: of the cues


def _read_window(scene: Scene, rng: np.random.Generator) -> list[np.ndarray]:
    """Return a random window of each date, the cue's date first."""
    extent = np.minimum(WINDOW_CELLS / np.array(scene.shape[::-1]), 1)
    corner = rng.uniform(0, 1 - extent)
    windows = []
    for source in filter(None, (scene.before, scene.search)):
        image = Image.fromarray(source.read())
        box = np.clip([corner, corner + extent], 0, 1) * image.size
        size = (WINDOW_PIXELS, WINDOW_PIXELS)
        windows.append(np.asarray(image.resize(size, Image.Resampling.HAMMING, tuple(box.flat))))
    return windows


class LatticeSampler:
    """Holds a window of up to MAX_WINDOW_COUNT scenes on `device`, and renders batches."""

    def __init__(
        self, scenes: Sequence[Scene], rng: np.random.Generator, device: torch.device
    ) -> None:
        indices = rng.permutation(len(scenes))[:MAX_WINDOW_COUNT]
        windows = [_read_window(scenes[index], rng) for index in indices]
        date_counts = np.array([len(dates) for dates in windows])
        self.layer_indices = date_counts.cumsum()[:, None] - np.c_[date_counts, date_counts > 0]
        self.layers = torch.from_numpy(np.stack([w for dates in windows for w in dates])).to(device)
        self.grid = build_grid(CELL_PIXELS, device)

    def _draw_layers(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Return the layer indices [count, 2] of the cues and of the patches."""
        pairs = rng.choice(self.layer_indices, count)
        one_date = pairs[np.arange(count), rng.integers(2, size=count), None]
        return np.where(rng.random((count, 1)) < TWO_DATE_SHARE, pairs, one_date)

    def sample_batch(self, rng: np.random.Generator, count: int) -> Batch:
        """Render `count` lattices, each at a random position, heading and scale in its scene."""
        shape = (count, 2, CELL_COUNT)

        def draw_points(*size: int) -> np.ndarray:
            return rng.uniform(-1, 1, (*size, 2)) @ [1, 1j]

        def draw_headings(*size: int) -> np.ndarray:
            return np.exp(2j * math.pi * rng.random(size))

        def upload(array: np.ndarray) -> Tensor:
            dtype = torch.complex64 if np.iscomplexobj(array) else torch.float32
            return torch.as_tensor(array, dtype=dtype, device=self.layers.device)

        cells = LATTICE_SIZE * build_grid(LATTICE_SIZE, torch.device("cpu")).flatten().numpy()
        centres = cells + draw_points(*shape) * [[MAX_SHIFT], [MAX_JITTER]]
        similarities = draw_headings(*shape) * MAX_SCALE ** rng.uniform(-1, 1, shape)
        stretches = MAX_STRETCH * draw_points(*shape)  # as rectification leaves in a drone view
        similarities[:, 1], stretches[:, 1] = 1, 0
        cell_share = rng.uniform(*CELL_SHARES, (count, 1, 1))
        frame = 2 * cell_share * draw_headings(count, 1, 1)
        origin = (1 - LATTICE_SIZE * cell_share) * draw_points(count, 1, 1)
        terms = np.stack([origin + frame * centres, frame * similarities, frame * stretches])
        offset, linear, stretch = upload(terms)[..., None, None]
        points = torch.view_as_real(offset + linear * self.grid + stretch * self.grid.conj())
        mirror = upload(rng.choice([-1, 1], (count, 1, 1, 1, 1, 2)))

        layers = self.layers[upload(self._draw_layers(rng, count).ravel()).long()]
        grid = (points * mirror).view(2 * count, -1, CELL_PIXELS, 2)
        images = grid_sample(
            layers.permute(0, 3, 1, 2).float(), grid, padding_mode="reflection", align_corners=False
        )
        images = images.unflatten(2, (CELL_COUNT, -1)).transpose(1, 2).flatten(0, 1) / 255

        strength = np.minimum(rng.uniform(0, 2, (count, 1, 1, 1)), 1) * MAX_PHOTOMETRIC
        factors = 1 + strength * rng.uniform(-1, 1, (*shape, 4))
        gain, gamma, red, blue = upload(factors).view(-1, 4, 1, 1, 1).unbind(1)
        balance = torch.cat([red, torch.ones_like(red), blue], 1)
        images = (gain * balance * (gamma * (images + 1e-4).log()).exp()).clamp(max=1)
        return Batch(images.unflatten(0, shape), upload(centres), upload(similarities[:, 0]))

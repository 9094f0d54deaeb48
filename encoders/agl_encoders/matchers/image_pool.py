"""Decoded training imagery, and the extraction of lattices of patches from it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from agl_encoders.matchers.texture import PATCH_SIZE, compute_dct_basis, preprocess_patches
from agl_env.data.scene import ImageSource, Scene, view_as_patches

MAX_CELL_SIZE = 160  # px; scenes with larger cells are downsampled when they are read


class DecodedScene(NamedTuple):
    """A scene's images, uint8 [height, width, 3] of one size, and its lattice shape."""

    layers: list[np.ndarray]  # the before image if there is one, then the search image
    shape: tuple[int, int]


class LatticeCrops(NamedTuple):
    """The geometry of B square lattices, in pixels. Pairs are (vertical, horizontal)."""

    layer: Tensor  # [B]: an index into the pool's layers
    corner: Tensor  # [B, 2]: top left
    cell_size: Tensor  # [B, 2]
    margin: Tensor  # [B, 2]: what a patch omits at each edge of its cell
    is_flipped: Tensor  # [B]: vertically


def _read_image(source: ImageSource, scene: Scene, size: tuple[int, ...] = ()) -> np.ndarray:
    image = source.read()
    if not size:
        factor = math.ceil(min(view_as_patches(image, scene.shape).shape[2:4]) / MAX_CELL_SIZE)
        size = image.shape[0] // factor, image.shape[1] // factor
    if size == image.shape[:2]:
        return image
    return np.asarray(Image.fromarray(image).resize((size[1], size[0]), Image.Resampling.BOX))


def decode_scene(scene: Scene) -> DecodedScene:
    """Read a scene's images at the size of its search image, with cells up to `MAX_CELL_SIZE`."""
    search = _read_image(scene.search, scene)
    before = [_read_image(scene.before, scene, search.shape[:2])] if scene.before else []
    return DecodedScene([*before, search], scene.shape)


class ImagePool:
    """The layers of several scenes, with lookup tables on `device`.

    `slice_patches` and `gather_patches` compute the same result. The first is faster on a CPU; the
    second has static shapes and never reads a tensor on the host.

    Attributes:
        first_layer: [scenes], the index of each scene's first layer.
        layer_count: [scenes], 1 or 2.
        image_size: [scenes, 2].
        cell_size: [scenes, 2], of the scene's own lattice.
    """

    def __init__(self, scenes: Sequence[DecodedScene], device: torch.device) -> None:
        self.device = device
        self.layers = [layer for scene in scenes for layer in scene.layers]
        layer_count = np.array([len(scene.layers) for scene in scenes])
        image_size = np.array([scene.layers[0].shape[:2] for scene in scenes])
        cell_size = image_size // [scene.shape for scene in scenes]
        self.max_cell_size: list[int] = cell_size.max(0).tolist()
        self.first_layer, self.layer_count, self.image_size, self.cell_size = (
            torch.as_tensor(table, device=device)
            for table in (layer_count.cumsum() - layer_count, layer_count, image_size, cell_size)
        )

    def copy_pixels_to_device(self) -> None:
        """Upload all layers as one tensor [pixels, 3], which `gather_patches` requires."""
        heights, widths = np.array([layer.shape[:2] for layer in self.layers]).T
        starts = (heights * widths).cumsum() - heights * widths
        pixels = np.concatenate([layer.reshape(-1, 3) for layer in self.layers])
        self.pixels, self.layer_start, self.layer_width = (
            torch.as_tensor(array, device=self.device) for array in (pixels, starts, widths)
        )

    def slice_patches(self, crops: LatticeCrops, size: int) -> tuple[Tensor, Tensor]:
        """Return `preprocess_patches` of the B * size * size patches, one lattice at a time."""
        results = []
        for layer, (top, left), (height, width), (top_margin, left_margin), is_flipped in zip(
            *(field.tolist() for field in crops), strict=True
        ):
            image = self.layers[layer][top : top + size * height, left : left + size * width]
            cells = view_as_patches(image[::-1] if is_flipped else image, (size, size))
            cells = cells[:, :, top_margin : height - top_margin, left_margin : width - left_margin]
            results.append(preprocess_patches(torch.from_numpy(cells.copy()).flatten(0, 1)))
        resized, spectra = (torch.cat(part).to(self.device) for part in zip(*results, strict=True))
        return resized, spectra

    def gather_patches(self, crops: LatticeCrops, size: int) -> tuple[Tensor, Tensor]:
        """Return `preprocess_patches` of the B * size * size patches, in one batch.

        Every patch is padded to `max_cell_size` by repeating its last row and column. The resize
        and the DCT are matrix products that give the padding a weight of 0.
        """
        rows, row_resize, row_basis = self._sample_axis(crops, size, 0)
        columns, column_resize, column_basis = self._sample_axis(crops, size, 1)
        layer = crops.layer[:, None, None]
        row_starts = self.layer_start[layer] + rows * self.layer_width[layer]
        indices = row_starts[:, :, None, :, None] + columns[:, None, :, None, :]
        patches = self.pixels[indices].flatten(1, 2).float()  # [B, cells, height, width, 3]
        resized = torch.einsum("bnhwc,bxw->bnhxc", patches, column_resize)
        resized = torch.einsum("bnhxc,byh->bncyx", resized, row_resize).round()
        # Sides are read clockwise, and reversing one negates its odd frequencies.
        signs = 1 - 2 * (torch.arange(row_basis.shape[-1], device=self.device) % 2)
        sides = (
            (patches[:, :, 0], column_basis),
            (patches[:, :, :, -1], row_basis),
            (patches[:, :, -1], column_basis * signs),
            (patches[:, :, :, 0], row_basis * signs),
        )
        spectra = torch.stack([side.mT @ basis[:, None] for side, basis in sides], 2)
        return resized.flatten(0, 1), spectra.flatten(0, 1)

    def _sample_axis(
        self, crops: LatticeCrops, size: int, axis: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return indices [B, size, L], resize weights [B, PATCH_SIZE, L] and a DCT [B, L, F]."""
        corner, cell_size, margin = (
            field[:, axis, None, None] for field in (crops.corner, crops.cell_size, crops.margin)
        )
        length = cell_size - 2 * margin
        index = torch.arange(self.max_cell_size[axis], device=self.device)
        cell = torch.arange(size, device=self.device)[:, None]
        offsets = cell * cell_size + margin + torch.minimum(index, length - 1)
        if axis == 0:
            is_flipped = crops.is_flipped[:, None, None]
            offsets = torch.where(is_flipped, size * cell_size - 1 - offsets, offsets)
        is_valid, scale = index < length, length / PATCH_SIZE
        # The triangle filter of antialiased bilinear interpolation.
        centres = (torch.arange(PATCH_SIZE, device=self.device)[:, None] + 0.5) * scale
        weights = (1 - (index + 0.5 - centres).abs() / scale.clamp(min=1)).relu() * is_valid
        basis = compute_dct_basis(index[:, None], length) * is_valid.mT
        return corner + offsets, weights / weights.sum(-1, keepdim=True), basis

"""Resize and normalise images on the model's device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from agl_env.interfaces import Items


@dataclass(frozen=True)
class PhotoFraming:
    """How a model's library fits a photo to the input size: a resize, then a centre crop.

    Attributes:
        mode: Fit the "shortest" side, fit the "longest" side and pad, or "squash" both.
        crop_fraction: The input size divided by the size that the photo is resized to.
        fill: The RGB colour of the padding.
    """

    mode: Literal["shortest", "longest", "squash"]
    crop_fraction: float = 1.0
    fill: Sequence[int] = (0, 0, 0)

    def compute_resized_size(self, photo_size: Sequence[int], size: Sequence[int]) -> list[int]:
        """Return the height and width before the crop, rounded as timm and open_clip round them."""
        target = [math.floor(side / self.crop_fraction) for side in size]
        if self.mode == "squash":
            return target
        if self.mode == "shortest" and target[0] == target[1]:
            return [target[0] * side // min(photo_size) for side in photo_size]
        ratios = [side / target_side for side, target_side in zip(photo_size, target, strict=True)]
        ratio = max(ratios) if self.mode == "longest" else min(ratios)
        return [max(1, round(side / ratio)) for side in photo_size]


@dataclass(frozen=True, repr=False)
class Preprocessing:
    """A model's input format. The field names are stored in PIIS checkpoints.

    Attributes:
        size: Height and width in pixels.
        mean: The mean of each channel, for pixel values in [0, 1].
        std: The standard deviation of each channel, on the same scale.
        interpolation: A value of torchvision's `InterpolationMode`.
    """

    size: Sequence[int]
    mean: Sequence[float]
    std: Sequence[float]
    interpolation: str = "bicubic"

    def __repr__(self) -> str:
        # Digested into Sat2Cap's fingerprint: any change invalidates its cached features.
        return (
            f"Preprocessing(size={self.size!r}, mean={self.mean!r}, std={self.std!r}, "
            f"interpolation={self.interpolation!r})"
        )

    def __call__(
        self, images: Items, device: torch.device, framing: PhotoFraming | None = None
    ) -> Tensor:
        """Resize and normalise images.

        Args:
            images: N uint8 images [height, width, 3].
            device: Where to do the work.
            framing: For photos. Without it the whole image is stretched to `size`, since a crop
                would lose the edges that adjacent patches share.

        Returns:
            float32 [N, 3, *size].
        """
        batches = [images] if isinstance(images, np.ndarray) else [image[None] for image in images]
        framing = framing or PhotoFraming("squash")
        pixels = torch.cat([self._resize(batch, device, framing) for batch in batches]).float()
        statistics = 255 * torch.tensor([self.mean, self.std])[..., None, None]
        mean, std = statistics.to(device, non_blocking=True)
        return pixels.sub_(mean).div_(std)

    def _resize(self, images: np.ndarray, device: torch.device, framing: PhotoFraming) -> Tensor:
        from torchvision.transforms.v2 import InterpolationMode, functional

        # The copy does not wait for the device, so the host prepares the next batch meanwhile.
        pixels = torch.from_numpy(np.array(images, order="C")).to(device, non_blocking=True)
        resized_size = framing.compute_resized_size(images.shape[1:3], self.size)
        pixels = functional.resize(
            pixels.permute(0, 3, 1, 2), resized_size, InterpolationMode(self.interpolation)
        )
        height, width = (max(0, a - b) for a, b in zip(self.size, resized_size, strict=True))
        if height or width:
            padding = [width // 2, height // 2, (width + 1) // 2, (height + 1) // 2]
            pixels = functional.pad(pixels, padding, list(framing.fill))
        return functional.center_crop(pixels, list(self.size))

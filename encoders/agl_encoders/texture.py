"""The default encoder: 64 statistics of colour, texture and layout, with no weights."""

import re
import zlib
from itertools import pairwise

import numpy as np
from PIL import Image

from agl_env.data.scene import CUE_KINDS
from agl_env.errors import build_name_error
from agl_env.interfaces import Items

FEATURE_SIZE = 64
IMAGE_SIZE = 32  # px; resizing every image to this also removes JPEG block artifacts
BATCH_SIZE = 64  # small enough for the arrays to stay in the CPU cache
NOISE_FLOOR = 0.25  # grey levels; weaker variation is quantisation noise


class Texture:
    """Encodes an image as statistics, and a text as a hashed bag of words."""

    takes = CUE_KINDS
    fingerprint = "texture-1"

    def space(self, kind: str) -> str:
        """Return the name of the embedding space: text does not share that of images."""
        return "texture-words" if kind == "text" else "texture"

    def encode(self, items: Items, kind: str) -> np.ndarray:
        """Encode each item independently of the rest of the batch.

        Args:
            items: N uint8 images [height, width, 3] of at least 4 px a side, or N strings.
            kind: "aerial", "ground", "drone" or "text".

        Returns:
            float32 [N, 64].

        Raises:
            AGLError: If `kind` is unknown.
        """
        if kind not in self.takes:
            raise build_name_error("kind of cue", kind, self.takes)
        vectors = np.empty((len(items), FEATURE_SIZE), np.float32)
        for start in range(0, len(items), BATCH_SIZE):
            batch = items[start : start + BATCH_SIZE]
            vectors[start : start + BATCH_SIZE] = (
                [_hash_words(text) for text in batch]
                if kind == "text"
                else _compute_statistics(batch)
            )
        return vectors


def _hash_words(text: str) -> np.ndarray:
    """Signed feature hashing of unigrams and bigrams; bigrams relate "road" to "north"."""
    words = re.findall(r"\w+", text.casefold())
    vector = np.zeros(FEATURE_SIZE)
    for term in [*words, *map(" ".join, pairwise(words))]:
        checksum = zlib.crc32(term.encode())
        vector[checksum % FEATURE_SIZE] += 1 if checksum >> 31 else -1
    return vector / (np.sqrt(np.mean(vector**2)) or 1)


def _compute_statistics(images: Items) -> np.ndarray:
    """Return [N, 64]. The constants scale each feature to about unit variance on aerial imagery."""
    planes = _convert_to_opponent_colours(images)
    mean = planes.mean((2, 3))
    planes -= mean[..., None, None]
    std = _compute_rms(planes)
    luminance = planes[:, 0] / std[:, 0, None, None]
    sorted_luminance = np.sort(luminance.reshape(len(luminance), -1))
    quantiles = sorted_luminance[:, [IMAGE_SIZE**2 * percent // 100 for percent in (5, 50, 95)]]
    features = [
        (mean - (88, -2, 14)) / (30, 6, 8),  # 3: colour
        np.log(std / (22, 6, 6)) * 2,  # 3: contrast
        quantiles * 4 - (-6, -0.3, 7),  # 3
        (luminance[:, None] * planes[:, 1:]).mean((2, 3)) / std[:, 1:] * 2.5,  # 2: correlations
    ]
    for scale in range(3):  # 3 x 7: gradient energy by channel and by direction
        gradients = _compute_gradients(planes)
        power = gradients[0] ** 2 + gradients[1] ** 2
        energy = np.sqrt(power.mean((2, 3)) + NOISE_FLOOR**2)
        directional = np.stack([_compute_rms(gradient[:, 0]) for gradient in gradients], 1)
        features += [np.log(energy / (20, 4.5, 5)) * 2, _subtract_mean(np.log(directional)) * 10]
        if scale < 2:  # 2 x 4: gradient energy by quadrant
            half = power.shape[-1] // 2
            halves = (slice(half), slice(-half, None))
            quadrants = [
                power[:, 0, rows, columns].mean((1, 2)) for rows in halves for columns in halves
            ]
            features.append(_subtract_mean(np.log(np.stack(quadrants, 1) + NOISE_FLOOR**2)) * 1.5)
        planes = _downsample(planes)
    features += [
        _average_blocks(planes[:, 0], 4) / 15,  # 16: layout of luminance
        _average_blocks(planes[:, 1], 2) / 3,  # 4: layout of red - green
        _average_blocks(planes[:, 2], 2) / 3,  # 4: layout of yellow - blue
    ]
    # Soft clipping, so that a blank or saturated patch is not an outlier of 30 deviations.
    return 2 * np.arcsinh(np.concatenate(features, 1) / 2)


def _convert_to_opponent_colours(images: Items) -> np.ndarray:
    """Return [N, 3, IMAGE_SIZE, IMAGE_SIZE]: luminance, red - green and yellow - blue."""
    batches = [images] if isinstance(images, np.ndarray) else [image[None] for image in images]
    resized = np.concatenate([_resize_and_transpose(_resize_and_transpose(b)) for b in batches])
    red, green, blue = np.moveaxis(resized, 3, 0).astype(np.float32, order="C")
    return np.stack([(red + green + blue) / 3, red - green, (red + green) / 2 - blue], 1)


def _resize_and_transpose(images: np.ndarray) -> np.ndarray:
    """[N, h, w, 3] -> [N, IMAGE_SIZE, h, 3]. Rows are independent, so one call resizes a batch."""
    count, height, width, _ = images.shape
    stacked = Image.fromarray(images.reshape(-1, width, 3))
    stacked = stacked.resize((IMAGE_SIZE, count * height), Image.Resampling.BILINEAR)
    transposed = np.asarray(stacked.transpose(Image.Transpose.TRANSPOSE))
    return transposed.reshape(IMAGE_SIZE, count, height, 3).swapaxes(0, 1)


def _compute_gradients(planes: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the horizontal, vertical and two diagonal gradients of each 2 x 2 block."""
    rising = planes[..., :-1, 1:] - planes[..., 1:, :-1]
    falling = planes[..., 1:, 1:] - planes[..., :-1, :-1]
    return (falling + rising) / 2, (falling - rising) / 2, rising * 0.5**0.5, falling * 0.5**0.5


def _compute_rms(planes: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(planes).mean((-2, -1)) + NOISE_FLOOR**2)


def _downsample(planes: np.ndarray) -> np.ndarray:
    rows = planes[..., ::2, :] + planes[..., 1::2, :]
    return (rows[..., ::2] + rows[..., 1::2]) / 4


def _average_blocks(plane: np.ndarray, grid_size: int) -> np.ndarray:
    """[N, size, size] -> the block means [N, grid_size * grid_size]."""
    while plane.shape[-1] > grid_size:
        plane = _downsample(plane)
    return plane.reshape(len(plane), -1)


def _subtract_mean(values: np.ndarray) -> np.ndarray:
    return values - values.mean(1, keepdims=True)

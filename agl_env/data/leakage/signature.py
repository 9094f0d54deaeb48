"""Compact descriptions of decoded images, for recognising copies and overlapping crops.

Runs store signatures in `trained_on`. A change to how they are computed or serialized needs a
new `SIGNATURE_VERSION`, and the old version must stay readable.
"""

import hashlib
from base64 import b64decode, b64encode
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

from agl_env.data.io.orientation import Window

SIGNATURE_VERSION = 1
THUMBNAIL_SIZE = 16
KEYPOINT_GRID_SIZE = 6  # one keypoint per cell of this grid, so every edge strip has some
MIN_KEYPOINT_DISTANCE = 8  # px
DESCRIPTOR_SCALE = 127  # the norm of a descriptor
MIN_DESCRIPTOR_STD = 0.5  # grey levels; flatter descriptors are quantisation patterns

HEADER_DTYPE = np.dtype(
    [("pixel_hash", "<u8"), ("window", "<u2", 4), ("thumbnail", "u1", (THUMBNAIL_SIZE,) * 2)]
)
KEYPOINT_DTYPE = np.dtype([("position", "<u2", 2), ("descriptor", "i1", 16)])


@dataclass(frozen=True)
class ImageSignature:
    """At most 1 KB that describes an image. The properties are views of `data`."""

    data: bytes

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse the output of `to_text`.

        Raises:
            ValueError: If `text` is malformed.
        """
        data = b64decode(text, validate=True)
        keypoint_bytes = len(data) - HEADER_DTYPE.itemsize
        if keypoint_bytes < 0 or keypoint_bytes % KEYPOINT_DTYPE.itemsize:
            raise ValueError(f"invalid signature length {len(data)}")
        return cls(data)

    def to_text(self) -> str:
        """Serialize as Base64."""
        return b64encode(self.data).decode()

    @property
    def header(self) -> np.void:
        """`pixel_hash`; the `window` inside any no-data border; and a grey `thumbnail`.

        The thumbnail is stretched to 1..255, and is 0 where it touches the border.
        """
        return np.frombuffer(self.data, HEADER_DTYPE, count=1)[0]

    @property
    def keypoints(self) -> np.ndarray:
        """[K] of `position` (y, x) and `descriptor`, a normalised 4 x 4 sample around it."""
        return np.frombuffer(self.data[HEADER_DTYPE.itemsize :], KEYPOINT_DTYPE)


def compute_signature(
    image: np.ndarray, border_mask: np.ndarray | None, window: Window, with_keypoints: bool
) -> ImageSignature:
    """Describe an image.

    Args:
        image: uint8 [height, width, 3].
        border_mask: bool [height, width], the no-data border, if there is one.
        window: The rectangle inside that border. Keypoints are taken from it.
        with_keypoints: False to omit the keypoints, which only serve to match overlapping crops.
    """
    grey_image = Image.fromarray(image).convert("L")
    grey = np.asarray(grey_image)
    pixel_hash = int.from_bytes(hashlib.sha256(grey.data).digest()[:8])
    header = np.array(
        (pixel_hash, window, _compute_thumbnail(grey_image, border_mask)), HEADER_DTYPE
    )
    keypoints = _find_keypoints(grey, window).tobytes() if with_keypoints else b""
    return ImageSignature(header.tobytes() + keypoints)


def _compute_thumbnail(grey: Image.Image, border_mask: np.ndarray | None) -> np.ndarray:
    def downsample(image: Image.Image) -> np.ndarray:
        if min(image.size) > 8 * THUMBNAIL_SIZE:  # a cheap first step in integers
            image = image.resize((4 * THUMBNAIL_SIZE,) * 2, Image.Resampling.BOX)
        size = (THUMBNAIL_SIZE, THUMBNAIL_SIZE)
        return np.asarray(image.convert("F").resize(size, Image.Resampling.BILINEAR))

    values = downsample(grey)
    is_valid = np.ones(values.shape, bool)
    if border_mask is not None:
        is_valid = downsample(Image.fromarray(border_mask.astype(np.uint8) * 255)) < 8
    thumbnail = np.zeros(values.shape, np.uint8)
    if is_valid.any():
        values = values[is_valid]
        thumbnail[is_valid] = np.round(1 + 254 * (values - values.min()) / max(np.ptp(values), 1))
    return thumbnail


def _find_keypoints(grey: np.ndarray, window: Window) -> np.ndarray:
    """Select the strongest centre-surround response in each grid cell.

    The response depends only on the surrounding 16 x 16 px, so two crops of one image tend to
    select the same points where they overlap.
    """
    top, left, height, width = window
    cell_height, cell_width = ((length - 15) // KEYPOINT_GRID_SIZE for length in (height, width))
    if min(cell_height, cell_width) < 2:
        return np.empty(0, KEYPOINT_DTYPE)
    # sums_N[y, x] is the sum of the N x N box whose top left pixel is (y, x).
    sums_4 = _sum_boxes(grey[top : top + height, left : left + width].astype(np.uint16), (1, 2))
    sums_16 = _sum_boxes(sums_4, (4, 8))
    response = np.abs(sums_4[6:-6, 6:-6].view(np.int16) - (sums_16 >> 4).view(np.int16))

    size = KEYPOINT_GRID_SIZE
    # The cells are centred, so that the remainder is split between both edges.
    y_offset, x_offset = (length % size // 2 for length in response.shape)
    cells = response[y_offset:, x_offset:][: size * cell_height, : size * cell_width]
    cells = cells.reshape(size, cell_height, size, cell_width).swapaxes(1, 2).reshape(size**2, -1)
    y, x = np.divmod(cells.argmax(1), cell_width)
    y += np.arange(size**2) // size * cell_height + y_offset
    x += np.arange(size**2) % size * cell_width + x_offset

    steps = np.arange(0, 16, 4)
    samples = sums_4[y[:, None, None] + steps[:, None], x[:, None, None] + steps].reshape(-1, 16)
    samples = (samples - samples.mean(1, keepdims=True)) / 16
    # A feature on a cell boundary is selected on both sides, and must not count as two matches.
    is_close = np.maximum(abs(y[:, None] - y), abs(x[:, None] - x)) < MIN_KEYPOINT_DISTANCE
    rank = response[y, x].argsort(kind="stable").argsort()
    is_duplicate = (is_close & (rank[:, None] < rank)).any(1)
    is_distinct = (samples.std(1) >= MIN_DESCRIPTOR_STD) & ~is_duplicate
    samples = samples[is_distinct]
    keypoints = np.empty(len(samples), KEYPOINT_DTYPE)
    keypoints["position"] = np.stack([top + y + 8, left + x + 8], 1)[is_distinct]
    norms = np.linalg.norm(samples, axis=1, keepdims=True)
    keypoints["descriptor"] = np.round(DESCRIPTOR_SCALE * samples / norms)
    return keypoints


def _sum_boxes(array: np.ndarray, shifts: tuple[int, int]) -> np.ndarray:
    for shift in shifts:
        array = array[:-shift] + array[shift:]
        array = array[:, :-shift] + array[:, shift:]
    return array

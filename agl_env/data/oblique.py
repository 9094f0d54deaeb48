"""Simulated drone views: a ground plane seen through a tilted pinhole camera.

Lengths are in units of the target cell's side. The origin is its centre, x is east and y is south.
"""

import math
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

RENDERER_VERSION = 1  # part of cache keys; increment it when rendered pixels change
FIELD_OF_VIEW = 40  # degrees
PITCH_LIMITS = (30, 45)
RANGE_LIMITS = (1.7, 2.2)  # a view is then 1.2 to 1.6 cells wide at its centre


class Pose(NamedTuple):
    """A camera pose relative to its target point.

    Attributes:
        heading: Degrees clockwise from north.
        pitch: Degrees off nadir.
        altitude: Height of the camera above the ground.
        range: Distance from the camera to the target point.
    """

    heading: float
    pitch: float
    altitude: float
    range: float

    @classmethod
    def looking(cls, heading: float, pitch: float, range: float) -> Self:
        """Return the pose whose altitude follows from `pitch` and `range`."""
        return cls(heading, pitch, range * math.cos(math.radians(pitch)), range)

    @classmethod
    def sample(cls, rng: np.random.Generator) -> Self:
        """Sample any heading, and a pitch and range within their limits, uniformly."""
        heading = rng.uniform(0, 360)
        return cls.looking(heading, rng.uniform(*PITCH_LIMITS), rng.uniform(*RANGE_LIMITS))


MEAN_POSE = Pose.looking(0, sum(PITCH_LIMITS) / 2, sum(RANGE_LIMITS) / 2)


def compute_homography(poses: Pose | np.ndarray) -> np.ndarray:
    """Compute the projection from view coordinates to the ground.

    Args:
        poses: [..., 4] in the field order of `Pose`.

    Returns:
        [..., 3, 3] that maps (u, v, 1), with u and v in [-1, 1], to homogeneous (x, y, 1).
    """
    heading, pitch, _, distance = np.moveaxis(np.asarray(poses, np.float64), -1, 0)
    heading, pitch = np.radians(heading), np.radians(pitch)
    tan_half_fov = math.tan(math.radians(FIELD_OF_VIEW / 2))
    u_scale, v_scale = distance * tan_half_fov * np.cos(pitch), distance * tan_half_fov
    zero = 0 * pitch
    rows = [
        [u_scale * np.cos(heading), -v_scale * np.sin(heading), zero],
        [u_scale * np.sin(heading), v_scale * np.cos(heading), zero],
        [zero, tan_half_fov * np.sin(pitch), np.cos(pitch)],
    ]
    return np.stack([np.stack(row, -1) for row in rows], -2)


def render_view(image: np.ndarray, shape: tuple[int, int], cell: int, pose: Pose) -> np.ndarray:
    """Render one lattice cell as seen from `pose`.

    The image is padded by reflection, since blank padding would reveal that a cell is at the edge.

    Args:
        image: uint8 [height, width, 3].
        shape: Rows and columns of the lattice.
        cell: Row-major index of the target cell.
        pose: The camera pose.

    Returns:
        uint8 [cell_height, cell_width, 3].
    """
    height, width = image.shape[0] // shape[0], image.shape[1] // shape[1]
    y, x = np.add(divmod(cell, shape[1]), 0.5)
    ground_to_image = np.array([[width, 0, x * width], [0, height, y * height], [0, 0, 1]])
    pixel_to_view = np.array([[2 / width, 0, -1], [0, 2 / height, -1], [0, 0, 1]])
    matrix = ground_to_image @ compute_homography(pose) @ pixel_to_view

    corners = matrix @ np.array([[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]])
    corners = corners[:2] / corners[2]
    start, stop = np.floor(corners.min(1)).astype(int) - 2, np.ceil(corners.max(1)).astype(int) + 2
    columns, rows = (
        _reflect_indices(np.arange(*span), length)
        for *span, length in zip(start, stop, image.shape[1::-1], strict=True)
    )
    matrix[:2] -= start[:, None] * matrix[2]
    ground = Image.fromarray(image.take(rows, 0).take(columns, 1))
    coefficients = (matrix / matrix[2, 2]).ravel()[:8].tolist()
    view = ground.transform(
        (width, height), Image.Transform.PERSPECTIVE, coefficients, Image.Resampling.BILINEAR
    )
    return np.array(view)


def _reflect_indices(indices: np.ndarray, length: int) -> np.ndarray:
    indices = indices % (2 * length)
    return np.minimum(indices, 2 * length - 1 - indices)


def generate_poses(digest: str, cell_count: int) -> list[Pose]:
    """Return one pose per cell, seeded only by the image's `digest`."""
    rng = np.random.default_rng(int.from_bytes(digest.encode()))
    return [Pose.sample(rng) for _ in range(cell_count)]

"""Stationary random fields on an unbounded plane.

Each field is a function of position alone. Windows that are rendered separately therefore join
continuously, and the statistics of a patch do not depend on its position in the scene.
"""

from functools import cache

import numpy as np

WAVE_COUNT = 16  # per field
ROWS_PER_PRODUCT = 16  # small enough that BLAS starts no threads
TEXTURE_PERIOD = 379  # px; a prime, so that textures never align with the cells


class FieldSampler:
    """Samples random fields on one square window of a seed's plane.

    Every window of a plane must make the same random draws in the same order.
    """

    def __init__(self, seed: tuple[int, ...], top: int, left: int, side: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.top, self.left, self.side = top, left, side
        self.y = np.arange(top, top + side, dtype=np.float32)[:, None]
        self.x = np.arange(left, left + side, dtype=np.float32)

    def sample_uniform(self, low: float, high: float) -> float:
        """Return a scalar from [low, high)."""
        return float(self.rng.uniform(low, high))

    def sample_waves(self, min_wavelength: float, max_wavelength: float) -> np.ndarray:
        """Return the x and y wave numbers and the phases of a field, as [3, WAVE_COUNT]."""
        heading, phase = self.rng.uniform(0, 2 * np.pi, (2, WAVE_COUNT))
        exponents = np.arange(WAVE_COUNT) / (WAVE_COUNT - 1)
        wave_number = 2 * np.pi / min_wavelength * (min_wavelength / max_wavelength) ** exponents
        return np.array(
            [wave_number * np.cos(heading), wave_number * np.sin(heading), phase], np.float32
        )

    def sample_field(
        self, min_wavelength: float, max_wavelength: float, std: float = 1.0
    ) -> np.ndarray:
        """Return a zero-mean sum of plane waves, as [side, side]. Wavelengths are in px."""
        x_numbers, y_numbers, phase = self.sample_waves(min_wavelength, max_wavelength)
        y_angles, x_angles = self.y * y_numbers + phase, x_numbers[:, None] * self.x
        # cos(a + b) = cos a cos b - sin a sin b turns the sum into one matrix product.
        rows = np.hstack([np.cos(y_angles), -np.sin(y_angles)]) * (std * (2 / WAVE_COUNT) ** 0.5)
        columns = np.vstack([np.cos(x_angles), np.sin(x_angles)])
        field = rows.reshape(-1, ROWS_PER_PRODUCT, 2 * WAVE_COUNT) @ columns
        return field.reshape(self.side, self.side)

    def sample_ramp(self, heading: float) -> np.ndarray:
        """Return the distance along `heading` (radians) from a random line, as [side, side]."""
        offset = self.sample_uniform(0, 4096)
        return self.x * float(np.cos(heading)) + (self.y * float(np.sin(heading)) + offset)

    def sample_texture(self, texture: np.ndarray) -> np.ndarray:
        """Return a periodic `texture` with a random origin, as [..., side, side]."""
        origin = self.rng.integers(TEXTURE_PERIOD, size=2)
        top, left = (origin + np.array([self.top, self.left])) % TEXTURE_PERIOD
        return texture[..., top : top + self.side, left : left + self.side]


def evaluate_field(waves: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Evaluate the unit-variance field of `waves` [3, WAVE_COUNT] at the points (x, y)."""
    angles = x[..., None] * waves[0] + y[..., None] * waves[1] + waves[2]
    return np.cos(angles).sum(-1) * (2 / WAVE_COUNT) ** 0.5


def compute_coverage(depth: np.ndarray) -> np.ndarray:
    """Convert a signed distance in px (positive inside a shape) to anti-aliased pixel coverage."""
    return np.clip(depth + 0.5, 0, 1)


def _tile_texture(texture: np.ndarray) -> np.ndarray:
    """Repeat two periods per axis, so that any window of up to one period is a slice."""
    # Converting last frees one large block. glibc then keeps the renderer's temporaries mapped
    # between scenes, which saves a quarter of the rendering time.
    return np.tile(texture, (2, 2)).astype(np.float32)


@cache
def get_speckle_texture() -> np.ndarray:
    """Return unit-variance noise with a correlation length of a few pixels."""
    frequency = np.hypot(np.fft.fftfreq(TEXTURE_PERIOD)[:, None], np.fft.rfftfreq(TEXTURE_PERIOD))
    white_noise = np.random.default_rng(0).normal(size=(TEXTURE_PERIOD, TEXTURE_PERIOD))
    speckle = np.fft.irfft2(np.fft.rfft2(white_noise) / (frequency + 0.06), white_noise.shape)
    return _tile_texture(speckle / speckle.std())


@cache
def get_canopy_texture() -> np.ndarray:
    """Return dense tree crowns as 3 planes: height in px, and per tree a uniform and a normal."""
    rng, period = np.random.default_rng(1), TEXTURE_PERIOD
    tree_count = period**2 // 19
    y, x = rng.uniform(0, period, (2, tree_count, 1, 1))
    radius = rng.uniform(2.2, 4.2, (tree_count, 1, 1))
    rows, columns = y.astype(int) + np.arange(-4, 5)[:, None], x.astype(int) + np.arange(-4, 5)
    crown = np.sqrt(np.maximum(radius**2 - (rows + 0.5 - y) ** 2 - (columns + 0.5 - x) ** 2, 0))
    pixel = rows % period * period + columns % period
    height, tree = np.zeros(period**2), np.zeros(period**2, int)
    np.maximum.at(height, pixel.ravel(), crown.ravel())
    is_visible = crown == height[pixel]
    tree[pixel[is_visible]] = np.nonzero(is_visible)[0]
    planes = [height * 1.7, rng.random(tree_count)[tree], rng.normal(size=tree_count)[tree]]
    return _tile_texture(np.reshape(planes, (3, period, period)))

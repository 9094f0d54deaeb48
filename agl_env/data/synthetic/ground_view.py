"""Ground-level views, ray-cast over a landscape's height map."""

import numpy as np

from agl_env.data.synthetic.canvas import LandCover
from agl_env.data.synthetic.landscape import Landscape
from agl_env.data.synthetic.noise import TEXTURE_PERIOD, get_speckle_texture

HEIGHT, WIDTH = 96, 128  # of the view, in px
HORIZON_ROW = 40
BACKGROUND_ROW_COUNT = HORIZON_ROW + 5  # rows whose rays may pass the last sample
FOCAL_LENGTH = 76.0  # px: a horizontal field of view of 80 degrees
CAMERA_HEIGHT = 5.0  # px above the ground, which is higher than a hedge
NEAR_CLIP = 11.0  # px; closer objects are flattened so that they do not block the view
SAMPLE_DEPTHS = np.geomspace(6, 104, 150, dtype=np.float32)  # px along each ray
PAVING_GREY = 124.0
HAZE_COLOUR, HILL_COLOUR, WALL_COLOUR = np.array(
    [(200, 212, 224), (140, 162, 164), (160, 154, 140)], np.float32
)[..., None, None]


def render_ground_view(
    landscape: Landscape, top: int, left: int, cell_size: int, rng: np.random.Generator
) -> np.ndarray:
    """Render the view to the north from the middle of a cell's south edge.

    Args:
        landscape: Must include the cell's neighbours to the north, east and west.
        top: The cell's first row in `landscape`.
        left: The cell's first column in `landscape`.
        cell_size: The cell's side in px.
        rng: Source of the sky and of the surface noise.

    Returns:
        uint8 [HEIGHT, WIDTH, 3].
    """
    side, sample_count = len(landscape.image), len(SAMPLE_DEPTHS)
    bearing = (np.arange(WIDTH, dtype=np.float32) - (WIDTH - 1) / 2) / FOCAL_LENGTH
    x = left + cell_size / 2 + SAMPLE_DEPTHS[:, None] * bearing  # [samples, WIDTH]
    y = np.broadcast_to(top + cell_size - 1 - SAMPLE_DEPTHS[:, None], x.shape)
    height = landscape.height.take(y.astype(np.intp) * side + x.astype(np.intp))
    height[SAMPLE_DEPTHS < NEAR_CLIP] = 0

    # Each pixel shows the nearest sample that projects to its row or above.
    projected_row = HORIZON_ROW + (CAMERA_HEIGHT - height) * FOCAL_LENGTH / SAMPLE_DEPTHS[:, None]
    first_row = np.ceil(np.minimum.accumulate(projected_row)).clip(0, HEIGHT).astype(np.intp)
    first_pixel = first_row * WIDTH + np.arange(WIDTH)
    start_counts = np.bincount(first_pixel.ravel(), minlength=(HEIGHT + 1) * WIDTH)
    passed_count = sample_count - start_counts.reshape(-1, WIDTH)[:HEIGHT].cumsum(0)
    sample = np.minimum(passed_count, sample_count - 1)
    depth, hit = SAMPLE_DEPTHS[sample], sample * WIDTH + np.arange(WIDTH)
    x, y, height = x.take(hit), y.take(hit), height.take(hit)
    rows = np.arange(HEIGHT, dtype=np.float32)[:, None]
    ray_height = CAMERA_HEIGHT - (rows - HORIZON_ROW) * depth / FOCAL_LENGTH

    # Jitter hides the magnified pixel edges of the ground, but would blur walls and trees.
    noise_top, noise_left = rng.integers(TEXTURE_PERIOD, size=2)
    speckle = get_speckle_texture()[noise_top : noise_top + HEIGHT, noise_left : noise_left + WIDTH]
    is_raised = height > 0
    jitter = np.clip(0.2 * speckle, -0.5, 0.5) * ~is_raised
    pixel = (y + jitter[::-1]).astype(np.intp) * side + (x + jitter).astype(np.intp)
    view = landscape.image.reshape(-1, 3).take(pixel, 0).transpose(2, 0, 1)
    view = view.astype(np.float32, order="C")  # [3, HEIGHT, WIDTH]

    cover = landscape.cover.take(pixel)
    is_building = (cover == LandCover.HOUSE.value) | (cover == LandCover.WAREHOUSE.value)
    np.copyto(view, PAVING_GREY, where=is_building & ~is_raised)  # flattened by NEAR_CLIP
    is_wall = is_building & is_raised & (ray_height < np.minimum(height - 0.8, 3.0))
    is_window = is_wall & (abs(ray_height - 1.7) < 0.5) & (np.sin(3 * x) > 0.2)
    view += (WALL_COLOUR - 0.75 * view) * is_wall
    foliage_gain = 0.62 + 0.09 * ray_height + 0.13 * speckle
    surface_gain = 1 + 0.025 * speckle - np.float32(0.6) * is_window
    view *= np.where(is_raised & ~is_building, foliage_gain, surface_gain)
    view += (HAZE_COLOUR - view) * (0.4 * (depth / SAMPLE_DEPTHS[-1]) ** 2)

    is_background = passed_count[:BACKGROUND_ROW_COUNT] == sample_count
    np.copyto(view[:, :BACKGROUND_ROW_COUNT], _render_background(rng), where=is_background)
    return np.stack(list(view.clip(0, 255).astype(np.uint8)), 2)


def _render_background(rng: np.random.Generator) -> np.ndarray:
    """Return a random sky and hills, independent of the scene: [3, BACKGROUND_ROW_COUNT, WIDTH]."""
    rows, columns = np.arange(BACKGROUND_ROW_COUNT)[:, None], np.arange(WIDTH)[:, None]
    zenith_colour = np.array([92, 142, 208]) + rng.uniform() * np.array([50, 30, 4])
    elevation = np.maximum(1 - rows / HORIZON_ROW, 0) ** 0.7
    sky = HAZE_COLOUR + (zenith_colour[:, None, None] - HAZE_COLOUR) * elevation
    wave_number, phase = rng.uniform(0.02, 0.16, (2, 6)), rng.uniform(0, 2 * np.pi, (2, 6))
    x_waves = np.sin(columns * wave_number[0] + phase[0])  # [WIDTH, 6]
    y_waves = np.sin(rows * wave_number[1] * 3.5 + phase[1])  # [BACKGROUND_ROW_COUNT, 6]
    cloud = np.clip(y_waves @ x_waves.T * 0.35 + rng.uniform(-0.5, 0.2), 0, 0.9)
    is_hill = rows > HORIZON_ROW - 2 + 0.7 * x_waves.sum(1)
    return np.where(is_hill, HILL_COLOUR, sky + (244 - sky) * cloud)

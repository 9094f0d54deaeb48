"""The landscape renderer: parcels, water, roads, buildings, trees and lighting, in that order."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from agl_env.data.synthetic.canvas import Canvas, LandCover, scale_colour
from agl_env.data.synthetic.disaster import apply_disaster
from agl_env.data.synthetic.noise import (
    FieldSampler,
    compute_coverage,
    get_canopy_texture,
    get_speckle_texture,
)
from agl_env.data.synthetic.parcels import LANE_HALF_WIDTH, STREET_HALF_WIDTH, ParcelMap

MAX_TILE_SIZE = 320  # px rendered at a time, which bounds memory use
TILE_MARGIN = 24  # px rendered around a tile and discarded; buildings and shadows cross its edge
CONIFER_COLOUR = np.array([48, 76, 54], np.float32)


@dataclass(frozen=True)
class Landscape:
    """A rendered square.

    Attributes:
        image: uint8 [side, side, 3].
        cover: uint8 [side, side], of `LandCover` values.
        height: float32 [side, side], in px above the ground.
    """

    image: np.ndarray
    cover: np.ndarray
    height: np.ndarray


def render_landscape(
    seed: tuple[int, ...], origin: int, side: int, disaster: bool = False
) -> Landscape:
    """Render a square of an unbounded random plane.

    Args:
        seed: Selects the plane.
        origin: Both coordinates of the top left corner, in px.
        side: Side length in px.
        disaster: Whether to render the state after a disaster.
    """
    tile_count = -(-side // MAX_TILE_SIZE)
    step = -(-side // (16 * tile_count)) * 16
    shape = (tile_count * step, tile_count * step)
    image, cover = np.empty((*shape, 3), np.uint8), np.empty(shape, np.uint8)
    height = np.empty(shape, np.float32)
    inner = np.s_[TILE_MARGIN:-TILE_MARGIN, TILE_MARGIN:-TILE_MARGIN]
    for top, left in product(range(0, side, step), repeat=2):
        sampler = FieldSampler(
            seed, origin + top - TILE_MARGIN, origin + left - TILE_MARGIN, step + 2 * TILE_MARGIN
        )
        canvas = _render_tile(sampler, disaster)
        tile = np.s_[top : top + step, left : left + step]
        for channel, plane in enumerate(canvas.colour):
            image[tile][..., channel] = plane[inner].clip(0, 255)
        cover[tile], height[tile] = canvas.cover[inner], canvas.height[inner]
    return Landscape(
        *(np.ascontiguousarray(array[:side, :side]) for array in (image, cover, height))
    )


def _render_tile(sampler: FieldSampler, disaster: bool) -> Canvas:
    uniform, field = sampler.sample_uniform, sampler.sample_field
    parcels = ParcelMap(sampler)
    canvas = parcels.render_ground()
    speckle, mottle = sampler.sample_texture(get_speckle_texture()), field(14, 70)
    is_town = canvas.cover >= LandCover.GARDENS.value

    # Signed distances in px, positive inside each shape.
    river = _sample_curve_distance(sampler, uniform(380, 560), field(150, 520, 24))
    river = uniform(3.5, 8) + 0.5 * mottle - river
    lake = (field(170, 600) - uniform(1.7, 2.6)) * 40 + 3 * mottle
    water = np.maximum(river, lake)
    highway = 3.4 - _sample_curve_distance(sampler, uniform(520, 900), field(600, 1400, 26))
    forest = (field(130, 700) + uniform(-1.0, 0.3)) * 30 + 2.5 * mottle
    np.putmask(forest, is_town, -99)
    street = np.where(is_town & (water < -2), STREET_HALF_WIDTH - parcels.edge_distance, -9)
    road = np.where(lake < -2, np.maximum(LANE_HALF_WIDTH - parcels.lane_distance, street), -9)

    canvas.blend_layer(compute_coverage(forest / 4), (50, 62, 40), LandCover.FOREST)
    canvas.fill_shape((water + 7) / 3, (92, 112, 68), opacity=0.9)
    canvas.colour *= 1 + 0.04 * speckle + 0.03 * mottle
    _render_water(sampler, canvas, water, river > lake)
    canvas.fill_shape(road, (166, 162, 152), LandCover.ROAD)
    canvas.fill_shape(highway + 0.9, (176, 172, 160))
    canvas.fill_shape(highway, (96, 97, 100), LandCover.HIGHWAY)
    canvas.fill_shape(highway - 3.1, (200, 198, 186), opacity=0.7)
    clearance = -np.maximum(np.maximum(road, highway + 1.5), water)
    strength = parcels.render_buildings(canvas, (clearance > 0) & (water < -3) & (forest < 0))

    has_hedge = parcels.expand_to_pixels(parcels.variates[7] < uniform(0.1, 0.5))
    is_hedge = (parcels.edge_distance < 2.6) & has_hedge
    tree_density = np.clip(forest / 10 + 0.6, 0.004, 1)
    tree_density += np.float32(0.6) * (is_hedge | (water > -7))
    tree_density += np.float32(0.24) * (canvas.cover == LandCover.GARDENS.value)
    _render_trees(sampler, canvas, tree_density * ((clearance > 0) & (strength == 1)), speckle)

    lighting = _Lighting(sampler)
    if disaster:
        apply_disaster(sampler, canvas, water, strength)
    lighting.shade_canvas(canvas)
    return canvas


def _sample_curve_distance(
    sampler: FieldSampler, spacing: float, displacement: np.ndarray
) -> np.ndarray:
    """Return the distance in px to the nearest of parallel lines, warped by `displacement`."""
    offset = sampler.sample_ramp(sampler.sample_uniform(0, 2 * np.pi)) + displacement
    squared_slope = sum((np.roll(offset, 1, axis) - offset) ** 2 for axis in (0, 1))
    offset -= np.round(offset / spacing) * spacing
    return abs(offset) / np.sqrt(np.minimum(squared_slope, 9) + 0.05)


def _render_water(
    sampler: FieldSampler, canvas: Canvas, depth: np.ndarray, is_river: np.ndarray
) -> None:
    colour = np.array([42, 72, 92]) + sampler.sample_uniform(0, 1) * np.array([16, 12, -12])
    canvas.fill_shape(depth + 0.9, (150, 144, 116), opacity=0.6)
    indices = np.flatnonzero(depth > -0.5)
    pixel_depth = depth.take(indices)
    colours = scale_colour(colour, 0.8 + 1.6 / (pixel_depth + 3.5))
    canvas.blend_pixels(indices, compute_coverage(pixel_depth), colours)
    indices = indices[pixel_depth > 0]
    cover = np.where(is_river.take(indices), LandCover.RIVER, LandCover.LAKE)
    canvas.cover.ravel()[indices] = cover


def _render_trees(
    sampler: FieldSampler, canvas: Canvas, density: np.ndarray, speckle: np.ndarray
) -> None:
    """Render the fraction `density` [side, side] of the canopy texture's trees."""
    height, threshold, tone = sampler.sample_texture(get_canopy_texture())
    height = height * (threshold < density)
    broadleaf_weight = compute_coverage(sampler.sample_field(50, 300, 0.36) + 0.2 * tone)
    autumn_shift = sampler.sample_uniform(0, 1) ** 3 * np.array([50, -6, 0])
    broadleaf_colour = np.array([86, 112, 60]) + autumn_shift
    foliage = scale_colour(broadleaf_colour - CONIFER_COLOUR, broadleaf_weight)
    foliage += CONIFER_COLOUR[:, None, None]
    foliage *= 0.72 + 0.055 * height + 0.05 * speckle
    canvas.blend_layer(np.minimum(height / 2.5, 1), foliage)
    is_isolated_tree = (height > 0) & (canvas.cover != LandCover.FOREST.value)
    np.putmask(canvas.cover, is_isolated_tree, LandCover.TREE.value)
    canvas.height += height


class _Lighting:
    """Sun, relief and colour cast. Sampled before the disaster, so both images share them."""

    def __init__(self, sampler: FieldSampler) -> None:
        rng = sampler.rng
        self.sun_direction = ((1, 1), (1, 0), (1, -1))[rng.integers(3)]  # (down, right) in px
        self.relief = sampler.sample_field(110, 900, 0.06) + sampler.sample_uniform(0.96, 1.12)
        self.dryness = sampler.sample_field(60, 600, 0.03) + sampler.sample_uniform(-0.03, 0.04)
        self.haze = rng.uniform(0, 1) * np.array([10, 12, 16]) + rng.uniform(-3, 3, 3)

    def shade_canvas(self, canvas: Canvas) -> None:
        near_rise, far_rise = (
            np.roll(canvas.height, np.multiply(self.sun_direction, -steps), (0, 1)) - canvas.height
            for steps in (1, 2)
        )
        shadow = np.clip(np.maximum(near_rise - 1, far_rise * 0.7 - 1.4) / 2.5, 0, 1)
        canvas.colour *= self.relief * (1 - 0.13 * np.clip(near_rise, -1, 1)) * (1 - 0.42 * shadow)
        canvas.colour[0] *= 1 + self.dryness
        canvas.colour += self.haze.astype(np.float32)[:, None, None]

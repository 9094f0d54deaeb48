"""Land division: a warped lattice of blocks, each split into four farmland or town parcels."""

import numpy as np

from agl_env.data.synthetic.canvas import Canvas, LandCover
from agl_env.data.synthetic.noise import FieldSampler, compute_coverage, evaluate_field

RANDOM_TABLE_SIZE = 4096  # parcels and lots index the table by a hash of their coordinates
STREET_HALF_WIDTH = 1.7  # px
LANE_HALF_WIDTH = 1.5  # px
MAX_BUILDING_HALF_SIZE = 7.5  # px; a building must fit in the margin of a rendered tile

# The darkest and the brightest colour of each `LandCover` up to YARD.
GROUND_COLOURS = np.array(
    [
        [(84, 106, 62), (132, 142, 84)],
        [(64, 90, 56), (106, 132, 72)],
        [(158, 146, 102), (192, 178, 134)],
        [(104, 88, 70), (154, 134, 108)],
        [(44, 58, 38), (56, 68, 42)],
        [(88, 106, 68), (122, 124, 92)],
        [(104, 104, 104), (150, 146, 138)],
    ],
    np.float32,
)
ROOF_COLOURS = np.array(
    [
        *[(92, 94, 102), (132, 132, 136), (178, 176, 172), (216, 214, 208)],  # slate
        *[(166, 102, 78), (144, 86, 70), (178, 126, 98), (128, 92, 76)],  # clay tile
        *[(222, 224, 224), (178, 184, 190), (122, 146, 168), (198, 190, 174)],  # sheet metal
    ],
    np.float32,
)


class ParcelMap:
    """The P parcels that intersect a window, in the lattice's coordinates (u, v).

    Attributes:
        index: [side, side], the parcel of each pixel.
        u: [side, side], offset in px from the parcel's centre along the first lattice axis.
        v: [side, side], the same along the second axis.
        edge_distance: [side, side], px to the parcel's edge.
        lane_distance: [side, side], px to the centre line of the nearest lane.
        variates: [8, P], uniform random numbers.
        cover: [P], of `LandCover` values.
        half_size: [2, P], in px.
    """

    def __init__(self, sampler: FieldSampler) -> None:
        self.sampler = sampler
        self.random_table = sampler.rng.random((8, RANDOM_TABLE_SIZE), np.float32)
        width, length = sampler.sample_uniform(62, 84), sampler.sample_uniform(84, 120)
        heading = sampler.sample_uniform(0, 2 * np.pi)
        u = sampler.sample_ramp(heading) + sampler.sample_field(420, 1100, 17)
        v = sampler.sample_ramp(heading + np.pi / 2) + sampler.sample_field(420, 1100, 17)
        i, j = np.floor(u / width), np.floor(v / length)
        u -= i * width
        v -= j * length

        # Each is [blocks along u, blocks along v, 2, 2]: one entry per parcel.
        block_i, block_j, upper_u, upper_v = np.meshgrid(
            np.arange(int(i.min()), int(i.max()) + 1),
            np.arange(int(j.min()), int(j.max()) + 1),
            (0, 1),
            (0, 1),
            indexing="ij",
        )
        block_key = (block_i * 212 + block_j * 4).ravel()
        split_u = (0.33 + 0.34 * self._get_variates(block_key)[0]) * width
        split_v = (0.26 + 0.48 * self._get_variates(block_key + upper_u.ravel())[1]) * length
        is_upper = np.array([upper_u.ravel(), upper_v.ravel()], bool)
        splits, block_size = np.array([split_u, split_v]), np.array([[width], [length]], np.float32)
        self.half_size = np.where(is_upper, block_size - splits, splits) / 2
        centre = np.where(is_upper, splits + self.half_size, self.half_size)
        self.key = block_key + 2 * is_upper[0] + is_upper[1]
        self.variates = self._get_variates(self.key + 500)
        self.cover = self._sample_cover(
            block_i.ravel() * width + centre[0], block_j.ravel() * length + centre[1]
        )

        index = (((i - i.min()) * block_i.shape[1] + (j - j.min())) * 4).astype(np.intp)
        index += 2 * (u > split_u.take(index))
        index += v > split_v.take(index)
        self.index = index
        self.u, self.v = u - centre[0].take(index), v - centre[1].take(index)
        self.edge_distance = np.minimum(
            self.half_size[0].take(index) - abs(self.u), self.half_size[1].take(index) - abs(self.v)
        )

        # Some lattice lines are lanes along their whole length. A parcel touches one line per
        # axis: the one on its own side of the block.
        lines = np.array([block_i.ravel(), block_j.ravel()]) + is_upper
        line_variates = [self._get_variates(lines[0])[2], self._get_variates(lines[1])[3]]
        is_lane = np.array(line_variates) < 0.36
        lane = np.where(is_lane, np.where(is_upper, self.half_size, -self.half_size), 999)
        self.lane_distance = np.minimum(
            abs(self.u - lane[0].take(index)), abs(self.v - lane[1].take(index))
        )

    def _get_variates(self, keys: np.ndarray) -> np.ndarray:
        """Return [8, N] uniform random numbers that depend only on the seed and `keys` [N]."""
        return self.random_table.take(keys & (RANDOM_TABLE_SIZE - 1), axis=1)

    def _sample_cover(self, u: np.ndarray, v: np.ndarray) -> np.ndarray:
        """Return spatially correlated land cover for the parcels centred at (u, v)."""
        sampler, variates = self.sampler, self.variates
        urbanity = evaluate_field(sampler.sample_waves(260, 900), u, v)
        urbanity = urbanity + sampler.sample_uniform(-1.1, -0.1)
        crop = variates[0] * 3.6 + evaluate_field(sampler.sample_waves(200, 700), u, v) * 0.7
        town = np.where(variates[1] < 0.05 + 0.15 * urbanity, LandCover.YARD, LandCover.GARDENS)
        farmland = np.clip(crop, LandCover.PASTURE, LandCover.PLOUGHED)
        return np.where(urbanity + 0.5 * variates[2] > 0.25, town, farmland).astype(np.uint8)

    def expand_to_pixels(self, values: np.ndarray) -> np.ndarray:
        """Convert values per parcel [..., P] to values per pixel [..., side, side]."""
        return values.take(self.index, axis=-1)

    def render_ground(self) -> Canvas:
        """Return a new canvas with the parcels' ground colours, furrows and boundaries."""
        expand, variates = self.expand_to_pixels, self.variates
        dark, bright = GROUND_COLOURS[self.cover].transpose(1, 2, 0)
        colour = expand(dark + (bright - dark) * variates[3] + (variates[5:] - 0.5) * 8)
        is_tilled = (self.cover >= LandCover.CROPS) & (self.cover <= LandCover.PLOUGHED)
        short_axis = np.where(expand(self.half_size[0] < self.half_size[1]), self.u, self.v)
        furrows = np.sin(short_axis * expand(0.9 + 1.1 * variates[4]))
        colour *= 1 + furrows * expand(is_tilled * variates[5] * 0.075)
        canvas = Canvas(colour, expand(self.cover))
        canvas.fill_shape(0.7 - self.edge_distance, (84, 96, 60), opacity=0.6)
        return canvas

    def render_buildings(self, canvas: Canvas, is_buildable: np.ndarray) -> np.ndarray:
        """Render the buildings that lie entirely within the mask `is_buildable` [side, side].

        Returns:
            [side, side]: each building's resistance to a disaster in [0, 1), and 1 elsewhere.
        """
        is_town, is_yard = self.cover >= LandCover.GARDENS, self.cover == LandCover.YARD
        is_farm = ~is_town & (self.variates[6] < 0.09)
        pixels = np.flatnonzero(self.expand_to_pixels(is_town | is_farm))
        parcel = self.index.take(pixels)
        inner_half_size = self.half_size - STREET_HALF_WIDTH - 0.8
        lot_counts = np.round(2 * inner_half_size / np.where(is_yard, 21, 12.5))
        lot_counts = np.maximum(lot_counts, 1).astype(np.float32)
        lot_size = (2 * inner_half_size / lot_counts).take(parcel, axis=1)
        offset = np.array([self.u.take(pixels), self.v.take(pixels)])
        offset = offset + inner_half_size.take(parcel, axis=1)
        lot = np.clip(np.floor(offset / lot_size), 0, lot_counts.take(parcel, axis=1) - 1)
        lot_index = (lot[0] * 8 + lot[1]).astype(np.intp)
        variates = self._get_variates((self.key * 67).take(parcel) + lot_index)

        half_size = np.minimum(lot_size * (0.22 + 0.19 * variates[:2]), MAX_BUILDING_HALF_SIZE)
        offset -= (lot + 0.5) * lot_size + (variates[2:4] - 0.5) * (lot_size - 2 * half_size - 1.5)
        wall_distance = half_size - abs(offset)
        depth = wall_distance.min(0)
        occupancy = np.where(is_farm, 0.16, 0.72 + 0.28 * self.variates[7]).take(parcel)
        is_roof = (depth > -0.5) & (variates[4] < occupancy)
        building = parcel * 128 + lot_index
        is_blocked = np.zeros(len(self.cover) * 128, bool)
        is_blocked[building[is_roof & ~is_buildable.take(pixels)]] = True
        kept = np.flatnonzero(is_roof & ~is_blocked.take(building))

        pixels, parcel, depth, variates = pixels[kept], parcel[kept], depth[kept], variates[:, kept]
        is_warehouse = is_yard.take(parcel)
        shade = (variates[5] * 4).astype(np.intp)
        is_clay = variates[6] < self.sampler.sample_uniform(0.1, 0.9)
        roof_colour = ROOF_COLOURS[shade + np.where(is_warehouse, 8, 4 * is_clay)]
        canvas.blend_pixels(pixels, compute_coverage(depth), roof_colour.T)
        eaves_distance = np.where(half_size[0, kept] < half_size[1, kept], *wall_distance[:, kept])
        height = 3 + 1.5 * variates[7] + np.where(is_warehouse, 1.5, 0.6 * eaves_distance)
        is_interior = depth > 0
        canvas.height.ravel()[pixels[is_interior]] = height[is_interior]
        canvas.cover.ravel()[pixels[is_interior]] = np.where(
            is_warehouse[is_interior], LandCover.WAREHOUSE, LandCover.HOUSE
        )
        strength = np.ones_like(canvas.height)
        strength.ravel()[pixels] = variates[2]
        return strength

"""Self-supervised examples for aerial cues: lattices cropped at random from the training scenes.

Every ordered pair of a lattice's cells is an example, so 25 patches give 600 of them.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Generator, Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from agl_encoders.matchers.image_pool import DecodedScene, ImagePool, LatticeCrops, decode_scene
from agl_encoders.matchers.network import OffsetNetwork, PatchDescription, PatchEmbedding
from agl_encoders.matchers.offsets import build_class_table, compute_information_gain
from agl_encoders.matchers.texture import RGB_TO_OPPONENT, TextureFeatures, convert_colours
from agl_env.data.scene import MIN_PATCH_SIZE, Scene

BATCH_SIZE = 4  # lattices
LATTICE_SIZE = 5  # cells along a side
MAX_POOL_BYTES = 600 << 20  # of decoded pixels; a larger dataset is resampled in each round
SCALE_RANGE = (0.65, 1.0)  # relative to the scene's own cell size
GAP_RANGE = (0.04, 0.12)
# Touching edges are learned within a few steps, so most examples have a gap or two dates. In a
# scene without a before image, a shift and a colour change simulate the second date.
TWO_DATE_PROBABILITY, SIMULATED_DATE_PROBABILITY = 0.7, 0.06
ONE_DATE_GAP_PROBABILITY, TWO_DATE_GAP_PROBABILITY = 0.85, 0.15
MAX_DATE_SHIFT, MAX_SIMULATED_DATE_SHIFT = 1, 3  # px of registration error
CHANGE_LOSS_WEIGHT = 0.15


class LatticeDataset:
    """Samples lattices from scenes, and computes a network's losses on them.

    Args:
        scenes: Unaugmented scenes with imagery.
        network: The network to train, on its final device.
        static_shapes: Make `compute_losses` capturable in a CUDA graph: static shapes, no host
            synchronisation and no copy from the host. By default on every device but a CPU,
            where the padding would cost time.
    """

    pool: ImagePool

    def __init__(
        self, scenes: Sequence[Scene], network: OffsetNetwork, static_shapes: bool | None = None
    ) -> None:
        self.scenes, self.network, self.device = scenes, network, network.row_pooling.device
        self.static_shapes = self.device.type != "cpu" if static_shapes is None else static_shapes
        self.size = min(LATTICE_SIZE, *(min(scene.shape) for scene in scenes))
        self.classes = build_class_table(self.size).to(self.device)
        self.rgb_to_opponent = RGB_TO_OPPONENT.to(self.device)
        self.decoded: dict[int, DecodedScene] = {}
        self.pool_bytes = 0

    def fill_pool(self, rng: np.random.Generator) -> None:
        """Load scenes up to `MAX_POOL_BYTES`. The selection depends only on `rng`."""
        if 0 < self.pool_bytes < MAX_POOL_BYTES:  # the pool holds every scene already
            return
        previous, self.decoded, self.pool_bytes = self.decoded, {}, 0
        vars(self).pop("pool", None)  # release its memory first
        for index in rng.permutation(len(self.scenes)).tolist():
            cached = previous.pop(index, None)
            self.decoded[index] = cached or decode_scene(self.scenes[index])
            self.pool_bytes += sum(layer.nbytes for layer in self.decoded[index].layers)
            if self.pool_bytes >= MAX_POOL_BYTES:
                break
        scenes = [scene for _, scene in sorted(self.decoded.items())]
        scenes.sort(key=lambda scene: len(scene.layers))
        self.pool = ImagePool(scenes, self.device)
        if self.static_shapes:
            self.pool.copy_pixels_to_device()
        # A batch alternates between the scenes with one layer and those with two.
        _, starts, counts = np.unique(
            [len(scene.layers) for scene in scenes], return_index=True, return_counts=True
        )
        self.group_start, self.group_size = (
            torch.as_tensor(np.resize(values, BATCH_SIZE), device=self.device)
            for values in (starts, counts)
        )

    def sample_crops(self, generator: Generator | None = None) -> tuple[LatticeCrops, Tensor]:
        """Sample the geometry of one batch on the device.

        Args:
            generator: By default the device's global generator.

        Returns:
            2 * BATCH_SIZE crops: each example's cue date, then each example's search date. And
            has_two_dates [BATCH_SIZE]; where it is false, the cue's crop serves as both.
        """

        def sample_uniform(*shape: int, bounds: tuple[float, float] = (0, 1)) -> Tensor:
            values = torch.empty(BATCH_SIZE, *shape, device=self.device)
            return values.uniform_(*bounds, generator=generator)

        def sample_integers(limit: Tensor) -> Tensor:
            values = torch.randint(2**62, limit.shape, generator=generator, device=self.device)
            return values % limit

        pool = self.pool
        scene = self.group_start + sample_integers(self.group_size)
        layer_count, full_size = pool.layer_count[scene], pool.cell_size[scene]
        has_before = layer_count == 2
        has_two_dates = sample_uniform() < _select_constant(
            has_before, TWO_DATE_PROBABILITY, SIMULATED_DATE_PROBABILITY
        )
        has_gap = sample_uniform() < _select_constant(
            has_two_dates, TWO_DATE_GAP_PROBABILITY, ONE_DATE_GAP_PROBABILITY
        )
        gap = sample_uniform(bounds=GAP_RANGE) * has_gap
        scaled_size = (full_size * sample_uniform(1, bounds=SCALE_RANGE)).long()
        cell_size = torch.maximum(scaled_size, full_size.clamp(max=2 * MIN_PATCH_SIZE))
        margin = (cell_size * gap[:, None] / 2).round().long()
        max_corner = pool.image_size[scene] - cell_size * self.size
        corner = sample_integers(max_corner + 1)
        max_shift = _select_constant(has_before, MAX_DATE_SHIFT, MAX_SIMULATED_DATE_SHIFT)[:, None]
        shift = sample_integers(2 * max_shift.expand(-1, 2) + 1) - max_shift
        cue_layer = pool.first_layer[scene] + sample_integers(layer_count) * ~has_two_dates
        crops = LatticeCrops(
            torch.cat([cue_layer, pool.first_layer[scene] + layer_count - 1]),
            torch.cat([corner, torch.minimum((corner + shift).clamp(min=0), max_corner)]),
            cell_size.repeat(2, 1),
            margin.repeat(2, 1),
            # The network is equivariant to rotations, so one flip covers all 8 symmetries.
            (sample_uniform() < 0.5).repeat(2),
        )
        return crops, has_two_dates

    def _sample_colour_matrices(self, count: int, generator: Generator | None) -> Tensor:
        """Return [count, 3, 3]: white balance, channel mixing and exposure, in opponent colours."""
        noise = torch.randn(count, 5, 3, generator=generator, device=self.device)
        balance, exposure = (0.025 * noise[:, 3]).exp(), (0.15 * noise[:, 4:, :1]).exp()
        return self.rgb_to_opponent @ ((balance.diag_embed() + 0.01 * noise[:, :3]) * exposure)

    def compute_losses(self, generator: Generator | None = None) -> dict[str, Tensor]:
        """Return the scalar losses "offset" and "changed" on `BATCH_SIZE` new lattices.

        Args:
            generator: By default the device's global generator.
        """
        crops, has_two_dates = self.sample_crops(generator)
        cue_index = torch.arange(BATCH_SIZE, device=self.device)
        if self.static_shapes:
            resized, spectra = self.pool.gather_patches(crops, self.size)
            second_index = BATCH_SIZE + cue_index
        else:
            is_used = torch.cat([torch.ones_like(has_two_dates), has_two_dates])
            crops = LatticeCrops(*(field[is_used] for field in crops))
            resized, spectra = self.pool.slice_patches(crops, self.size)
            second_index = BATCH_SIZE + has_two_dates.cumsum(0) - 1
        cell_count = self.size**2
        matrices = self._sample_colour_matrices(len(crops.layer), generator)
        description = self.network.describe_patches(
            *convert_colours(resized, spectra, matrices.repeat_interleave(cell_count, 0))
        )

        def select_lattices(index: Tensor, broadcast_dim: int) -> PatchDescription:
            features, embedding = (
                [
                    field.unflatten(0, (-1, cell_count))
                    .index_select(0, index)
                    .unsqueeze(broadcast_dim)
                    for field in fields
                ]
                for fields in description
            )
            return TextureFeatures(*features), PatchEmbedding(*embedding)

        search_index = torch.where(has_two_dates, second_index, cue_index)
        logits, change_logit, _ = self.network(
            select_lattices(cue_index, 2), select_lattices(search_index, 1)
        )
        target = has_two_dates[:, None, None].float().expand_as(change_logit)
        return {
            "offset": -compute_information_gain(logits, self.classes),
            "changed": CHANGE_LOSS_WEIGHT * binary_cross_entropy_with_logits(change_logit, target),
        }


def _select_constant(condition: Tensor, if_true: float, if_false: float) -> Tensor:
    """`torch.where` for two numbers, which it would first wrap in host tensors."""
    return if_false + (if_true - if_false) * condition

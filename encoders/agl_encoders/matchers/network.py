"""The relative-position network for aerial cues.

One convolutional network encodes each side of a patch, and one head scores each action, so the
output is exactly equivariant to rotating both patches by 90 degrees. The cue and the patch
interact only through dot products: a head on raw embeddings would memorise the training scenes.

The attribute names of the modules are `state_dict` keys of stored runs.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from agl_encoders.matchers import texture
from agl_encoders.matchers.offsets import CLASSES_PER_ACTION
from agl_encoders.matchers.texture import (
    PATCH_SIZE,
    TEXTURE_SHAPES,
    TextureFeatures,
    compute_dot_product,
)

# A side is pooled into rows whose thickness grows from the edge to the centre of the patch.
ROW_BOUNDARIES = (0, 1, 2, 3, 4, 5, 6, 8, 10, 13, 17, 24)
ROW_COUNT, POSITION_COUNT = len(ROW_BOUNDARIES) - 1, PATCH_SIZE // 4
STEM_WIDTH, WIDTH, HEAD_WIDTH, SHARED_WIDTH = 12, 64, 48, 16
GROUP_COUNT, TOKEN_SIZE, AREA_SIZE = 4, 4, 8  # dot products of each type, and their vector sizes


class PatchEmbedding(NamedTuple):
    """The learned features of a batch of patches. Shapes omit the batch dimensions."""

    tokens: Tensor  # [4, GROUP_COUNT, POSITION_COUNT, TOKEN_SIZE]: structures that cross each side
    area: Tensor  # [4, 2, GROUP_COUNT, AREA_SIZE]: the region behind each side, as cue and as patch
    confidence: Tensor  # [4, 2]: how informative each side is
    appearance: Tensor  # [GROUP_COUNT, TOKEN_SIZE]: the whole patch


EMBEDDING_SHAPES = [
    (4, GROUP_COUNT, POSITION_COUNT, TOKEN_SIZE),
    (4, 2, GROUP_COUNT, AREA_SIZE),
    (4, 2),
    (GROUP_COUNT, TOKEN_SIZE),
]
type PatchDescription = tuple[TextureFeatures, PatchEmbedding]


class OffsetPrediction(NamedTuple):
    """The network's output for a batch of cue-patch pairs."""

    offset_logits: Tensor  # [..., CLASS_COUNT]
    change_logit: Tensor  # [...]: that the cue and the patch are of different dates
    seam_features: Tensor  # [..., 4, SEAM_FEATURE_COUNT]


def _build_conv_block(
    in_channels: int, out_channels: int, kernel: tuple[int, int], stride: int = 1
) -> nn.Module:
    """A convolution on [N, channels, rows, positions], padded along the side only."""
    convolution = nn.Conv2d(in_channels, out_channels, kernel, stride, padding=(0, 1), bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


class OffsetNetwork(nn.Module):
    """Predicts the class of the goal's offset from an aerial cue and the observed patch."""

    row_pooling: Tensor  # [2 * ROW_COUNT, PATCH_SIZE]: from the first edge, then from the last

    def __init__(self) -> None:
        super().__init__()
        bounds, pixel = torch.tensor(ROW_BOUNDARIES)[:, None], torch.arange(PATCH_SIZE)
        pooling = ((bounds[:-1] <= pixel) & (pixel < bounds[1:])) / bounds.diff(dim=0)
        self.register_buffer("row_pooling", torch.cat([pooling, pooling.flip(1)]), persistent=False)

        self.stem = nn.Sequential(
            _build_conv_block(3, STEM_WIDTH, (3, 4), 2),
            _build_conv_block(STEM_WIDTH, WIDTH, (ROW_COUNT // 2, 4), 2),
        )
        self.context = nn.Linear(texture.STATISTIC_COUNT, WIDTH)
        self.blocks = nn.ModuleList(_build_conv_block(WIDTH, WIDTH, (1, 3)) for _ in range(2))
        self.tokens = nn.Linear(WIDTH, GROUP_COUNT * TOKEN_SIZE)
        self.side = nn.Sequential(nn.Linear(4 * WIDTH, 64), nn.ReLU())
        self.whole = nn.Sequential(nn.Linear(WIDTH + texture.STATISTIC_COUNT, 64), nn.ReLU())
        self.area = nn.Linear(64, 2 * GROUP_COUNT * AREA_SIZE + 2)
        self.look = nn.Linear(64, GROUP_COUNT * TOKEN_SIZE)

        pair_size = 2 * GROUP_COUNT + texture.SEAM_FEATURE_COUNT + 4
        self.norm = nn.BatchNorm1d(pair_size)
        self.facing = nn.Linear(pair_size, HEAD_WIDTH + SHARED_WIDTH)
        self.others = nn.Linear(3 * SHARED_WIDTH, HEAD_WIDTH, bias=False)
        self.overall = nn.Linear(texture.GLOBAL_FEATURE_COUNT + GROUP_COUNT, HEAD_WIDTH)
        self.logits = nn.Linear(HEAD_WIDTH, CLASSES_PER_ACTION)
        self.changed = nn.Linear(HEAD_WIDTH, 1)
        # A skip connection to the adjacent-cell logit gives the tokens a gradient from step 1.
        self.direct = nn.Parameter(0.3 * (torch.arange(pair_size) < GROUP_COUNT))

    def _extract_strips(self, planes: Tensor) -> Tensor:
        """[N, 3, size, size] -> [N * 4, 3, ROW_COUNT, size], with each side rotated to the top."""
        top, bottom = (self.row_pooling @ planes).chunk(2, 2)
        left, right = (self.row_pooling @ planes.mT).chunk(2, 2)
        strips = torch.stack([top, right, bottom.flip(3), left.flip(3)], 1)
        return strips.flatten(0, 1).contiguous(memory_format=torch.channels_last)

    def describe_patches(self, planes: Tensor, spectra: Tensor) -> PatchDescription:
        """Compute the features of N patches from the output of `texture.convert_colours`."""
        count, features = len(planes), texture.extract_features(planes, spectra)
        # Structure is invariant to illumination and season, so mean and contrast are removed.
        centred = planes - planes.mean((2, 3), keepdim=True)
        contrast = centred[:, :1].square().mean((2, 3), keepdim=True).sqrt() + 0.05
        gain = torch.cat([1 / contrast, 2 / contrast, 2 / contrast], 1)
        hidden = self.stem(self._extract_strips(centred * gain))
        context = self.context(0.5 * features.statistics)
        hidden = hidden + context.repeat_interleave(4, 0)[..., None, None]
        for block in self.blocks:
            hidden = hidden + block(hidden)
        hidden = hidden[:, :, 0].mT.reshape(count, 4, POSITION_COUNT, WIDTH)

        tokens = self.tokens(hidden).unflatten(-1, (GROUP_COUNT, TOKEN_SIZE)).transpose(2, 3)
        segments = hidden.unflatten(2, (4, -1)).mean(3)
        pooled = self.whole(torch.cat([segments.mean((1, 2)), features.statistics], 1))
        sides = self.area(self.side(segments.flatten(2)) + pooled[:, None])
        area = sides[..., 2:].unflatten(-1, (2, GROUP_COUNT, AREA_SIZE))
        appearance = self.look(pooled).view(count, GROUP_COUNT, TOKEN_SIZE)
        return features, PatchEmbedding(tokens, area, sides[..., :2], appearance)

    def forward(self, cue: PatchDescription, patch: PatchDescription) -> OffsetPrediction:
        """Score cue-patch pairs. The batch dimensions of `cue` and `patch` broadcast."""
        (goal_texture, goal), (observed_texture, observed) = cue, patch
        seams = texture.compute_seam_features(goal_texture, observed_texture)
        tokens = compute_dot_product(
            goal.tokens.roll(2, -4).flip(-2).flatten(-2), observed.tokens.flatten(-2)
        )
        area = compute_dot_product(goal.area[..., 0, :, :].roll(2, -3), observed.area[..., 1, :, :])
        confidence = torch.broadcast_tensors(goal.confidence.roll(2, -2), observed.confidence)
        pair = torch.cat([tokens, area, seams, *confidence], -1)
        pair = self.norm(pair.flatten(0, -2)).view(pair.shape)
        distance = ((goal.appearance - observed.appearance).square().sum(-1) + 0.01).log()
        global_features = torch.cat(
            [texture.compute_global_features(goal_texture, observed_texture), distance], -1
        )

        local, shared = self.facing(pair).split([HEAD_WIDTH, SHARED_WIDTH], -1)
        shared = shared.relu()
        other_sides = torch.cat([shared.roll(shift, -2) for shift in (1, 2, 3)], -1)
        hidden = local + self.others(other_sides) + self.overall(global_features)[..., None, :]
        hidden = hidden.relu()
        skip = nn.functional.pad((pair @ self.direct)[..., None], (0, CLASSES_PER_ACTION - 1))
        logits = (self.logits(hidden) + skip).flatten(-2)
        return OffsetPrediction(logits, self.changed(hidden.mean(-2))[..., 0], seams)

    def compute_evidence(self, cue: Tensor, patch: Tensor) -> Tensor:
        """Compute the evidence of N pairs.

        Args:
            cue: Packed descriptions [N, D].
            patch: Packed descriptions [N, D].

        Returns:
            [N, 69]: 28 offset logits; as measures of their reliability, 4 edge correlations, the
            change logit and 4 differences of colour and contrast; and the patch's edge signature.
        """
        goal, observed = _unpack_description(cue), _unpack_description(patch)
        logits, change_logit, seams = self(goal, observed)
        difference = (goal[0].statistics - observed[0].statistics)[:, :4]
        reliability = seams[..., 0], change_logit[:, None], difference
        signature = texture.compute_edge_signature(observed[0])
        return torch.cat([logits - logits.mean(1, keepdim=True), *reliability, signature], 1)


def _unpack_description(rows: Tensor) -> PatchDescription:
    parts = texture.unpack_features(rows, TEXTURE_SHAPES + EMBEDDING_SHAPES)
    split = len(TEXTURE_SHAPES)
    return TextureFeatures(*parts[:split]), PatchEmbedding(*parts[split:])
